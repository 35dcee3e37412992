"""This package reads and writes Hugging Face checkpoints: their configs, tensors, image formats and adapters."""
