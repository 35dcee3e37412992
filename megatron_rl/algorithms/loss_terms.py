"""A loss term masks, weights or adds to the policy loss, and says what the trainer must compute for it.

To add one, subclass `LossTerm` and list it in `terms_for`. All tensors are `[tokens]` unless they say otherwise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from megatron_rl.algorithms.loss_types import LossInputs, LossOutput, Needs, Predictions
from megatron_rl.algorithms.policy_losses import MAX_LOG_RATIO, sequence_mean, sequence_sum
from megatron_rl.config import AlgorithmConfig

LEAST_REMAINING_MASS = 1e-5
"""Float32 log-probs cannot resolve less probability than this outside the top k tokens."""


@dataclass(frozen=True, kw_only=True)
class TermInputs:
    """What a term reads."""

    given: LossInputs
    policy: Predictions
    old_logprobs: Tensor
    """The log-probs of the old policy, which `algorithm.old_policy` chooses."""
    advantages: Tensor
    """The advantages, after every term has adjusted them."""


class LossTerm:
    """The base class of loss terms. It changes nothing."""

    needs = Needs()
    metrics: tuple[str, ...] = ()
    """The metrics that are logged, as null, even for a step without samples."""

    def needs_sequences(self, *, policy_has_moved: bool) -> bool:
        """Return whether the term must see whole sequences. Until the policy moves, every ratio is 1."""
        return False

    def adjust_advantages(self, advantages: Tensor, old_logprobs: Tensor, given: LossInputs) -> Tensor:
        """Return the advantages that the loss function gets."""
        return advantages

    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        """Return `losses` with this term applied, and the term's metrics."""
        return LossOutput(losses)


def terms_for(config: AlgorithmConfig, *, function_reads_teacher: bool) -> list[LossTerm]:
    """Return the config's terms, in the order of their use. Masks and weights do not reach the terms after them."""
    terms: list[LossTerm] = []
    if config.correction == "score_centering":
        terms.append(ScoreCentering(config))
    if config.off_policy_threshold is not None:
        terms.append(OffPolicyMask(config.off_policy_threshold))
    if config.top_entropy_quantile < 1:
        terms.append(HighEntropyMask(config.top_entropy_quantile))
    if config.correction in ("truncate", "mask"):
        terms.append(ImportanceCorrection(config))
    if config.teacher_coef > 0 or function_reads_teacher:
        terms.append(SampledDistillation(0 if config.teacher_top_k else config.teacher_coef))
    if config.teacher_top_k:
        terms.append(TopKDistillation(config.teacher_top_k, config.teacher_coef))
    if config.kl_coef > 0:
        terms.append(KlPenalty(config.kl_coef, KL_ESTIMATORS[config.kl_estimator]))
    # It is there even with a coefficient of 0, since the output head differentiates by the entropy.
    terms.append(EntropyBonus(config.entropy_coef))
    return terms


class OffPolicyMask(LossTerm):
    """Masks a sequence with a negative advantage once its mean log-prob has fallen by more than `threshold`."""

    needs = Needs(old=True)

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold

    @override
    def needs_sequences(self, *, policy_has_moved: bool) -> bool:
        return policy_has_moved

    @override
    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        drift = sequence_mean(inputs.old_logprobs - inputs.policy.logprobs.detach(), inputs.given.sequence_ids)
        is_masked = (inputs.advantages < 0) & (drift > self._threshold)
        return LossOutput(losses * ~is_masked, {"off_policy_frac": is_masked})


class HighEntropyMask(LossTerm):
    """Trains only the share `quantile` of a step's tokens that has the highest entropy."""

    def __init__(self, quantile: float) -> None:
        # The quantile is over all samples, so the trainer must compute them all.
        self.needs = Needs(top_entropy_quantile=quantile, every_sample=True)

    @override
    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        mask = inputs.given.has_high_entropy
        return LossOutput(losses if mask is None else losses * mask)


