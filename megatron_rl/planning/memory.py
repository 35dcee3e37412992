"""Estimates of the trainer's GPU memory, and the choice of how many activations to recompute.

Sizes are in bytes on one GPU, unless a name or a docstring says weights or elements.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from megatron_rl.config import ModelConfig
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning import costs
from model_bridges.architecture import Architecture
from model_bridges.kernels import GPU_SCORES, SCORED_HEAD_DIM, chunk_rows
from model_bridges.model.layers.recomputation import KEEP_ALL, KEEP_STATES_TOO, Recomputation, nested_span
from model_bridges.model.layout import Layout

USABLE = 0.97
"""The fraction of a GPU's memory that a plan may use. The rest is a margin for errors in the estimate."""
TRAINER_CONTEXT_BYTES = 1.5 * costs.GIB
"""The trainer's CUDA context, with the kernels that it loads."""
COMMUNICATOR_BYTES = costs.GIB / 2
"""The memory that NCCL takes for each process group, according to its maintainers."""
SLACK = 1.1
"""The factor by which the allocator's fragmentation increases the memory of activations."""
GRADIENT_BYTES = 4
"""Per trained weight: its float32 gradient."""
MOMENT_BYTES = 8
"""Per trained weight: Adam's two float32 moments."""
OPTIMIZER_BYTES = MOMENT_BYTES + 4
"""Per trained weight: the moments and the float32 master weight."""
PLANNED_CONTEXT = 2
"""The keys that attention is assumed to gather per token, before any micro-batch is known."""


