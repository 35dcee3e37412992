"""A loss gives each token's loss from that token's log-prob and entropy alone, and the trainer aggregates.

That lets the output head take gradients a chunk at a time. What depends on a whole sequence enters as a constant.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from megatron_rl.config import AlgorithmConfig


@dataclass(frozen=True)
class LossInputs:
    """What is known of the tokens that carry a loss, before the pass that trains on them. All are `[tokens]`."""

    advantages: Tensor
    sequence_ids: Tensor
    rollout_logprobs: Tensor
    """The engine's; NaN where it gave none."""
    old_logprobs: Tensor | None = None
    """The trainer's before this step's first update; None while the weights are still those."""
    reference_logprobs: Tensor | None = None
    sequence_log_ratio: Tensor | None = None
    """The mean of `logprobs - old_logprobs` over the sequence."""
    sequence_log_mismatch: Tensor | None = None
    """The sum of `log_mismatch` over the sequence."""

    def __getitem__(self, rows: slice) -> Self:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return replace(self, **{name: value[rows] for name, value in values.items() if value is not None})

    def old(self, logprobs: Tensor) -> Tensor:
        return logprobs.detach() if self.old_logprobs is None else self.old_logprobs

    def log_mismatch(self, logprobs: Tensor) -> Tensor:
        """The log of the trainer's old probability over the engine's; 0 where the engine gave none."""
        return torch.where(self.rollout_logprobs.isnan(), 0, self.old(logprobs) - self.rollout_logprobs)

    def with_sequences(self, logprobs: Tensor) -> Self:
        def total(values: Tensor) -> Tensor:
            return torch.zeros_like(values).index_add_(0, self.sequence_ids, values)[self.sequence_ids]

        return replace(
            self,
            sequence_log_ratio=total(logprobs - self.old(logprobs)) / total(torch.ones_like(logprobs)),
            sequence_log_mismatch=total(self.log_mismatch(logprobs)),
        )


@dataclass(frozen=True)
class LossOutput:
    losses: Tensor
    """`[tokens]`."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Each is `[tokens]`, and its mean is logged under its name."""


class Loss(Protocol):
    metrics: tuple[str, ...]
    """The names in its outputs."""
    skips_zero_advantage: bool
    """Whether a sample without advantage has no gradient, and so need not be computed."""

    def needs_sequences(self, inputs: LossInputs) -> bool:
        """Whether `with_sequences` must come first, which costs a second pass through the output head."""

    def __call__(self, inputs: LossInputs, logprobs: Tensor, entropy: Tensor) -> LossOutput: ...


class CrossEntropy:
    metrics: tuple[str, ...] = ()
    skips_zero_advantage = False

    def needs_sequences(self, inputs: LossInputs) -> bool:
        return False

    def __call__(self, inputs: LossInputs, logprobs: Tensor, entropy: Tensor) -> LossOutput:
        return LossOutput(-logprobs)


class PolicyLoss:
    """One of `POLICY_LOSSES`, with importance sampling against the engine, the KL loss and the entropy bonus."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self.metrics: tuple[str, ...] = ("kl", "clipped_frac") if config.kl_coef else ("clipped_frac",)
        self.skips_zero_advantage = not (config.kl_coef or config.entropy_coef)
        self._corrects_sequences = config.correction != "none" and config.correction_level == "sequence"

    def needs_sequences(self, inputs: LossInputs) -> bool:
        return self._corrects_sequences or (self._config.loss == "gspo" and inputs.old_logprobs is not None)

    def __call__(self, inputs: LossInputs, logprobs: Tensor, entropy: Tensor) -> LossOutput:
        config, reference = self._config, inputs.reference_logprobs
        losses, clipped = POLICY_LOSSES[config.loss](config, inputs, logprobs)
        if config.correction != "none":
            by_sequence = inputs.sequence_log_mismatch if self._corrects_sequences else None
            losses = losses * _correction(config, inputs.log_mismatch(logprobs) if by_sequence is None else by_sequence)
        kl = torch.zeros_like(losses) if reference is None else KL_ESTIMATORS[config.kl_estimator](logprobs - reference)
        losses = losses + config.kl_coef * kl - config.entropy_coef * entropy
        return LossOutput(losses, {"kl": kl, "clipped_frac": clipped})


def clipped_loss(config: AlgorithmConfig, inputs: LossInputs, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    return _surrogate(config, inputs.advantages, logprobs - inputs.old(logprobs))


def gspo_loss(config: AlgorithmConfig, inputs: LossInputs, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """The sequence's ratio with the token's gradient. Summed over the sequence, that is the sequence's gradient."""
    log_ratio = 0 if inputs.sequence_log_ratio is None else inputs.sequence_log_ratio
    return _surrogate(config, inputs.advantages, log_ratio + (logprobs - logprobs.detach()))


def cispo_loss(config: AlgorithmConfig, inputs: LossInputs, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    ratio, bounded = _ratios(config, logprobs - inputs.old(logprobs))
    return -bounded.detach() * inputs.advantages * logprobs, bounded != ratio


POLICY_LOSSES: dict[str, Callable[[AlgorithmConfig, LossInputs, Tensor], tuple[Tensor, Tensor]]] = {
    "clip": clipped_loss,
    "gspo": gspo_loss,
    "cispo": cispo_loss,
}
"""By `algorithm.loss`. Each gives the tokens' losses, and whether clipping changed them."""


def _k3(log_ratio: Tensor) -> Tensor:
    difference = (-log_ratio).clamp(-20, 20)
    return (difference.exp() - difference - 1).clamp(-10, 10)


KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": _k3,
    "low_var_kl": _k3,
}
"""Of the log of the policy's probability over the reference's."""


def _ratios(config: AlgorithmConfig, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """As it is, and clipped."""
    ratio = log_ratio.clamp(-20, 20).exp()
    return ratio, ratio.clamp(1 - config.clip_low, 1 + config.clip_high)


def _surrogate(config: AlgorithmConfig, advantages: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    ratio, bounded = _ratios(config, log_ratio)
    losses = torch.maximum(-advantages * ratio, -advantages * bounded)
    if config.dual_clip is not None:
        losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * config.dual_clip), losses)
    return losses, losses != -advantages * ratio


def _correction(config: AlgorithmConfig, log_ratio: Tensor) -> Tensor:
    ratio, high = log_ratio.clamp(-20, 20).exp(), config.correction_high
    if config.correction == "truncate":
        return ratio.clamp(max=high)
    low = 1 / high if config.correction_low is None else config.correction_low
    return ratio * ((ratio >= low) & (ratio <= high))
