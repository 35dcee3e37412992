"""This package supplies the layers of Megatron's HybridModel. Hidden states are `[tokens, 1, hidden]`."""