@dataclass(frozen=True)
class Activations:
    """Estimates the memory that forward and backward passes take on one pipeline rank.

    That is all memory beyond the weights, the gradients and the optimizer state.
    """

    config: ModelConfig
    model: Architecture
    layout: Layout
    pp_rank: int
    train_mtp: bool = False

    def bytes(self, tokens: int, context: float, recomputation: Recomputation) -> float:
        """Return the peak bytes for micro-batches of `tokens` tokens, without `SLACK`.

        `context` is the number of keys that attention gathers per token. It is above 1 when prefixes are shared.
        """
        saved = self._saved_elements(tokens, context, recomputation)
        temporary = self._temporary_elements(tokens, context, recomputation)
        return (saved + temporary) * _itemsize(self.config)

    @property
    def most_recomputation(self) -> Recomputation:
        """The recomputation that saves the most memory for one more forward pass."""
        most_blocks = max(len(blocks) for blocks in self.layout.stages(self.model.blocks))
        return Recomputation(selective=True, layers=2 * most_blocks)  # Each block is two layers.

    def recomputation(self, tokens: int, context: float, available: float) -> Recomputation:
        """Return the least recomputation that fits into `available` bytes, or nested checkpoints if none fits."""
        most_layers = self.most_recomputation.layers
        choices = [KEEP_STATES_TOO, KEEP_ALL]
        choices += [Recomputation(selective=True, layers=layers) for layers in range(most_layers + 1)]
        for choice in choices:
            if SLACK * self.bytes(tokens, context, choice) <= available:
                return choice
        return self.most_recomputation._replace(nested=True)

    def _saved_elements(self, tokens: int, context: float, recomputation: Recomputation) -> float:
        """Count the elements that stay allocated from the forward passes until their backward passes."""
        model = self.model
        layout = self.layout
        per_layer = []
        for kind in self._longest_stage():
            per_token = self._layer_elements(kind, context)
            if recomputation.selective:
                per_token -= costs.cheap_activations(model, layout, kind)
            if not recomputation.states:
                per_token += costs.delta_state_activations(model, layout, kind)
            per_layer.append(per_token)

        # A layer that is recomputed whole saves only its input.
        hidden_state = costs.hidden_state_size(model, layout)
        recomputed_layers = min(recomputation.layers, len(per_layer))
        saved_inputs = recomputed_layers
        if recomputation.nested:
            saved_inputs = math.ceil(recomputed_layers / nested_span(recomputed_layers))
        stage_per_token = sum(per_layer[recomputed_layers:]) + hidden_state * saved_inputs
        in_flight = self._micro_batches_in_flight()
        saved = in_flight * tokens * stage_per_token

        if self.config.fp8 and self.config.linear == "megatron":
            # FP8 keeps each matrix and its transpose at one byte per weight, which is the size of one bf16 copy.
            saved += costs.layer_weights(model, _rank_layers(model, layout, self.pp_rank)).dense / layout.tp
        if self.config.train_vision and model.vision and self.pp_rank == 0:
            # Each of the encoder's blocks saves only its input, and is recomputed.
            saved += in_flight * self._patches(tokens) * model.vision.hidden * (model.vision.blocks + 6)
        if self.train_mtp and self.pp_rank == layout.pp - 1:
            # The MTP layer is never recomputed. Beside its block, it saves the hidden states that go in and out.
            block = sum(
                costs.saved_activations(model, layout, kind, context=context, saves_swiglu=False)
                for kind in model.mtp_layers
            )
            saved += tokens * (block + 6 * hidden_state + model.hidden)
        return saved

    def _temporary_elements(self, tokens: int, context: float, recomputation: Recomputation) -> float:
        """Count the elements of the largest temporary allocation. Only one of these exists at a time."""
        model = self.model
        layout = self.layout
        largest_layer = max(self._layer_elements(kind, context) for kind in self._longest_stage())
        # A layer's backward pass has about three times its saved tensors alive.
        peaks = [3 * tokens * largest_layer]
        if model.attention.head_dim == SCORED_HEAD_DIM:
            # At this head size, attention's kernel holds a bounded block of the scores.
            scores = min(GPU_SCORES, tokens**2 * model.attention.heads / layout.tp / layout.cp)
            peaks.append(scores + tokens * largest_layer)
        if recomputation.nested:
            # The inputs of the other layers in that layer's span have been recomputed too.
            span_inputs = nested_span(recomputation.layers) * tokens * costs.hidden_state_size(model, layout)
            peaks = [peak + span_inputs for peak in peaks]
        if self.config.train_vision and model.vision and self.pp_rank == 0:
            # The encoder recomputes one block at a time.
            peaks.append(self._patches(tokens) * (24 * model.vision.hidden + 4 * model.vision.mlp))
        if self.pp_rank == layout.pp - 1:
            # The output head holds one chunk of logits, and the hidden states and their gradients.
            local_vocab = model.padded_vocab(layout.tp) // layout.tp
            logits = min(tokens, chunk_rows(local_vocab, on_gpu=True)) * local_vocab
            peaks.append(logits + 4 * tokens * model.hidden)
        return max(peaks)

    def _longest_stage(self) -> str:
        """Return the layer kinds of this rank's longest stage. With interleaving, a rank has several stages."""
        return max(_rank_stages(self.model, self.layout, self.pp_rank), key=len)

    def _layer_elements(self, kind: str, context: float) -> float:
        """Count the elements per token that a layer saves without recomputation."""
        # Only our own bf16 linear layer recomputes SwiGLU's output.
        saves_swiglu = self.config.lora_rank > 0 or self.config.fp8 or self.config.linear != "megatron"
        return costs.saved_activations(self.model, self.layout, kind, context=context, saves_swiglu=saves_swiglu)

    def _micro_batches_in_flight(self) -> int:
        """Count the forward passes that Megatron's pipeline schedule runs here before the first backward pass."""
        layout = self.layout
        ranks_to_end = layout.pp - self.pp_rank
        if layout.interleave == 1:
            return ranks_to_end
        return 2 * ranks_to_end - 1 + (layout.interleave - 1) * layout.pp

    def _patches(self, tokens: int) -> float:
        """Count the image patches that this rank encodes, in the worst case that every token is part of an image."""
        assert self.model.vision is not None
        return tokens * self.model.vision.merge**2 / self.layout.cp / self.layout.tp


