"""The transformers backend, which runs inside an engine's process."""
