"""The vLLM backend, which runs inside an engine's process."""
