"""Counts of a model's weights, activations and FLOPs, from its shapes alone.

Weights and activations are counted in tensor elements; `memory` turns them into bytes. A layer's kind is a letter of
Megatron's layer pattern: `*` is attention, `G` is Gated DeltaNet, `-` is an MLP and `E` is an MoE layer.
"""

import functools
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

from megatron_rl.config import ModelConfig
from model_bridges.architecture import Architecture, VisionShape
from model_bridges.hf.lora import Lora
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

GIB = 1 << 30
DELTA_RULE_CHUNK = 64
"""The tokens in one chunk of the delta rule's kernel."""
PEAK_TFLOPS = {
    "H[18]00 PCIe": 756,
    "H[128]00 NVL": 835,
    "H[128]00|GH200": 989,
    "A100": 312,
    "GB200": 2500,
    "B200": 2250,
}
"""NVIDIA's figures for dense bf16, by a pattern for whole words of the GPU's name.

The first match counts, so "NVIDIA H100 PCIe" has 756 and "NVIDIA H100 80GB HBM3" has 989.
"""


class WeightCount(NamedTuple):
    """A number of weights, in the two parts that are sharded differently."""

    dense: float
    """The weights that tensor parallelism shards: all but those of routed experts."""
    routed: float
    """The weights of routed experts, which expert parallelism shards."""

    @property
    def total(self) -> float:
        return self.dense + self.routed

    def per_rank(self, layout: Layout) -> float:
        """Return how many of these weights one rank of their pipeline stage holds."""
        return self.dense / layout.tp + self.routed / layout.ep


def lora_of(model: ModelConfig) -> Lora | None:
    """Return the config's LoRA settings, or None if all weights are trained."""
    if not model.lora_rank:
        return None
    targets = tuple(sorted(set(model.lora_targets))) if model.lora_targets else None
    return Lora(model.lora_rank, model.lora_alpha or 2 * model.lora_rank, targets)


def all_layers(model: Architecture) -> str:
    """Return the kinds of all of the model's layers, such as `G-G-G-*-`."""
    return model.layers(range(model.blocks))


@functools.cache
def layer_weights(model: Architecture, kinds: str, *, experts: float | None = None, lora_rank: int = 0) -> WeightCount:
    """Count the weights in the matrices of the layers `kinds`, or with `lora_rank`, those of their adapters.

    `experts` is the number of routed experts to count in each MoE layer. By default all are counted.
    """
    if experts is None:
        experts = model.experts.count if model.experts else 0
    dense = sum(_count_weights(_dense_shapes(model, kind), lora_rank) for kind in kinds)
    per_expert = sum(_count_weights(_expert_shapes(model, kind), lora_rank) for kind in kinds)
    return WeightCount(dense=dense, routed=per_expert * experts)


def _count_weights(shapes: Iterable[tuple[int, int]], lora_rank: int) -> int:
    if lora_rank:
        return sum(lora_rank * (rows + columns) for rows, columns in shapes)
    return sum(rows * columns for rows, columns in shapes)


def _dense_shapes(model: Architecture, kind: str) -> list[tuple[int, int]]:
    """Return the shapes of one layer's matrices, without its routed experts. One side of each is the hidden size."""
    attention = model.attention
    delta_net = model.delta_net
    if kind == "*":
        # The query, key, value and output projections.
        widths = [attention.query_rows, attention.kv_rows, attention.kv_rows, attention.heads * attention.head_dim]
    elif kind == "G" and delta_net:
        # The joint query, key and value projection, the output gate, beta, the decay, and the output projection.
        qkv_rows = 2 * delta_net.key_rows + delta_net.value_rows
        widths = [qkv_rows, delta_net.value_rows, delta_net.value_heads, delta_net.value_heads, delta_net.value_rows]
    else:
        # The gate, up and down projections of the MLP, or of an MoE layer's shared expert.
        widths = [_mlp_width(model, kind)] * 3
    return [(model.hidden, width) for width in widths if width]


