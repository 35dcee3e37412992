"""This package builds the Megatron model: its layers, its pipeline stages, and its division over ranks."""
