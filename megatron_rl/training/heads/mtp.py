"""The head that trains the multi-token prediction (MTP) layer, which drafts tokens in speculative decoding.

The layer reads `hidden[t - 1]` with token `t`, and predicts token `t + 1`. We hold that input at position `t`, where it
depends only on the tokens up to there. So prefixes stay shared, and the targets are the policy's, except that nothing
predicts a sequence's second token.

The loss reaches only the MTP layer. It changes neither the other layers, the embedding nor the output head.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from numpy.typing import NDArray
from torch import Tensor

from megatron_rl.algorithms.samples import Sample
from megatron_rl.training.heads.base import AuxiliaryHead, HeadContext
from megatron_rl.training.heads.mtp_schedule import MTPSchedule
from megatron_rl.training.optim.groups import ParamGroup
from megatron_rl.training.packing import PackedBatch
from megatron_rl.training.passes import AuxiliaryLoss
from model_bridges.architecture import Architecture
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.mapping import is_mtp
from model_bridges.model.layers.base import Batch, Build
from model_bridges.model.layers.context import local_part
from model_bridges.model.layers.head import Head
from model_bridges.model.layers.mtp import MTPLayer
from model_bridges.model.sharded import ShardedModel
from model_bridges.model.stages import Stage
from model_bridges.prefix_tree import PrefixTreeBatch, Segment
from model_bridges.runtime import distributed

AUTO_WEIGHT = 0.1
AUTO_LR_FACTOR = 10
"""With `auto`, the layer learns this many times as fast as the policy. At the same rate, it can fall behind."""
MAX_AUTO_LR = 3e-4


class MTPHead(AuxiliaryHead):
    """Trains the MTP layer by cross-entropy on the sampled tokens."""

    @classmethod
    @override
    def for_run(cls, context: HeadContext) -> "MTPHead | None":
        settings = context.settings
        weight = settings.train.mtp_weight
        # Engines that draft get the layer from the trainer at every sync, even if it is frozen.
        if not settings.train.always_trains_mtp and not context.engines_draft:
            return None
        optimizer = settings.optimizer
        lr = optimizer.mtp_lr
        # LoRA's usual rates are already about ten times those of full training.
        if lr is None and weight == "auto" and not settings.model.lora_rank:
            lr = min(AUTO_LR_FACTOR * optimizer.lr, MAX_AUTO_LR)
        group = ParamGroup(name="mtp", claims=is_mtp, clip_grad=optimizer.clip_grad, lr=lr, may_rest=weight == "auto")
        if weight == "auto":
            return ScheduledMTPHead(title="The MTP layer", weight=AUTO_WEIGHT, param_group=group)
        return cls(title="The MTP layer", weight=weight, param_group=group)

    @override
    def add_to(self, source: HFCheckpoint) -> HFCheckpoint:
        return source.with_mtp("train.mtp_weight is set" if self.is_trained else "The engines need the MTP layer")

    @override
    def make_module(self, build: Build) -> MTPLayer:
        return MTPLayer(build)

    @override
    def count_predictions(self, samples: Sequence[Sample]) -> int:
        count = 0
        for sample in samples:
            trajectory = sample.trajectory
            count += trajectory.sampled_tokens
            if trajectory.sampled_tokens and trajectory.prompt_tokens == 1:
                count -= 1
        return count

    @override
    def loss_for(self, model: ShardedModel, batches: Sequence[PackedBatch], scale: float) -> AuxiliaryLoss:
        return _MTPLoss(model, batches, scale)


class ScheduledMTPHead(MTPHead):
    """Trains the MTP layer only in the steps that an `MTPSchedule` picks."""

    _schedule = MTPSchedule()

    @property
    @override
    def is_resting(self) -> bool:
        return not self._schedule.is_due

    @override
    def finish_step(self, metrics: Mapping[str, float | None], model: Architecture) -> None:
        """Decide whether the next step trains the layer. This is collective, since each rank has its own times."""
        self._schedule = distributed.broadcast(self._schedule.after_step(metrics, model))

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._schedule.model_dump()

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._schedule = MTPSchedule.model_validate(state)


@dataclass(frozen=True, kw_only=True)
class _ShiftedBatch:
    """A packed batch without its sequences' first tokens, which have no hidden state before them."""

    segments: list[Segment]
    slots: NDArray[np.int64]
    """`[tokens]`: each token's index in the packed batch."""
    previous_slots: NDArray[np.int64]
    """`[tokens]`: the index in the packed batch of the token before it in its sequence."""
    positions: NDArray[np.int64]
    """`[predictions]`: the index among these tokens of the one that makes each prediction."""
    targets: NDArray[np.int64]


class _ShiftedSegment(NamedTuple):
    depth: int
    parent: int | None
    """The parent's index among the packed batch's segments."""
    slots: NDArray[np.int64]