@dataclass(frozen=True, kw_only=True)
class FrozenModel:
    """A teacher, or the model at `reference.path`, that is sharded over the trainer's ranks."""

    model: Architecture
    is_teacher: bool
    offload: bool
    """Whether it waits in host memory between its forward passes."""

    def bytes(self, config: ModelConfig, layout: Layout, pp_rank: int, *, images: bool) -> float:
        """Return the bytes of its weights on one rank. `config` and `layout` are the policy's."""
        layout = layout.beside(self.model)
        weights = _stage_weights(self.model, layout, pp_rank).per_rank(layout)
        if images and pp_rank == 0:
            weights += costs.encoder_parameters(self.model.vision)
        return weights * _itemsize(config)


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The bytes that the trainer takes on one GPU. `Footprint()` stands for a GPU without a trainer."""

    weights: float = 0
    trained_weights: float = 0
    """The part of `weights` that has gradients."""
    gradients: float = 0
    optimizer: float = 0
    reference: float = 0
    teachers: float = 0
    critic: float = 0
    """Its weights and optimizer state."""
    staging: float = 0
    """The buffers of the weight sync."""
    communicators: float = 0
    """NCCL's buffers."""
    context: float = 0
    """The CUDA context."""
    on_host: float = 0
    """All that is offloaded to host memory. The totals below do not include it."""
    uploaded: float = 0
    """The part of that which is frozen models. They come to the GPU once per step."""
    activations: float = 0
    """With the least recomputation that the config allows."""
    min_activations: float = 0
    """With the most recomputation that the config allows, short of nested checkpoints."""
    saved_by_nesting: float = 0
    """How much less than that they take with nested checkpoints, if the config allows those."""
    offloaded_model: float = 0
    """The largest offloaded frozen model. It is on the GPU for its forward pass, while there are no activations."""
    offloaded_weights: float = 0
    """The part of `weights` that waits in host memory while the engines sample."""
    downloaded: float = 0
    """The part of that which is trained. It is copied to the host once per step."""
    streaming: float = 0
    """The buffer and other tensors through which a sync sends offloaded weights, while the engines have no cache."""
    loading: float = 0
    """All that is allocated while Megatron copies the trained weights into its buffer, so that they exist twice.

    The gradient buffers exist by then, and the optimizer's state does not.
    """

    @property
    def frozen_weights(self) -> float:
        """The part of `weights` that has no gradients."""
        return self.weights - self.trained_weights

    @property
    def idle(self) -> float:
        """The bytes that stay allocated between the trainer's passes."""
        other_models = self.reference + self.teachers + self.critic
        return self.weights + self.optimizer + other_models + self.staging + self.communicators + self.context

    @property
    def while_sampling(self) -> float:
        """The bytes that stay allocated while engines that sleep have the GPU."""
        return self.idle - self.offloaded_weights

    @property
    def min_peak(self) -> float:
        """The peak bytes during training, with the most recomputation."""
        return self.idle + self.gradients + max(self.min_activations, self.offloaded_model)

    @property
    def nested_peak(self) -> float:
        """The peak bytes during training, with nested checkpoints."""
        return self.idle + self.gradients + max(self.min_activations - self.saved_by_nesting, self.offloaded_model)

    @property
    def peak(self) -> float:
        """The peak bytes during training, with the least recomputation."""
        return self.idle + self.gradients + max(self.activations, self.offloaded_model)

    def with_critic(self, critic: "Footprint") -> "Footprint":
        """Add the footprint of a critic's trainer. The two take turns, so they share gradients and activations."""
        # The critic loads after the policy, in the policy's process, and before a sync has made its buffers.
        loading_critic = self.idle - self.staging + critic.loading - critic.communicators - critic.context
        return replace(
            self,
            critic=critic.weights + critic.optimizer,
            gradients=max(self.gradients, critic.gradients),
            on_host=self.on_host + critic.on_host,
            activations=max(self.activations, critic.activations),
            min_activations=max(self.min_activations, critic.min_activations),
            loading=max(self.loading, loading_critic),
        )


