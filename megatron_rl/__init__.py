"""This package trains Qwen3.5 with GRPO on Megatron-Core and vLLM. docs/architecture.md says what is public."""

__version__ = "0.1.0"
