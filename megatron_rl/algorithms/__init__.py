"""Advantages and losses, as in docs/algorithms.md. Pure functions of arrays: no Megatron, no I/O."""
