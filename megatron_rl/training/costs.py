"""Arithmetic and memory, estimated from a model's shapes. docs/parallelism.md explains the terms."""

import functools
import time
from collections.abc import Sequence

import torch

from megatron_rl.training.prefixes import Tree
from model_bridges import world
from model_bridges.architecture import Architecture
from model_bridges.layout import Layout

GIB = 1 << 30
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "A100": 312, "B200": 2250}
"""Dense bf16, by a part of the device's name."""


def layer_weights(model: Architecture, kind: str) -> int:
    """The matrix elements of one layer: `*` is attention, `G` is Gated DeltaNet and `-` is the MLP."""
    attention, delta_net = model.attention, model.delta_net
    if kind == "*":
        return model.hidden * (attention.query_rows + 2 * attention.kv_rows + attention.heads * attention.head_dim)
    if kind == "G" and delta_net:
        return model.hidden * (2 * delta_net.key_rows + 3 * delta_net.value_rows + 2 * delta_net.value_heads)
    return 3 * model.hidden * model.mlp


def layers(model: Architecture, blocks: Sequence[int]) -> str:
    return "".join(model.mixers[block] + "-" for block in blocks)


def parameters(model: Architecture) -> int:
    """Of the language model, without its few vectors."""
    tables = (1 if model.tied else 2) * model.vocab * model.hidden
    return tables + sum(layer_weights(model, kind) for kind in layers(model, range(model.blocks)))


def flops(model: Architecture, tree: Tree) -> float:
    """Forward and backward: 6 for each weight that a token meets, and 12 for each channel of a query and a key."""
    lengths = [len(sample.trajectory.token_ids) for sample in tree.samples]
    pairs = sum(length**2 - shared**2 for length, shared in zip(lengths, tree.shared, strict=True)) / 2
    return (
        6 * tree.tokens * sum(layer_weights(model, kind) for kind in layers(model, range(model.blocks)))
        + 6 * model.vocab * model.hidden * sum(sample.trajectory.sampled_tokens for sample in tree.samples)
        + 12 * pairs * model.attention.heads * model.attention.head_dim * model.mixers.count("*")
    )


@functools.cache
def peak_flops(dtype: torch.dtype) -> float:
    """The maker's figure for a GPU that we know; otherwise the speed of a large matrix product."""
    on_gpu = world.device().type == "cuda"
    name = torch.cuda.get_device_name() if on_gpu and dtype == torch.bfloat16 else ""
    if known := next((tflops for part, tflops in PEAK_TFLOPS.items() if part in name), None):
        return known * 1e12
    matrix, times = torch.ones([4096 if on_gpu else 256] * 2, dtype=dtype, device=world.device()), []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times)


def kept_elements(model: Architecture, layout: Layout, kind: str, context: float) -> float:
    """What a layer keeps of each token for the backward pass, on one rank.

    `context` is the keys that are gathered for attention over the tokens: above 1 when prefixes are shared.
    """
    attention, delta_net = model.attention, model.delta_net
    if kind == "*":
        queries = attention.heads * attention.head_dim
        inner = attention.query_rows + (4 if attention.gated else 2) * queries + (2 + 2 * context) * attention.kv_rows
    elif kind == "G" and delta_net:
        inner = 4 * delta_net.key_rows + 5 * delta_net.value_rows + 70 * delta_net.value_heads
    else:
        inner = 2 * model.mlp
    return 2 * stream_elements(model, layout) + inner / layout.tp / layout.cp


def stream_elements(model: Architecture, layout: Layout) -> float:
    return model.hidden / layout.cp / (layout.tp if layout.sequence else 1)
