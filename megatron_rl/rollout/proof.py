"""This alias keeps the released path of `FUSED` working."""

from megatron_rl.weight_sync.check import FUSED

__all__ = ["FUSED"]
