"""Parameter groups, and the schedule of the learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from megatron_rl.config import OptimizerConfig

POLICY = "policy"
"""The name of the group that has every parameter which no other group claims."""


@dataclass(frozen=True, kw_only=True)
class ParamGroup:
    """Parameters that are clipped by their own gradient norm, and count their own updates."""

    name: str
    claims: Callable[[str], bool]
    """Returns whether the tensor with this Hugging Face name belongs to the group."""
    clip_grad: float
    """The largest gradient norm. 0 turns clipping off."""
    lr: float | None = None
    """A constant learning rate. With None, the group has the rate of the update."""
    may_rest: bool = False
    """Whether some steps give the group no gradients."""


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Return the scheduled learning rate of `step`, which counts from 1 to `steps`.

    A falling rate would reach `min_lr` only after the last step, so that the last step still trains.
    """
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    shares = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    share = shares[config.schedule]
    return config.lr * share + config.min_lr * (1 - share)
