"""A frozen model, such as a teacher or the KL reference, scores the policy's tokens on the policy's own ranks."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_rl.config import ModelConfig
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.training import passes
from megatron_rl.training.offload import HostWeights
from megatron_rl.training.packing import PackedBatch
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.model.layers import fp8, transformer_engine
from model_bridges.model.layers.head import Head, OutputHead
from model_bridges.model.layout import Layout
from model_bridges.model.sharded import ShardedModel
from model_bridges.spec import ModelSpec


class Scores(NamedTuple):
    """A model's scores for the predictions of one micro-batch."""

    logprobs: Tensor
    """`[predictions]`: the log-probs of the targets."""
    top_ids: Tensor
    """`[predictions, k]`: the k likeliest tokens."""
    top_logprobs: Tensor
    """`[predictions, k]`: their log-probs."""

    @classmethod
    def zeros(cls, predictions: int, top_k: int, device: torch.device) -> "Scores":
        top = torch.zeros(predictions, top_k, device=device)
        return cls(logprobs=torch.zeros(predictions, device=device), top_ids=top.long(), top_logprobs=top)


class Scorer(Protocol):
    """A model that scores the policy's tokens, on the trainer's ranks or on servers."""

    def score(self, batches: Sequence[PackedBatch], top_k: int = 0) -> list[Scores]:
        """Return each micro-batch's scores on the last pipeline stage, and an empty list on the others.

        This is collective, and all ranks pass the same number of micro-batches.
        """


class FrozenModel:
    """A `Scorer` on the trainer's ranks. The constructor and `score` are collective.

    It has the policy's layout, dtype and linear layers, and may be of any size and family. With `offload`, its weights
    wait in host memory between calls. With `replays_routes`, it uses the experts that the policy's engine chose.
    """

    def __init__(
        self,
        source: HFCheckpoint,
        layout: Layout,
        config: TrainerSettings,
        *,
        vision: bool,
        offload: bool,
        replays_routes: bool = False,
    ) -> None:
        dtype = getattr(torch, config.model.dtype)
        self._model = ShardedModel(source, layout.beside(source.architecture), dtype, ModelSpec(vision=vision))
        self._temperature = config.temperature
        self._replays_routes = replays_routes
        weights = [shard.parameter.requires_grad_(False) for shard in self._model.shards]
        # This comes first, because offloading empties the weights, whose shapes the linear layers need.
        choose_linear_layers(self._model, config.model)
        self._host_weights = HostWeights(weights) if offload else None

    def score(self, batches: Sequence[PackedBatch], top_k: int = 0) -> list[Scores]:
        if not self._replays_routes:
            batches = [replace(batch, routes=None) for batch in batches]
        with self._host_weights.on_device() if self._host_weights else contextlib.nullcontext():
            return score_with(self._model, batches, self._temperature, top_k)


def score_with(model: ShardedModel, batches: Sequence[PackedBatch], temperature: float, top_k: int) -> list[Scores]:
    """Return a model's scores over the whole vocabulary, as a `Scorer` does. This is collective."""

    def read_head(head: OutputHead) -> Scores:
        assert isinstance(head, Head)
        if top_k:
            return Scores(*head.likeliest(top_k))
        return Scores.zeros(head.count, 0, head.hidden.device)._replace(logprobs=head.logprobs())

    return passes.read(model, batches, temperature, read_head)


def choose_linear_layers(model: ShardedModel, config: ModelConfig) -> None:
    """Switch the model's linear layers to those that `model.linear` and `model.fp8` ask for."""
    for stage in model.stages:
        if config.linear == "transformer_engine":
            transformer_engine.use_in(stage, config.fp8)
        elif config.fp8:
            fp8.use_in(stage)
