"""This probe compares the GPU's delta rule with plain torch, since a miscompiled backward pass raises nothing."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.cli.doctor.findings import Finding, reinstall
from model_bridges import kernels
from model_bridges.architecture import DeltaNetShape
from model_bridges.kernels import plain
from model_bridges.prefix_tree import Spans
from model_bridges.runtime import distributed
from model_bridges.runtime.optional import hide_unusable_packages

SHAPE = DeltaNetShape(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_width=4)
"""Qwen3.5-4B's and 9B's. Kernels are compiled for a shape, so a smaller one would prove less."""
LENGTHS = [300, 1, 64, 147]
TOLERANCE = 0.03
"""Several times what rounding to bfloat16 costs."""

type DeltaRule = Callable[..., tuple[Tensor, Tensor | None]]


def probe() -> Finding:
    if not torch.cuda.is_available():
        return Finding("skipped", "There is no GPU. On the CPU the delta rule is plain torch.")
    hide_unusable_packages()
    fused = kernels.select(distributed.device(), torch.bfloat16)
    # As `train` does, so that the launch settings are those of training.
    fused.warm_up(SHAPE, 1)
    return judge(fused.delta_rule, SHAPE)


def judge(delta_rule: DeltaRule, shape: DeltaNetShape) -> Finding:
    errors: dict[str, float] = {}
    for with_state in (False, True):
        found = _differentiate(delta_rule, shape, with_state, exact=False)
        for name, expected in _differentiate(plain.delta_rule, shape, with_state, exact=True).items():
            error = (found[name].float() - expected).norm() / expected.norm()
            errors[name] = max(errors.get(name, 0.0), float(error.nan_to_num(torch.inf, torch.inf)))
    if wrong := [f"{name} by {error:.1%}" for name, error in errors.items() if error > TOLERANCE]:
        return Finding(
            "broken",
            f"It differs from plain torch in {', '.join(wrong)}. Do not train in bfloat16 with this installation.",
            reinstall("triton", "fla-core"),
        )
    worst = max(errors, key=errors.__getitem__)
    return Finding("working", f"Outputs and gradients are within {errors[worst]:.2%} of plain torch (worst: {worst}).")


def _differentiate(delta_rule: DeltaRule, shape: DeltaNetShape, with_state: bool, exact: bool) -> dict[str, Tensor]:
    """The outputs and each input's gradient. `exact` takes the same rounded inputs, and computes in float32."""
    generator, tokens = torch.Generator().manual_seed(0), sum(LENGTHS)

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
    if with_state:
        inputs["the state"] = random(len(LENGTHS), shape.value_heads, shape.key_dim, shape.value_dim)
    leaves = {name: (x.float() if exact else x).requires_grad_() for name, x in inputs.items()}
    output, state = delta_rule(*list(leaves.values())[:5], Spans.of(LENGTHS), leaves.get("the state"), with_state)
    results = {"the output": output} | ({} if state is None else {"the last state": state})
    loss = torch.stack([(x.float() * random(*x.shape)).sum() for x in results.values()]).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    results |= {f"the gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()}
