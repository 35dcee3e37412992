"""This probe compares the GPU's delta rule with plain torch, since a miscompiled backward pass raises nothing."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.cli.doctor.findings import Finding, reinstall
from model_bridges import kernels
from model_bridges.architecture import DeltaNetShape
from model_bridges.kernels import plain
from model_bridges.prefix_tree import PrefixTreeBatch, Segment
from model_bridges.runtime import distributed
from model_bridges.runtime.optional import hide_unusable_packages

SHAPE = DeltaNetShape(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_width=4)
"""Qwen3.5-4B's and 9B's. Kernels are compiled for a shape, so a smaller one would prove less."""
SEGMENTS = [Segment(300), Segment(1), Segment(64, 0), Segment(147, 0), Segment(90, 2)]
TOLERANCE = 0.03
"""Several times what rounding to bfloat16 costs."""

type DeltaRule = Callable[..., Tensor]


def probe() -> Finding:
    if not torch.cuda.is_available():
        return Finding("skipped", "There is no GPU. On the CPU the delta rule is plain torch.")
    hide_unusable_packages()
    fused = kernels.select(distributed.device(), torch.bfloat16)
    # As `train` does, so that the launch settings are those of training.
    fused.warm_up(SHAPE, 1)
    return judge(fused.tree_delta_rule, SHAPE)


def judge(delta_rule: DeltaRule, shape: DeltaNetShape) -> Finding:
    errors: dict[str, float] = {}
    expected = _differentiate(plain.tree_delta_rule, shape, keep_states=False, exact=True)
    for keep_states in (False, True):
        for name, found in _differentiate(delta_rule, shape, keep_states, exact=False).items():
            error = (found.float() - expected[name]).norm() / expected[name].norm()
            errors[name] = max(errors.get(name, 0.0), float(error.nan_to_num(torch.inf, torch.inf)))
    if wrong := [f"{name} by {error:.1%}" for name, error in errors.items() if error > TOLERANCE]:
        return Finding(
            "broken",
            f"It differs from plain torch in {', '.join(wrong)}. Do not train in bfloat16 with this installation.",
            reinstall("triton", "fla-core"),
        )
    worst = max(errors, key=errors.__getitem__)
    return Finding("working", f"Outputs and gradients are within {errors[worst]:.2%} of plain torch (worst: {worst}).")


def _differentiate(delta_rule: DeltaRule, shape: DeltaNetShape, keep_states: bool, exact: bool) -> dict[str, Tensor]:
    """The output and each input's gradient. `exact` takes the same rounded inputs, and computes in float32."""
    generator, tokens = torch.Generator().manual_seed(0), sum(segment.length for segment in SEGMENTS)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(distributed.device())

    inputs = {
        "q": F.normalize(random(tokens, shape.key_heads, shape.key_dim), dim=-1).bfloat16(),
        "k": F.normalize(random(tokens, shape.key_heads, shape.key_dim), dim=-1).bfloat16(),
        "v": random(tokens, shape.value_heads, shape.value_dim).bfloat16(),
        # Slow enough that a state reaches across chunks.
        "the decay": -0.02 * F.softplus(random(tokens, shape.value_heads)),
        "beta": random(tokens, shape.value_heads).sigmoid().bfloat16(),
    }
    leaves = [(x.float() if exact else x).requires_grad_() for x in inputs.values()]
    output = delta_rule(*leaves, PrefixTreeBatch(np.zeros(tokens, int), SEGMENTS), keep_states)
    gradients = torch.autograd.grad((output.float() * random(*output.shape)).sum(), leaves)
    names = (f"the gradient of {name}" for name in inputs)
    return {"the output": output.detach(), **dict(zip(names, gradients, strict=True))}
