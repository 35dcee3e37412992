"""Hugging Face checkpoints on disk: their configs, tensors, image formats and adapters."""
