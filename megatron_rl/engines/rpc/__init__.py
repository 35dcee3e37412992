"""The connection between a trainer and an engine's process."""
