"""Check that each of an engine's parameters holds the tensors that it should, however it fuses and cuts them."""

import re
from collections.abc import Mapping, Sequence

import torch

from model_bridges.weights import MODULUS, checksums

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


def bare_name(name: str) -> str:
    """Without the wrappers, which each library names in its own way."""
    return re.sub(r"^((model|language_model)\.)+", "", name)


def parameter_checksums(model: torch.nn.Module) -> dict[str, int]:
    parameters = {source_name(name): value for name, value in model.named_parameters()}
    return dict(zip(parameters, checksums(parameters.values()), strict=True))


def source_name(name: str) -> str:
    """An engine's parameter under the bare name of what it holds, as far as that is one tensor."""
    name = re.sub(r"experts\.(routed_experts\.)?w13_weight$", "experts.gate_up_proj", bare_name(name))
    return re.sub(r"experts\.(routed_experts\.)?w2_weight$", "experts.down_proj", name)


def mismatches(expected: Mapping[str, int], ranks: Sequence[Mapping[str, int]], kv_heads: int) -> list[str]:
    """`ranks` has the `parameter_checksums` of each of the engine's tensor-parallel ranks."""
    expected = {bare_name(name): value for name, value in expected.items()}
    wrong, placed = [], set()
    for name in ranks[0]:
        fused = next((word for word in name.split(".") if word in FUSED and name not in expected), None)
        sources = [name.replace(fused, part) for part in FUSED[fused]] if fused else [name]
        placed.update(sources)
        if not expected.keys() >= set(sources):
            wrong.append(f"{name} (nothing was sent for it)")
            continue
        held = [rank[name] for rank in ranks]
        # With more ranks than key-value heads, several hold each head.
        copies = [max(1, len(ranks) // kv_heads) if re.search(r"\.[kv]_proj\.", source) else 1 for source in sources]
        whole = sum(expected[source] for source in sources) % MODULUS
        cut = sum(count * expected[source] for count, source in zip(copies, sources, strict=True))
        if set(held) != {whole} and (sum(held) - cut) % MODULUS:
            wrong.append(name)
    return wrong + [f"{name} (the engine has no place for it)" for name in expected if name not in placed]
