"""This module estimates how much memory a pass needs, and so how many layers to recompute."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megatron_rl.config import ModelConfig
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning import costs
from model_bridges.architecture import Architecture
from model_bridges.kernels import GPU_SCORES, SCORED_HEAD_DIM, chunk_rows
from model_bridges.model.layers.recomputation import KEEP_ALL, KEEP_STATES_TOO, Recomputation
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

USABLE = 0.95
"""Of a GPU's memory. The rest is for CUDA's context and its libraries."""
COMMUNICATOR_BYTES = costs.GIB / 2
"""What NCCL takes for each group that it is used in, by its maintainers' figure."""
SLACK = 1.1
"""For the allocator's fragments."""


@dataclass(frozen=True)
class Activations:
    """The memory that passes take on one pipeline rank, beyond weights, gradients and optimizer."""

    config: ModelConfig
    model: Architecture
    layout: Layout
    pp_rank: int
    train_mtp: bool = False

    def bytes(self, tokens: int, context: float, recomputation: Recomputation) -> float:
        model, layout = self.model, self.layout
        stages = layout.stages(model.blocks)[self.pp_rank :: layout.pp]
        kinds = max(map(model.layers, stages), key=len)
        # Only our own bf16 product makes SwiGLU's output again.
        keeps_swiglu = bool(self.config.lora_rank) or self.config.fp8 or self.config.linear != "megatron"
        whole = [costs.kept_elements(model, layout, kind, context, keeps_swiglu) for kind in kinds]
        kept = [
            n
            - recomputation.selective * costs.cheap_elements(model, layout, k)
            + (not recomputation.states) * costs.state_elements(model, layout, k)
            for n, k in zip(whole, kinds, strict=True)
        ]
        recompute = recomputation.layers
        stream = costs.stream_elements(model, layout)
        in_flight = layout.pp - self.pp_rank
        if layout.interleave > 1:
            in_flight = 2 * in_flight - 1 + (layout.interleave - 1) * layout.pp
        held = in_flight * tokens * (sum(kept[recompute:]) + stream * len(kept[:recompute]))
        # One layer's backward pass has about three times its kept tensors alive.
        working = 3 * tokens * max(whole)
        if model.attention.head_dim == SCORED_HEAD_DIM:
            scores = min(GPU_SCORES, tokens**2 * model.attention.heads / layout.tp / layout.cp)
            working = max(working, scores + tokens * max(whole))
        if self.config.fp8 and self.config.linear == "megatron":  # Each matrix and its transpose, in one byte.
            held += costs.elements(model, "".join(map(model.layers, stages)), 0)[0] / layout.tp
        if self.config.train_vision and (encoder := model.vision) and self.pp_rank == 0:
            # As if every token were an image's. Each block keeps its input, and one at a time runs again.
            patches = tokens * encoder.merge**2 / layout.cp / layout.tp
            held += in_flight * patches * encoder.hidden * (encoder.blocks + 6)
            working = max(working, patches * (24 * encoder.hidden + 4 * encoder.mlp))
        if self.pp_rank == layout.pp - 1:
            if self.train_mtp:  # It is never recomputed.
                mtp = sum(costs.kept_elements(model, layout, kind, context, False) for kind in model.mtp_layers)
                held += tokens * (mtp + 6 * stream + model.hidden)
            vocab = model.padded_vocab(layout.tp) // layout.tp
            working = max(working, min(tokens, chunk_rows(vocab, on_gpu=True)) * vocab + 4 * tokens * model.hidden)
        return (held + working) * getattr(torch, self.config.dtype).itemsize

    def recomputation(self, tokens: int, context: float, available: float) -> Recomputation:
        """The least that fits, or all."""
        every = 2 * max(map(len, self.layout.stages(self.model.blocks)))
        choices = [KEEP_STATES_TOO, KEEP_ALL, *(Recomputation(True, layers) for layers in range(every + 1))]
        return next((own for own in choices if SLACK * self.bytes(tokens, context, own) <= available), choices[-1])


@dataclass(frozen=True)
class Frozen:
    """A teacher, or a reference that the config names, on the trainer's ranks."""

    model: Architecture
    is_teacher: bool
    offload: bool

    def bytes(self, config: ModelConfig, layout: Layout, pp_rank: int, images: bool) -> float:
        layout = layout.beside(self.model)
        dense, routed = _stage_elements(self.model, layout, pp_rank)
        encoder = costs.encoder_parameters(self.model.vision) if images and pp_rank == 0 else 0
        return (dense / layout.tp + routed / layout.ep + encoder) * getattr(torch, config.dtype).itemsize


