"""These types pass between the trainer and a loss. Tensors are `[tokens]`, over the tokens that carry a loss."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor


class Predictions(NamedTuple):
    """What the policy predicts. These tensors carry gradients."""

    logprobs: Tensor
    """They are normalised over each token's sampling mask, if it has one."""
    entropy: Tensor
    at_teacher_top: Tensor | None = None
    """`[tokens, k]`: the policy's log-probs of the teacher's k likeliest tokens, over the whole vocabulary."""
    at_rollout_top: Tensor | None = None
    """`[tokens, k]`: the policy's log-probs of the engine's k likeliest tokens, normalised like `logprobs`."""
    before_mask: Tensor | None = None
    """The sampled tokens' log-probs over the whole vocabulary, if those are not `logprobs`."""

    @property
    def values(self) -> Tensor:
        """The outputs of a scalar head, such as a critic's. They take the place of `logprobs`, with zero entropy."""
        return self.logprobs

    @property
    def unmasked_logprobs(self) -> Tensor:
        """The sampled tokens' log-probs over the whole vocabulary."""
        return self.logprobs if self.before_mask is None else self.before_mask


@dataclass(frozen=True)
class LossInputs:
    """What is known about the tokens before the forward pass that trains on them."""

    advantages: Tensor
    sequence_ids: Tensor
    """The index of each token's sequence, in ascending order."""
    rollout_logprobs: Tensor
    """The engine's log-probs, with NaN where it gave none."""
    old_logprobs: Tensor | None = None
    """The trainer's log-probs before this step's first update. None if unused, or if the weights are still those."""
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    teacher_top_logprobs: Tensor | None = None
    """`[tokens, k]`: the log-probs of the teacher's k likeliest tokens."""
    rollout_top_logprobs: Tensor | None = None
    """`[tokens, k]`: the log-probs of the engine's k likeliest tokens, with -inf where it has fewer."""
    has_high_entropy: Tensor | None = None
    """Whether the token is within `algorithm.top_entropy_quantile`."""
    unit_ids: Tensor | None = None
    """The index of each token's `Sample.unit` in its micro-batch, if all of the samples have one."""
    old_values: Tensor | None = None
    returns: Tensor | None = None
    """For a critic, these two are its samples' `values` and `returns`."""
    step: int = 1

    def __getitem__(self, rows: slice) -> Self:
        tensors: dict[str, Any] = {name: x[rows] for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)

    def old(self, logprobs: Tensor) -> Tensor:
        """Return the trainer's old log-probs. Before the first update, those are the current `logprobs`."""
        return logprobs.detach() if self.old_logprobs is None else self.old_logprobs

    def log_mismatch(self, logprobs: Tensor) -> Tensor:
        """Return the log of the trainer's old probability over the engine's, with 0 where the engine gave none."""
        return torch.where(self.rollout_logprobs.isnan(), 0, self.old(logprobs) - self.rollout_logprobs)


@dataclass(frozen=True)
class LossOutput:
    """Each token's loss, and further values per token whose means are logged under their names."""

    losses: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    metric_weights: Tensor | None = None
    """Each token's weight in the metrics' means. With None, all are equal."""

    def __getitem__(self, rows: slice) -> "LossOutput":
        metrics = {name: values[rows] for name, values in self.metrics.items()}
        weights = None if self.metric_weights is None else self.metric_weights[rows]
        return LossOutput(self.losses[rows], metrics, weights)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the trainer must provide for a loss. It computes nothing else."""

    old: bool = False
    rollout: bool = False
    reference: bool = False
    teacher: bool = False
    """Each of these four stands for that field of `LossInputs`, such as `teacher_logprobs`."""
    teacher_top_k: int = 0
    rollout_top_k: int = 0
    top_entropy_quantile: float = 1.0
    every_sample: bool = False
    """Whether a sample without advantage has a gradient. If not, the trainer skips it."""

    def __or__(self, other: "Needs") -> "Needs":
        """Return what both need together."""
        return Needs(
            old=self.old or other.old,
            rollout=self.rollout or other.rollout,
            reference=self.reference or other.reference,
            teacher=self.teacher or other.teacher,
            teacher_top_k=max(self.teacher_top_k, other.teacher_top_k),
            rollout_top_k=max(self.rollout_top_k, other.rollout_top_k),
            top_entropy_quantile=min(self.top_entropy_quantile, other.top_entropy_quantile),
            every_sample=self.every_sample or other.every_sample,
        )


class Loss(Protocol):
    """A loss gives each token's loss, and the trainer aggregates them."""

    needs: Needs
    metrics: tuple[str, ...]
    """The names that are logged, as null, even for a step without samples."""
    author: str | None
    """The title of the user's function, if there is one. It is blamed for a loss that is not finite."""

    def needs_sequences(self, inputs: LossInputs) -> bool:
        """Return whether the loss must see whole sequences, which costs a second pass through the output head.

        Otherwise the head calls it on a chunk of tokens at a time.
        """

    def __call__(self, inputs: LossInputs, policy: Predictions) -> LossOutput: ...