class ImportanceWeight:
    """Turns the log of a probability ratio into a weight. `kind` is `truncate`, `mask`, or `none` for a weight of 1."""

    def __init__(self, kind: str, config: AlgorithmConfig) -> None:
        self._kind = kind
        self._high = config.correction_high
        self._low = 1 / self._high if config.correction_low is None else config.correction_low

    def __call__(self, log_ratio: Tensor) -> Tensor:
        if self._kind == "none":
            return torch.ones_like(log_ratio)
        ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        if self._kind == "truncate":
            return ratio.clamp(max=self._high)
        is_kept = (ratio >= self._low) & (ratio <= self._high)
        return ratio * is_kept


class ImportanceCorrection(LossTerm):
    """Weights each token by the trainer's old probability over the engine's, truncated or masked."""

    needs = Needs(old=True)

    def __init__(self, config: AlgorithmConfig) -> None:
        self._weight = ImportanceWeight(config.correction, config)
        self._is_per_sequence = config.correction_level == "sequence"

    @override
    def needs_sequences(self, *, policy_has_moved: bool) -> bool:
        return self._is_per_sequence

    @override
    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        log_ratio = inputs.given.log_mismatch(inputs.policy.logprobs)
        if self._is_per_sequence:
            log_ratio = sequence_sum(log_ratio, inputs.given.sequence_ids)
        return LossOutput(losses * self._weight(log_ratio))


class ScoreCentering(LossTerm):
    """Weights the loss of `reinforce`, and subtracts its mean over the engine's distribution (arXiv 2609.20807).

    A token's score is the gradient of its log-prob. If the engine differs from the trainer, the mean score is not 0,
    and pulls the policy towards the engine. That mean is exact over the engine's k likeliest tokens. Over the others,
    the engine's probabilities are taken to be proportional to the trainer's.
    """

    def __init__(self, config: AlgorithmConfig) -> None:
        self._weight = ImportanceWeight(config.centering_weight, config)
        self.needs = Needs(rollout=True, rollout_top_k=config.rollout_top_k)

    @override
    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        engine_top = inputs.given.rollout_top_logprobs
        policy_top = inputs.policy.at_rollout_top
        assert engine_top is not None and policy_top is not None
        is_padding = engine_top.isinf()
        coefficients = self._coefficients(engine_top, policy_top.detach().masked_fill(is_padding, -math.inf))
        mean_score = (coefficients.masked_fill(is_padding, 0) * policy_top).sum(1)
        weights = self._weight(inputs.policy.logprobs.detach() - inputs.given.rollout_logprobs)
        return LossOutput(losses * weights + inputs.advantages * mean_score)

    def _coefficients(self, engine: Tensor, policy: Tensor) -> Tensor:
        """Return each top token's factor in the mean weighted score. All three tensors are `[tokens, k]`.

        The trainer's own mean score is 0. So the other tokens' part of it is minus that of the top tokens.
        """
        engine_rest = (1 - engine.double().exp().sum(1, keepdim=True)).clamp(min=0)
        # Only the denominator has a floor. With both at one floor, the ratio would be 1 whatever the masses are.
        policy_rest = (1 - policy.double().exp().sum(1, keepdim=True)).clamp(min=LEAST_REMAINING_MASS)
        rest_ratio = (engine_rest / policy_rest).float()
        rest_weight = rest_ratio * self._weight(-rest_ratio.log())
        return engine.exp() * self._weight(policy - engine) - rest_weight * policy.exp()


