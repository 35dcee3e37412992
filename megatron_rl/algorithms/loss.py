"""The loss of each token, as a function of that token's log-prob and entropy alone.

That lets the output head take gradients a chunk at a time. What depends on a whole sequence enters as a constant.
"""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.config import AlgorithmConfig


@dataclass(frozen=True)
class LossInputs:
    """What is known of the tokens that carry a loss. All are `[tokens]`."""

    advantage: Tensor
    weight: Tensor
    sequence: Tensor
    """Which sequence each belongs to."""
    engine: Tensor
    """The engine's log-probs; NaN where it gave none."""
    fresh: Tensor
    """Whether the engine sampled it with the weights that the trainer had at the start of this step."""
    old: Tensor | None = None
    """The trainer's log-probs before this step's first update; None while the weights are still those."""
    reference: Tensor | None = None
    sequence_log_ratio: Tensor | None = None
    """The mean of `logprobs - old` over the sequence."""
    sequence_log_correction: Tensor | None = None
    """The sum of `old - engine` over the sequence."""

    def __getitem__(self, rows: slice) -> "LossInputs":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: value[rows] for name, value in values.items() if value is not None})


class Sums(NamedTuple):
    """Totals over tokens, which add up across chunks, micro-batches and ranks."""

    loss: float
    tokens: float
    entropy: float
    kl: float
    clipped: float
    gap: float
    gap_tokens: float
    fresh_gap: float
    fresh_tokens: float


def needs_sequences(config: AlgorithmConfig, tokens: LossInputs) -> bool:
    """Whether `with_sequences` must come first, which costs a second pass through the output head."""
    by_sequence = config.correction != "none" and config.correction_level == "sequence"
    return by_sequence or (config.loss == "gspo" and tokens.old is not None)


def with_sequences(tokens: LossInputs, logprobs: Tensor) -> LossInputs:
    def total(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add_(0, tokens.sequence, values)[tokens.sequence]

    old = logprobs if tokens.old is None else tokens.old
    return replace(
        tokens,
        sequence_log_ratio=total(logprobs - old) / total(torch.ones_like(old)),
        sequence_log_correction=total(_above_engine(old, tokens)),
    )


def loss(config: AlgorithmConfig, tokens: LossInputs, logprobs: Tensor, entropy: Tensor) -> tuple[Tensor, Tensor]:
    """These tokens' part of the mini-batch's loss, and the fields of `Sums` as a vector."""
    old = logprobs.detach() if tokens.old is None else tokens.old
    above_engine = _above_engine(old, tokens)
    losses, clipped = _policy_loss(config, tokens, logprobs, old)
    if config.correction != "none":
        by_sequence = tokens.sequence_log_correction if config.correction_level == "sequence" else None
        losses = losses * _correction(config, above_engine if by_sequence is None else by_sequence)
    kl = torch.zeros_like(old) if tokens.reference is None else _kl(config, logprobs, tokens.reference)
    weighted = (losses + config.kl_coef * kl - config.entropy_coef * entropy) * tokens.weight
    gap, known = above_engine.abs(), ~tokens.engine.isnan()
    columns = [
        weighted,
        torch.ones_like(old),
        entropy,
        kl,
        clipped,
        gap,
        known,
        gap * tokens.fresh,
        known & tokens.fresh,
    ]
    return weighted.sum(), torch.stack([column.detach().double() for column in columns]).sum(1)


def _policy_loss(config: AlgorithmConfig, tokens: LossInputs, logprobs: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether clipping changed it."""
    log_ratio, advantage = logprobs - old, tokens.advantage
    if config.loss == "gspo" and tokens.sequence_log_ratio is not None:
        # The sequence's value with the token's gradient. Summed over the sequence, that is the sequence's gradient.
        log_ratio = tokens.sequence_log_ratio + (logprobs - logprobs.detach())
    ratio = log_ratio.clamp(-20, 20).exp()
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    if config.loss == "cispo":
        return -bounded.detach() * advantage * logprobs, bounded != ratio
    losses = torch.maximum(-advantage * ratio, -advantage * bounded)
    if config.dual_clip is not None:
        losses = torch.where(advantage < 0, torch.minimum(losses, -advantage * config.dual_clip), losses)
    return losses, losses != -advantage * ratio


def _above_engine(old: Tensor, tokens: LossInputs) -> Tensor:
    return torch.where(tokens.engine.isnan(), 0, old - tokens.engine)


def _correction(config: AlgorithmConfig, log_ratio: Tensor) -> Tensor:
    ratio, high = log_ratio.clamp(-20, 20).exp(), config.correction_high
    if config.correction == "truncate":
        return ratio.clamp(max=high)
    low = 1 / high if config.correction_low is None else config.correction_low
    return ratio * ((ratio >= low) & (ratio <= high))


def _kl(config: AlgorithmConfig, logprobs: Tensor, reference: Tensor) -> Tensor:
    if config.kl_estimator == "k1":
        return logprobs - reference
    if config.kl_estimator == "k2":
        return (logprobs - reference).square() / 2
    difference = (reference - logprobs).clamp(-20, 20)
    return (difference.exp() - difference - 1).clamp(-10, 10)
