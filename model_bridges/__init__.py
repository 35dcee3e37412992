"""A Hugging Face checkpoint as a sharded Megatron-Core model, and back. Internal: see docs/architecture.md."""