class SampledDistillation(LossTerm):
    """Subtracts the sampled reverse KL to a teacher from the advantages. With a `coef` of 0 it only logs that KL."""

    metrics = ("teacher_kl",)

    def __init__(self, coef: float) -> None:
        self._coef = coef
        self.needs = Needs(teacher=True, old=coef > 0, every_sample=True)

    @override
    def adjust_advantages(self, advantages: Tensor, old_logprobs: Tensor, given: LossInputs) -> Tensor:
        if not self._coef or given.teacher_logprobs is None:
            return advantages
        return advantages - self._coef * (old_logprobs - given.teacher_logprobs)

    @override
    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        teacher = inputs.given.teacher_logprobs
        if teacher is None:
            return LossOutput(losses)
        return LossOutput(losses, {"teacher_kl": inputs.policy.logprobs - teacher})


class TopKDistillation(LossTerm):
    """Adds the forward KL over a teacher's `k` likeliest tokens, with all other tokens as one more class."""

    def __init__(self, k: int, coef: float) -> None:
        self._coef = coef
        self.needs = Needs(teacher_top_k=k)

    @override
    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        teacher = inputs.given.teacher_top_logprobs
        policy = inputs.policy.at_teacher_top
        if teacher is None or policy is None:
            return LossOutput(losses)
        kl = _top_k_kl(teacher, policy)
        return LossOutput(losses + self._coef * kl, {"teacher_top_k_kl": kl})


class KlPenalty(LossTerm):
    """Adds an estimate of the KL to the reference model."""

    needs = Needs(reference=True, every_sample=True)
    metrics = ("kl",)

    def __init__(self, coef: float, estimator: Callable[[Tensor], Tensor]) -> None:
        self._coef = coef
        self._estimator = estimator

    @override
    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        reference = inputs.given.reference_logprobs
        if reference is None:
            return LossOutput(losses)
        # Under a sampling mask, a policy that had collapsed onto one token would have a log-prob without gradient.
        kl = self._estimator(inputs.policy.unmasked_logprobs - reference)
        return LossOutput(losses + self._coef * kl, {"kl": kl})


class EntropyBonus(LossTerm):
    """Subtracts the policy's entropy."""

    def __init__(self, coef: float) -> None:
        self._coef = coef
        self.needs = Needs(every_sample=coef != 0)

    @override
    def apply(self, losses: Tensor, inputs: TermInputs) -> LossOutput:
        return LossOutput(losses - self._coef * inputs.policy.entropy)


def _top_k_kl(teacher: Tensor, policy: Tensor) -> Tensor:
    """Return the forward KL over the teacher's k likeliest tokens, with all other tokens as one more class.

    `teacher` and `policy` are the `[tokens, k]` log-probs of those tokens. The result is `[tokens]`.
    """
    top = (teacher.exp() * (teacher - policy)).sum(1)
    teacher_rest = _remaining_mass(teacher)
    # A row that only pads the teacher's vocabulary has probability 0, and is no token of the policy's.
    is_padding = teacher.exp() == 0
    policy_rest = _remaining_mass(policy.masked_fill(is_padding, -math.inf))
    return top + (teacher_rest * (teacher_rest / policy_rest).log()).to(top.dtype)


def _remaining_mass(logprobs: Tensor) -> Tensor:
    """Return the probability outside `[tokens, k]` log-probs. It keeps its gradient where it is raised to the floor."""
    mass = 1 - logprobs.double().exp().sum(1)
    return mass + (LEAST_REMAINING_MASS - mass.detach()).clamp(min=0)


def _k1(log_ratio: Tensor) -> Tensor:
    """Return `log_ratio`, with the gradient of the reverse KL.

    Its own gradient is that of the log-prob, whose mean over the policy's samples is 0.
    """
    value = log_ratio.detach()
    return value + value * (log_ratio - value)


def _k3(log_ratio: Tensor) -> Tensor:
    """Return the estimate `exp(-x) + x - 1`, which is never negative. It is kept within 10, as in verl."""
    difference = (-log_ratio).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (difference.exp() - difference - 1).clamp(-10, 10)


KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": _k1,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": _k3,
    "low_var_kl": _k3,
}
"""By `algorithm.kl_estimator`. Each takes the log of the policy's probability over the reference's."""