@dataclass(frozen=True)
class Footprint:
    """The bytes that the trainer takes on one GPU."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    reference: float = 0
    teachers: float = 0
    staging: float = 0
    communicators: float = 0
    on_host: float = 0
    """What is offloaded. It is no part of the totals below."""
    activations: float = 0
    """Without recomputation."""
    least_activations: float = 0
    visiting: float = 0
    """The largest offloaded frozen model. It is on the GPU for its own pass, while there are no activations."""

    @property
    def idle(self) -> float:
        """While the engines have the GPU."""
        return self.weights + self.optimizer + self.reference + self.teachers + self.staging + self.communicators

    @property
    def least(self) -> float:
        return self.idle + self.gradients + max(self.least_activations, self.visiting)

    @property
    def peak(self) -> float:
        return self.idle + self.gradients + max(self.activations, self.visiting)


def footprint(
    config: TrainerSettings,
    model: Architecture,
    layout: Layout,
    ranks: int,
    tokens: int,
    images: bool = False,
    buffers: float = 1,
    drafts: bool = False,
    frozen: Sequence[Frozen] = (),
) -> Footprint:
    """On the fullest pipeline rank, for micro-batches of `tokens` and a weight sync with so many `buffers`."""
    itemsize, table = getattr(torch, config.model.dtype).itemsize, model.vocab * model.hidden
    stages, footprints = layout.stages(model.blocks), []
    experts, lora_rank = model.experts.count if model.experts else 0, config.model.lora_rank
    for pp_rank in range(layout.pp):
        kinds = "".join(map(model.layers, stages[pp_rank :: layout.pp]))
        dense, routed = _stage_elements(model, layout, pp_rank)
        count = dense / layout.tp + routed / layout.ep
        # What a rank trains, and what all ranks of the stage do, whose optimizer state they divide evenly.
        trained, of_stage = count, dense + routed
        if lora_rank:
            dense, routed = costs.elements(model, kinds, experts, lora_rank)
            trained, of_stage = dense + routed / layout.ep, dense * layout.tp + routed
            count += trained
        if pp_rank == 0 and (images or config.model.train_vision):
            encoder = costs.encoder_parameters(model.vision)
            count += encoder
            if config.model.train_vision:
                trained, of_stage = trained + encoder, of_stage + encoder * layout.tp
        if pp_rank == layout.pp - 1 and (drafts or config.train.mtp_weight):
            (dense, routed), fc = costs.elements(model, model.mtp_layers, experts), 2 * model.hidden**2
            count += (own := fc + dense / layout.tp + routed / layout.ep)
            if config.train.mtp_weight:
                trained, of_stage = trained + own, of_stage + fc * layout.tp + dense + routed
        # Weights in float32 are their own masters.
        state = 0 if config.optimizer.offload else 12 if itemsize == 2 else 8
        copy, offloads_copy = itemsize * count * config.copies_reference, config.train.offload_reference
        sizes = [(each, each.bytes(config.model, layout, pp_rank, images)) for each in frozen]
        offloaded = [size for each, size in sizes if each.offload]
        resident = [(each.is_teacher, size) for each, size in sizes if not each.offload]
        activations = Activations(config.model, model, layout, pp_rank, config.train.mtp_weight > 0)
        least = SLACK * activations.bytes(
            tokens, 2, Recomputation(True, len(kinds)) if config.train.recompute else KEEP_ALL
        )
        footprints.append(
            Footprint(
                weights=itemsize * count,
                gradients=4 * trained,
                optimizer=state * of_stage / (ranks // layout.pp),
                reference=copy * (not offloads_copy) + sum(size for is_teacher, size in resident if not is_teacher),
                teachers=sum(size for is_teacher, size in resident if is_teacher),
                staging=buffers * itemsize * table,
                communicators=COMMUNICATOR_BYTES * _communicators(layout, ranks),
                on_host=12 * of_stage / (ranks // layout.pp) * config.optimizer.offload
                + copy * offloads_copy
                + sum(offloaded),
                activations=least if config.train.recompute is True else SLACK * activations.bytes(tokens, 2, KEEP_ALL),
                least_activations=least,
                visiting=max(offloaded, default=0),
            )
        )
    return max(footprints, key=lambda stage: stage.least)


def _stage_elements(model: Architecture, layout: Layout, pp_rank: int) -> tuple[float, float]:
    """Of a pipeline rank's dense matrices and tables, and of its experts, before they are divided further."""
    kinds = "".join(map(model.layers, layout.stages(model.blocks)[pp_rank :: layout.pp]))
    tables = 1 if model.tied and layout.pp == 1 else (pp_rank == 0) + (pp_rank == layout.pp - 1)
    dense, routed = costs.elements(model, kinds, model.experts.count if model.experts else 0)
    return dense + tables * model.vocab * model.hidden, routed


def _communicators(layout: Layout, ranks: int) -> int:
    """One for each kind of group with several members: the layers', the gradients', their norm's and the sync's."""
    dense = (layout.tp, layout.cp, layout.pp, layout.pp, ranks // layout.tp // layout.pp, ranks, layout.tp * layout.pp)
    experts = (layout.ep, layout.ep, ranks // layout.ep // layout.pp, layout.ep * layout.pp) if layout.ep > 1 else ()
    return sum(size > 1 for size in (*dense, *experts))


def device_bytes() -> float | None:
    """This rank's share of its GPU's memory, and None on a CPU."""
    if not torch.cuda.is_available():
        return None
    total = torch.cuda.get_device_properties(distributed.device()).total_memory
    return total * torch.cuda.get_per_process_memory_fraction() / distributed.ranks_per_device()


def available_bytes() -> float:
    """What this rank can still allocate. Other processes on the GPU, such as an engine that is awake, count."""
    if not torch.cuda.is_available():
        return float("inf")
    free = (torch.cuda.mem_get_info()[0] - costs.GIB) / distributed.ranks_per_device()
    allowed = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
    return min(allowed, free + torch.cuda.memory_reserved()) - torch.cuda.memory_allocated()
