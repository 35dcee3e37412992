"""The Megatron model: its layers, its pipeline stages, and how it is divided over ranks."""
