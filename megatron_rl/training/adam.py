"""These functions make one AdamW update of flat float32 tensors, in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from megatron.core import optimizer as megatron_optimizer
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_rl.config import OptimizerConfig
from model_bridges.errors import UserError
from model_bridges.runtime import platforms


@dataclass(frozen=True)
class Step:
    config: OptimizerConfig
    lr: float
    done: int
    """Earlier updates."""
    scale: Tensor
    """What the gradient is divided by."""


type Update = Callable[[Step, Sequence[Tensor], Tensor, float], None]
"""The step; the weights and both moments; their gradient; and their weight decay."""


def select(config: OptimizerConfig) -> tuple[Update, str]:
    """With its name."""
    if config.kernel == "torch":
        return _by_torch, "torch's AdamW"
    if megatron_optimizer.USING_PYTORCH_OPTIMIZER:
        raise UserError("optimizer.kernel is megatron, which needs Transformer Engine or Apex. Run `doctor`.")
    return _by_megatron, f"{megatron_optimizer.Adam.__module__.partition('.')[0]}'s AdamW"


def _by_torch(step: Step, state: Sequence[Tensor], gradient: Tensor, decay: float) -> None:
    (weights, first, second), config = state, step.config
    done = torch.full((), float(step.done), device=weights.device)
    fused = platforms.current().has_fused_adamw  # Only that kernel takes a scale.
    adamw(
        [weights], [gradient if fused else gradient / step.scale], [first], [second], [], [done],
        fused=fused, grad_scale=step.scale if fused else None, amsgrad=False, maximize=False, weight_decay=decay,
        lr=step.lr, beta1=config.betas[0], beta2=config.betas[1], eps=config.eps,
    )  # fmt: skip


def _by_megatron(step: Step, state: Sequence[Tensor], gradient: Tensor, decay: float) -> None:
    """With the FusedAdam that Megatron has chosen: Transformer Engine's, or else Apex's. The state stays ours."""
    weights, config = state[0].detach(), step.config
    weights.grad = gradient.div_(step.scale)
    adam = megatron_optimizer.Adam([weights], lr=step.lr, betas=config.betas, eps=config.eps, weight_decay=decay)
    # These two count steps for a group, and torch for a tensor.
    adam.param_groups[0]["step"] = step.done
    adam.state[weights] = {"exp_avg": state[1], "exp_avg_sq": state[2], "step": torch.tensor(float(step.done))}
    adam.step()
