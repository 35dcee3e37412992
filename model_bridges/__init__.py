"""Converts Hugging Face checkpoints to sharded Megatron-Core models and back. Internal: see docs/architecture.md."""
