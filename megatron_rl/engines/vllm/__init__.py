"""The vLLM backend runs inside an engine's process."""