def footprint(
    config: TrainerSettings,
    model: Architecture,
    layout: Layout,
    ranks: int,
    tokens: int,
    images: bool = False,
    *,
    buffers: float = 1,
    drafts: bool = False,
    frozen: Sequence[FrozenModel] = (),
    frees_gradients: bool = False,
) -> Footprint:
    """Estimate the trainer's memory on the pipeline rank that needs the most.

    Args:
        ranks: The number of trainer ranks in the job.
        tokens: The tokens in a micro-batch.
        images: Whether the run loads the vision encoder.
        buffers: The number of weight sync buffers. Each is as large as the embedding.
        drafts: Whether the engines use speculative decoding, for which the trainer holds the MTP layer.
        frozen: The teachers and the reference that share the trainer's ranks.
        frees_gradients: Whether the gradients are freed between updates, as they are for an engine that sleeps.
    """
    itemsize = _itemsize(config.model)
    ranks_per_stage = ranks // layout.pp

    def on_pipeline_rank(pp_rank: int) -> Footprint:
        """Return the footprint of one GPU of this pipeline rank."""
        weights = _policy_weights(config, model, layout, pp_rank, images=images, drafts=drafts)
        weight_bytes = itemsize * weights.held

        # The ranks of a stage divide its optimizer state evenly.
        optimizer = 0.0
        on_host = 0.0
        if config.optimizer.is_offloaded:
            on_host += OPTIMIZER_BYTES * weights.trained_by_stage / ranks_per_stage
        elif config.model.dtype == "float32":  # The weights are their own master copy.
            optimizer = MOMENT_BYTES * weights.trained_by_stage / ranks_per_stage
        else:
            optimizer = OPTIMIZER_BYTES * weights.trained_by_stage / ranks_per_stage

        reference = 0.0
        offloaded_copy = 0.0
        if config.copies_reference and config.train.is_reference_offloaded:
            offloaded_copy = weight_bytes
        elif config.copies_reference:
            reference += weight_bytes
        teachers = 0.0
        offloaded = []
        for frozen_model in frozen:
            size = frozen_model.bytes(config.model, layout, pp_rank, images=images)
            if frozen_model.offload:
                offloaded.append(size)
            elif frozen_model.is_teacher:
                teachers += size
            else:
                reference += size

        uploaded = offloaded_copy + sum(offloaded)
        if not frees_gradients:
            # Otherwise the copy of the policy comes up into the room that the gradients have left.
            offloaded.append(offloaded_copy)

        nested_activations, min_activations, activations = _activation_range(
            config, model, layout, pp_rank, tokens, drafts=drafts
        )
        trained_bytes = itemsize * weights.trained
        gradients = GRADIENT_BYTES * weights.trained
        communicators = COMMUNICATOR_BYTES * _communicator_count(layout, ranks)
        return Footprint(
            weights=weight_bytes,
            trained_weights=trained_bytes,
            gradients=gradients,
            optimizer=optimizer,
            reference=reference,
            teachers=teachers,
            staging=buffers * itemsize * (model.vocab * model.hidden),
            communicators=communicators,
            context=TRAINER_CONTEXT_BYTES,
            on_host=on_host + uploaded,
            uploaded=uploaded,
            activations=activations,
            min_activations=min_activations,
            saved_by_nesting=max(0, min_activations - nested_activations),
            offloaded_model=max(offloaded, default=0),
            loading=weight_bytes + trained_bytes + gradients + reference + communicators + TRAINER_CONTEXT_BYTES,
        )

    stages = [on_pipeline_rank(pp_rank) for pp_rank in range(layout.pp)]
    fullest = max(stages, key=lambda stage: stage.min_peak)
    return replace(fullest, loading=max(stage.loading for stage in stages))


def on_shared_base(trainer: Footprint, config: ModelConfig, model: Architecture, layout: Layout) -> Footprint:
    """Return the footprint of a trainer with LoRA that uses another trainer's frozen weights."""
    # Megatron allocates an embedding and an output head, which are dropped at once.
    dropped = _itemsize(config) * costs.vocabulary_weights(model) / layout.tp
    loading = max(trainer.loading - trainer.frozen_weights, dropped + trainer.communicators + trainer.context)
    return replace(trainer, weights=trainer.trained_weights, loading=loading)


class _PolicyWeights(NamedTuple):
    """Numbers of the policy's weights on one pipeline rank."""

    held: float
    """The weights that one rank holds."""
    trained: float
    """Those of them that have gradients."""
    trained_by_stage: float
    """The trained weights of all tensor- and expert-parallel ranks together. Each has optimizer state."""


