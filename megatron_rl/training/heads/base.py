"""The interfaces between the trainer and a head. One subclass holds all of a head: its weights, module and loss."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.algorithms.samples import Sample
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.training.optim.groups import ParamGroup
from megatron_rl.training.packing import PackedBatch
from megatron_rl.training.passes import AuxiliaryLoss
from model_bridges.architecture import Architecture
from model_bridges.model.sharded import ShardedModel
from model_bridges.spec import HeadSpec


@dataclass(frozen=True, kw_only=True)
class HeadContext:
    """What decides whether a run's model has a head."""

    settings: TrainerSettings
    engines_draft: bool
    """Whether the engines use speculative decoding."""


class OptionalHead(HeadSpec):
    """A head that only some runs have. Its parameters are in the policy's group, unless it is an `AuxiliaryHead`."""

    @classmethod
    @abc.abstractmethod
    def for_run(cls, context: HeadContext) -> "OptionalHead | None":
        """Return the head as this run needs it, or None if the run does not."""


class AuxiliaryHead(OptionalHead):
    """A further output of the model, with its own loss and parameter group.

    The trainer minimises `weight` times the mean loss of the head's predictions in a mini-batch, and logs that mean as
    `<name>_loss`. A head learns from every sample, even from those that the policy skips.
    """

    def __init__(self, *, title: str, weight: float, param_group: ParamGroup) -> None:
        """With a `weight` of 0, the model holds the head and does not train it."""
        self.name = param_group.name
        self.title = title
        """Names the head at the start of a message."""
        self.weight = weight
        self.is_trained = weight > 0
        self.param_group = param_group

    @property
    def is_resting(self) -> bool:
        """Whether a trained head sits the current step out. It then costs no time, and does not change."""
        return False

    def finish_step(self, metrics: Mapping[str, float | None], model: Architecture) -> None:
        """Take note of a finished step's metrics. This is collective."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs besides tensors, as JSON values."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""

    @abc.abstractmethod
    def count_predictions(self, samples: Sequence[Sample]) -> int:
        """Return the number of predictions that carry a loss. The samples may have only their metadata."""

    @abc.abstractmethod
    def loss_for(self, model: ShardedModel, batches: Sequence[PackedBatch], scale: float) -> AuxiliaryLoss:
        """Return the loss for one pass over this rank's micro-batches. This is collective.

        Its scalar is `scale` times the sum of the predictions' losses. Its result, `[1]`, is that sum unscaled.
        """
