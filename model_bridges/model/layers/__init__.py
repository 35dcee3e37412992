"""The layers that we supply to Megatron's HybridModel. Hidden states are `[tokens, 1, hidden]`."""