def _shift(batch: PackedBatch, multiple: int) -> _ShiftedBatch:
    """Drop each sequence's first token, and pad the batch again to a multiple of `multiple` tokens."""
    ends = np.cumsum([segment.length for segment in batch.segments])
    previous_slots = np.arange(len(batch.tokens)) - 1
    kept: dict[int, _ShiftedSegment] = {}
    for index, (segment, end) in enumerate(zip(batch.segments, ends, strict=True)):
        start = end - segment.length
        if segment.parent is None:
            previous_slots[start] = -1
            start += 1
        else:
            previous_slots[start] = ends[segment.parent] - 1
        # A root of one token disappears, and its children become roots.
        if start < end:
            parent = segment.parent if segment.parent in kept else None
            depth = 0 if parent is None else kept[parent].depth + 1
            kept[index] = _ShiftedSegment(depth, parent, np.arange(start, end))

    tokens = sum(len(segment.slots) for segment in kept.values())
    padding = -tokens % multiple if tokens else multiple
    if padding:
        kept[-1] = _ShiftedSegment(depth=0, parent=None, slots=np.zeros(padding, np.int64))

    # The layers need the segments level by level.
    order = sorted(kept, key=lambda index: kept[index].depth)
    new_index = {index: position for position, index in enumerate(order)}
    ordered = [kept[index] for index in order]
    segments = [Segment(len(slots), None if parent is None else new_index[parent]) for _, parent, slots in ordered]
    slots = np.concatenate([segment.slots for segment in ordered])

    position_of_slot = np.zeros_like(previous_slots)
    position_of_slot[slots] = np.arange(len(slots))
    is_predicted = previous_slots[batch.positions] >= 0
    return _ShiftedBatch(
        segments=segments,
        slots=slots,
        previous_slots=previous_slots[slots].clip(min=0),
        positions=position_of_slot[batch.positions[is_predicted]],
        targets=batch.targets[is_predicted],
    )


class _MTPLoss:
    """The `AuxiliaryLoss` of one pass over micro-batches. The constructor and the call are collective."""

    def __init__(self, model: ShardedModel, batches: Sequence[PackedBatch], scale: float) -> None:
        self._model = model
        self._batches = batches
        self._scale = scale
        self._token_ids = np.unique(np.concatenate([batch.tokens for batch in batches]))
        self._embeddings = _send_embeddings(model, distributed.upload(self._token_ids.astype(np.int64)))

    def __call__(self, index: int, stage: Stage, tree: PrefixTreeBatch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        assert self._embeddings is not None
        layout = self._model.layout
        groups = self._model.groups
        batch = self._batches[index]
        shifted = _shift(batch, multiple=layout.tp * layout.cp)

        # The token before one of this rank's may be on another rank.
        hidden = hidden.detach()
        if layout.sequence:
            hidden = gather_from_sequence_parallel_region(hidden, group=groups.tp)
        hidden = gather_from_sequence_parallel_region(hidden, group=groups.cp)

        tokens = batch.tokens[shifted.slots]
        previous_slots = distributed.upload(shifted.previous_slots)
        embedding_rows = stage.in_stream(distributed.upload(np.searchsorted(self._token_ids, tokens)))
        cos, sin = stage.rotary(local_part(tree.positions.index_select(0, previous_slots), groups.cp))
        draft_hidden = stage.heads["mtp"](
            hidden.index_select(0, stage.in_stream(previous_slots)),
            self._embeddings.index_select(0, embedding_rows)[:, None],
            Batch(PrefixTreeBatch(tokens, shifted.segments), cos, sin),
        )

        positions = distributed.upload(shifted.positions)
        targets = distributed.upload(shifted.targets)
        cross_entropy = torch.zeros(1, dtype=torch.float64, device=distributed.device())

        def chunk_loss(_rows: slice, logprobs: Tensor, _entropy: Tensor) -> Tensor:
            cross_entropy.sub_(logprobs.detach().double().sum())
            return -self._scale * logprobs.sum()

        head = Head(stage.build, stage.head_weight.detach(), draft_hidden, positions, targets, temperature=1.0)
        return head.loss(chunk_loss), cross_entropy


@torch.no_grad()
def _send_embeddings(model: ShardedModel, token_ids: Tensor) -> Tensor | None:
    """Return the embeddings of `token_ids`, `[ids, hidden]`, on the last pipeline rank. This is collective.

    The first pipeline rank sends them, which saves the last one a copy of the whole table.
    """
    tp = model.groups.tp
    pp = model.groups.pp
    has_table = model.stages[0].pre_process
    needs_embeddings = model.stages[-1].post_process
    if has_table:
        table = model.stages[0].embedding.word_embeddings.weight
        rows = token_ids - tp.rank() * len(table)
        # Rows that another tensor-parallel rank holds are zero here.
        clamped = rows.clamp(0, len(table) - 1)
        embeddings = F.embedding(clamped, table) * (clamped == rows)[:, None]
        dist.all_reduce(embeddings, group=tp)
        if needs_embeddings:
            return embeddings
        dist.send(embeddings, group=pp, group_dst=pp.size() - 1)
    elif needs_embeddings:
        embeddings = token_ids.new_empty(len(token_ids), model.architecture.hidden, dtype=model.dtype)
        dist.recv(embeddings, group=pp, group_src=0)
        return embeddings
    return None
