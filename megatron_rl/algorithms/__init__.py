"""Advantages and losses are pure functions of arrays, without Megatron or I/O. See docs/algorithms.md."""