def _policy_weights(
    config: TrainerSettings, model: Architecture, layout: Layout, pp_rank: int, *, images: bool, drafts: bool
) -> _PolicyWeights:
    """Count a pipeline rank's weights, with adapters, the vision encoder and the MTP layer where it has them.

    A weight that every tensor-parallel rank holds whole has optimizer state on each of them.
    """
    base = _stage_weights(model, layout, pp_rank)
    held = base.per_rank(layout)
    if config.model.lora_rank:
        # Dense adapters are counted as if every tensor-parallel rank held them whole.
        adapters = costs.layer_weights(model, _rank_layers(model, layout, pp_rank), lora_rank=config.model.lora_rank)
        trained = adapters.dense + adapters.routed / layout.ep
        trained_by_stage = adapters.dense * layout.tp + adapters.routed
        held += trained
    else:
        trained = held
        trained_by_stage = base.total

    if pp_rank == 0 and (images or config.model.train_vision):
        encoder = costs.encoder_parameters(model.vision)
        held += encoder
        if config.model.train_vision:
            trained += encoder
            trained_by_stage += encoder * layout.tp

    trains_mtp = config.train.trains_mtp(engines_draft=drafts)
    if pp_rank == layout.pp - 1 and (drafts or trains_mtp):
        block = costs.layer_weights(model, model.mtp_layers)
        projection = costs.mtp_projection_weights(model)
        mtp = projection + block.per_rank(layout)
        held += mtp
        if trains_mtp:
            trained += mtp
            trained_by_stage += projection * layout.tp + block.total
    return _PolicyWeights(held=held, trained=trained, trained_by_stage=trained_by_stage)


def _activation_range(
    config: TrainerSettings, model: Architecture, layout: Layout, pp_rank: int, tokens: int, *, drafts: bool
) -> tuple[float, float, float]:
    """Return the bytes of activations with nesting, the most and the least recomputation, as the config allows them."""
    train_mtp = config.train.trains_mtp(engines_draft=drafts)
    activations = Activations(config.model, model, layout, pp_rank, train_mtp=train_mtp)
    recompute_all = Recomputation(selective=True, layers=len(_rank_layers(model, layout, pp_rank)))
    most = KEEP_ALL if config.train.recompute is False else recompute_all
    least = recompute_all if config.train.recompute is True else KEEP_ALL
    nested = most._replace(nested=config.train.recompute == "auto")
    return (
        SLACK * activations.bytes(tokens, PLANNED_CONTEXT, nested),
        SLACK * activations.bytes(tokens, PLANNED_CONTEXT, most),
        SLACK * activations.bytes(tokens, PLANNED_CONTEXT, least),
    )


def _rank_stages(model: Architecture, layout: Layout, pp_rank: int) -> list[str]:
    """Return the layer kinds of each stage that a pipeline rank holds."""
    return [model.layers(blocks) for blocks in layout.stages(model.blocks)[pp_rank :: layout.pp]]


def _rank_layers(model: Architecture, layout: Layout, pp_rank: int) -> str:
    """Return the kinds of all layers that a pipeline rank holds."""
    return "".join(_rank_stages(model, layout, pp_rank))


def _stage_weights(model: Architecture, layout: Layout, pp_rank: int) -> costs.WeightCount:
    """Count a pipeline rank's weights, before tensor and expert parallelism shard them."""
    layers = costs.layer_weights(model, _rank_layers(model, layout, pp_rank))
    if layout.pp == 1:
        vocabulary = costs.vocabulary_weights(model)
    elif pp_rank in (0, layout.pp - 1):
        # The first rank has the embedding and the last has the output head, even if the two are tied.
        vocabulary = model.vocab * model.hidden
    else:
        vocabulary = 0
    return costs.WeightCount(dense=layers.dense + vocabulary, routed=layers.routed)


def _communicator_count(layout: Layout, ranks: int) -> int:
    """Count a rank's NCCL communicators. There is one for each of its process groups that has several members.

    The groups are those of the layers, the gradient reduction, the gradient norm and the weight sync.
    """
    data_parallel = ranks // layout.tp // layout.pp
    group_sizes = [layout.tp, layout.cp, layout.pp, layout.pp, data_parallel, ranks, layout.tp * layout.pp]
    if layout.ep > 1:
        expert_data_parallel = ranks // layout.ep // layout.pp
        group_sizes += [layout.ep, layout.ep, expert_data_parallel, layout.ep * layout.pp]
    return len([size for size in group_sizes if size > 1])


def _itemsize(config: ModelConfig) -> int:
    """Return the bytes of one weight or activation."""
    return getattr(torch, config.dtype).itemsize