def _mlp_width(model: Architecture, kind: str) -> int:
    """Return the intermediate size of an MLP layer, or of an MoE layer's shared expert, which is 0 without one."""
    return model.experts.shared_width if kind == "E" and model.experts else model.mlp


def _expert_shapes(model: Architecture, kind: str) -> list[tuple[int, int]]:
    """Return the shapes of one routed expert's matrices: the joint gate and up projection, and the down projection."""
    if kind != "E" or model.experts is None:
        return []
    return [(model.hidden, 2 * model.experts.width), (model.hidden, model.experts.width)]


def vocabulary_weights(model: Architecture) -> int:
    """Count the weights of the embedding and the output head. Tied ones count once."""
    matrices = 1 if model.tied else 2
    return matrices * model.vocab * model.hidden


@functools.cache
def parameters(model: Architecture) -> float:
    """Count the weights of the language model. Its vectors and routers are few, and are left out."""
    return vocabulary_weights(model) + layer_weights(model, all_layers(model)).total


def mtp_projection_weights(model: Architecture) -> int:
    """Count the weights of the matrix with which the MTP layer merges a hidden state and a token's embedding."""
    return 2 * model.hidden**2


def mtp_parameters(model: Architecture) -> float:
    """Count the weights of the multi-token prediction (MTP) layer."""
    return mtp_projection_weights(model) + layer_weights(model, model.mtp_layers).total


@functools.cache
def active_weights(model: Architecture) -> float:
    """Count the weights in the layers that one token is multiplied by. In an MoE layer it uses `top_k` experts."""
    experts = model.experts.top_k if model.experts else 0
    return layer_weights(model, all_layers(model), experts=experts).total


def encoder_parameters(shape: VisionShape | None) -> float:
    """Count the weights of the vision encoder, or return 0 if there is none."""
    return shape.weights if shape else 0


def training_flops(
    model: Architecture, *, tokens: float, predictions: float, attended_pairs: float, is_frozen: bool = False
) -> float:
    """Count the FLOPs of the language model's forward and backward pass.

    `attended_pairs` is the number of pairs of a query and an earlier key. `is_frozen` says that the weights get no
    gradients, as with LoRA. Its adapters are few, and are left out.
    """
    # A weight takes 2 operations per token in the forward pass, 2 for the input's gradient, and 2 for its own.
    per_weight = 4 if is_frozen else 6
    layers = per_weight * tokens * active_weights(model)
    head = per_weight * model.vocab * model.hidden * predictions
    # Attention has two products for each channel of each pair.
    attention = 12 * attended_pairs * model.attention.heads * model.attention.head_dim * model.mixers.count("*")
    return layers + head + attention


def encoder_flops(shape: VisionShape, tokens: int) -> float:
    """Count the FLOPs of the vision encoder's forward pass over one image that becomes `tokens` tokens."""
    patches = tokens * shape.merge**2
    merged_width = shape.hidden * shape.merge**2
    # These count multiply-adds, which are two FLOPs each.
    patch_embedding = shape.hidden * 3 * shape.frames * shape.patch**2
    # A block has four attention projections, an MLP of two matrices, and attention over all of the image's patches.
    block = shape.hidden * (4 * shape.hidden + 2 * shape.mlp + 2 * patches)
    per_patch = patch_embedding + shape.blocks * block
    merger_per_token = merged_width * (merged_width + shape.output)
    return 2 * (patches * per_patch + tokens * merger_per_token)


def rated_tflops(device_name: str) -> int | None:
    """Return the dense bf16 TFLOPS of the GPU with this name, or None if it is not in `PEAK_TFLOPS`."""
    for pattern, tflops in PEAK_TFLOPS.items():
        if re.search(rf"\b({pattern})\b", device_name):
            return tflops
    return None


