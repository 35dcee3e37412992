"""This module estimates arithmetic and memory from a model's shapes. docs/scaling.md explains the terms."""

import functools
import math
import re
import time

import torch

from megatron_rl.config import ModelConfig
from model_bridges.architecture import Architecture, VisionShape
from model_bridges.families import qwen3_5_vision
from model_bridges.hf.lora import Lora
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

GIB = 1 << 30
PEAK_TFLOPS = {
    "H[18]00 PCIe": 756,
    "H[128]00 NVL": 835,
    "H[128]00|GH200": 989,
    "A100": 312,
    "GB200": 2500,
    "B200": 2250,
}
"""Dense bf16, by the first of these patterns that matches whole words of the device's name."""


def lora_of(model: ModelConfig) -> Lora | None:
    return Lora(model.lora_rank, model.lora_alpha or 2 * model.lora_rank) if model.lora_rank else None


def matrices(model: Architecture, kind: str) -> list[tuple[int, int]]:
    """The shapes in one layer, but for routed experts: `*` is attention, `G` is Gated DeltaNet, the rest the MLP."""
    attention, delta_net = model.attention, model.delta_net
    widths = [model.mlp] * 3
    if kind == "*":
        widths = [attention.query_rows, attention.kv_rows, attention.kv_rows, attention.heads * attention.head_dim]
    elif kind == "G" and delta_net:
        widths = [2 * delta_net.key_rows + delta_net.value_rows, *[delta_net.value_rows, delta_net.value_heads] * 2]
    return [(model.hidden, width) for width in widths]


def expert_matrices(model: Architecture, kind: str) -> list[tuple[int, int]]:
    """The shapes in one routed expert."""
    shape = model.experts
    return [(model.hidden, 2 * shape.width), (model.hidden, shape.width)] if shape and kind == "E" else []


def elements(model: Architecture, kinds: str, experts: float, lora_rank: int = 0) -> tuple[float, float]:
    """Of these layers' dense matrices, and of so many experts in each; or, given a rank, of their adapters."""
    dense, routed = (
        sum(lora_rank * (a + b) or a * b for kind in kinds for a, b in shapes(model, kind))
        for shapes in (matrices, expert_matrices)
    )
    return dense, routed * experts


def parameters(model: Architecture) -> float:
    """Of the language model, without its few vectors and routers."""
    tables = (1 if model.tied else 2) * model.vocab * model.hidden
    return tables + sum(elements(model, model.layers(range(model.blocks)), model.experts.count if model.experts else 0))


def mtp_parameters(model: Architecture) -> float:
    return 2 * model.hidden**2 + sum(elements(model, model.mtp_layers, model.experts.count if model.experts else 0))


@functools.cache
def active_weights(model: Architecture) -> float:
    return sum(elements(model, model.layers(range(model.blocks)), model.experts.top_k if model.experts else 0))


@functools.cache
def encoder_parameters(shape: VisionShape | None) -> float:
    return sum(math.prod(rule.sources[0].shape) for rule in qwen3_5_vision.table(shape)) if shape else 0


def encoder_flops(shape: VisionShape, tokens: int) -> float:
    """Of the forward pass over one image."""
    patches, merged = tokens * shape.merge**2, shape.hidden * shape.merge**2
    block = 4 * shape.hidden + 2 * shape.mlp + 2 * patches
    patch = shape.hidden * (3 * shape.frames * shape.patch**2 + shape.blocks * block)
    return 2 * (patches * patch + tokens * merged * (merged + shape.output))


def rated_tflops(device_name: str) -> int | None:
    return next((tflops for words, tflops in PEAK_TFLOPS.items() if re.search(rf"\b({words})\b", device_name)), None)


@functools.cache
def peak_flops(dtype: torch.dtype) -> float:
    """The maker's figure for a GPU that we know; otherwise the speed of a large matrix product."""
    on_gpu = distributed.device().type != "cpu"
    name = torch.cuda.get_device_name() if on_gpu and dtype == torch.bfloat16 else ""
    if known := rated_tflops(name):
        return known * 1e12
    matrix, times = torch.ones([4096 if on_gpu else 256] * 2, dtype=dtype, device=distributed.device()), []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times)


def kept_elements(model: Architecture, layout: Layout, kind: str, context: float, keeps_swiglu: bool) -> float:
    """What a layer keeps of each token for the backward pass, on one rank.

    `context` is the keys that are gathered for attention over the tokens: above 1 when prefixes are shared.
    """
    attention, delta_net = model.attention, model.delta_net
    if kind == "*":
        queries = attention.heads * attention.head_dim
        inner = attention.query_rows + (3 if attention.gated else 2) * queries + (2 + 2 * context) * attention.kv_rows
    elif kind == "G" and delta_net:
        inner = 4 * delta_net.key_rows + 5 * delta_net.value_rows + 70 * delta_net.value_heads
    else:
        inner = (3 if keeps_swiglu else 2) * model.mlp
    if kind == "E" and model.experts:
        routed = model.hidden + (4 if keeps_swiglu else 2) * model.experts.width
        inner += model.hidden + model.experts.top_k * routed + 2 * model.experts.count
    return 2 * stream_elements(model, layout) + inner / layout.tp / layout.cp


def cheap_elements(model: Architecture, layout: Layout, kind: str) -> float:
    """The part of `kept_elements` that selective recomputation does without."""
    attention, inner = model.attention, 0
    if kind == "*":  # Under context parallelism, it is the exchanged queries that are kept.
        inner = (attention.gated + (layout.cp == 1)) * attention.heads * attention.head_dim
    elif kind == "G" and model.delta_net:
        inner = 2 * (model.delta_net.key_rows + model.delta_net.value_rows)
    return stream_elements(model, layout) + inner / layout.tp / layout.cp


def state_elements(model: Architecture, layout: Layout, kind: str) -> float:
    """What keeping the delta rule's states adds: a key for each value head, and a share of a chunk's state."""
    if kind != "G" or not (shape := model.delta_net):
        return 0
    return shape.value_heads * shape.key_dim * (1 + shape.value_dim / 64) / layout.tp / layout.cp


def stream_elements(model: Architecture, layout: Layout) -> float:
    return model.hidden / layout.cp / (layout.tp if layout.sequence else 1)
