"""The transformers backend runs inside an engine's process."""