@functools.cache
def peak_flops(dtype: torch.dtype) -> float:
    """Return this device's peak FLOPs per second: NVIDIA's figure for a known GPU in bf16, or else a measurement."""
    on_gpu = distributed.device().type != "cpu"
    if on_gpu and dtype == torch.bfloat16:
        tflops = rated_tflops(torch.cuda.get_device_name())
        if tflops:
            return tflops * 1e12

    side = 4096 if on_gpu else 256
    matrix = torch.ones(side, side, dtype=dtype, device=distributed.device())
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # `item` waits for the GPU.
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def saved_activations(model: Architecture, layout: Layout, kind: str, *, context: float, saves_swiglu: bool) -> float:
    """Count the elements per token that one layer saves for its backward pass, on one rank, without recomputation.

    `context` is the number of keys that attention gathers per token. It is above 1 when prefixes are shared.
    `saves_swiglu` says whether the MLP saves SwiGLU's output, or computes it again in the backward pass.
    """
    attention = model.attention
    delta_net = model.delta_net
    if kind == "*":
        # The projections' outputs, the rotated queries, the output before and after any gate, and the gathered keys
        # and values.
        query_width = attention.heads * attention.head_dim
        query_sized = 3 if attention.gated else 2
        sharded = attention.query_rows + query_sized * query_width + (2 + 2 * context) * attention.kv_rows
    elif kind == "G" and delta_net:
        # Queries, keys and values before and after the convolution, the gate, and the output before and after it.
        # Each value head also has a row of its chunk's matrix, and a few scalars.
        per_value_head = DELTA_RULE_CHUNK + 6
        sharded = 4 * delta_net.key_rows + 5 * delta_net.value_rows + per_value_head * delta_net.value_heads
    else:
        # The outputs of the gate and up projections, and perhaps SwiGLU's.
        sharded = (3 if saves_swiglu else 2) * _mlp_width(model, kind)

    if kind == "E" and model.experts:
        # Beside the shared expert, a token is saved again for each of its experts, and so are the router's scores.
        per_expert = model.hidden + (4 if saves_swiglu else 2) * model.experts.width
        shared_output = model.hidden if model.experts.shared_width else 0
        sharded += shared_output + model.experts.top_k * per_expert + 2 * model.experts.count
    # Every layer also saves its input, before and after the norm.
    return 2 * hidden_state_size(model, layout) + sharded / layout.tp / layout.cp


def cheap_activations(model: Architecture, layout: Layout, kind: str) -> float:
    """Count the elements per token, out of `saved_activations`, that selective recomputation does not save."""
    sharded = 0
    if kind == "*":
        query_width = model.attention.heads * model.attention.head_dim
        if model.attention.gated:
            sharded += query_width  # The gate's output.
        # The rotated queries. With context parallelism they come from other ranks, and have to be saved.
        if layout.cp == 1:
            sharded += query_width
    elif kind == "G" and model.delta_net:
        # The outputs of the convolution and of the gate.
        sharded = 2 * (model.delta_net.key_rows + model.delta_net.value_rows)
    norm_output = hidden_state_size(model, layout)
    return norm_output + sharded / layout.tp / layout.cp


def delta_state_activations(model: Architecture, layout: Layout, kind: str) -> float:
    """Count the elements per token that a layer adds, on one rank, by also saving the delta rule's states."""
    shape = model.delta_net
    if kind != "G" or shape is None:
        return 0
    # Each value head saves a key per token, and a [key_dim, value_dim] state per chunk.
    return shape.value_heads * shape.key_dim * (1 + shape.value_dim / DELTA_RULE_CHUNK) / layout.tp / layout.cp


def hidden_state_size(model: Architecture, layout: Layout) -> float:
    """Count the elements per token that one rank holds of the hidden state between two layers."""
    sequence_shards = layout.tp if layout.sequence else 1
    return model.hidden / layout.cp / sequence_shards
