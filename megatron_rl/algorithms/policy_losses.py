"""The built-in policy losses are written as a user's would be, so each can be copied as a start.

All tensors are `[tokens]`. `clip_low`, `clip_high` and `dual_clip` are the config's; the rest is `algorithm.options`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

type Output = dict[str, Tensor]

MAX_LOG_RATIO = 20
"""A log-ratio is clamped to this before `exp`, so that the ratio stays finite."""


def clip(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Output:
    """Return PPO's clipped loss. `dual_clip` also bounds the loss of a token with a negative advantage."""
    ratio = _ratio(logprobs, old_logprobs)
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high))
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return {"loss": loss, "clipped_frac": loss != -advantages * ratio}


def gspo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    sequence_ids: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Output:
    """Return GSPO's loss: the clipped loss, with the geometric mean of a sequence's ratios for each token."""
    log_ratio = _sequence_log_ratio(logprobs - old_logprobs, sequence_ids)
    return clip(log_ratio, torch.zeros_like(log_ratio), advantages, clip_low, clip_high, dual_clip)


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Output:
    """Return CISPO's loss: REINFORCE, weighted by the clipped ratio. A clipped token keeps its gradient."""
    ratio = _ratio(logprobs, old_logprobs).detach()
    bounded = ratio.clamp(1 - clip_low, 1 + clip_high)
    return {"loss": -bounded * advantages * logprobs, "clipped_frac": bounded != ratio}


def dppo_tv(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    max_ratio: float = 10_000.0,
) -> Output:
    """Return DPPO's loss, which masks a token once its probability has moved too far in the advantage's direction."""
    rise = logprobs.exp() - old_logprobs.exp()
    too_far = torch.where(advantages > 0, rise > clip_high, -rise > clip_low)
    weight = _ratio(logprobs, old_logprobs).detach().clamp(max=max_ratio)
    return {"loss": -advantages * weight * logprobs * ~too_far, "clipped_frac": too_far}


def dppo_kl(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    max_ratio: float = 10_000.0,
) -> Output:
    """Return DPPO's loss, with the KL between "this token" and "any other" as the measure of the move."""
    new = logprobs.detach().exp()
    old = old_logprobs.exp()
    kl = old * (old_logprobs - logprobs) + (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
    too_far = torch.where(advantages > 0, (kl > clip_high) & (new > old), (kl > clip_low) & (new < old))
    weight = _ratio(logprobs, old_logprobs).detach().clamp(max=max_ratio)
    return {"loss": -advantages * weight * logprobs * ~too_far, "clipped_frac": too_far}


def sapo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, tau_pos: float = 1.0, tau_neg: float = 1.05
) -> Output:
    """Return SAPO's loss, in which a sigmoid of the ratio takes the place of clipping."""
    tau = torch.where(advantages > 0, tau_pos, tau_neg)
    gate = (tau * (_ratio(logprobs, old_logprobs) - 1)).sigmoid()
    return {"loss": -advantages * 4 / tau * gate}


def gmpo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, sequence_ids: Tensor, clip_low: float, clip_high: float
) -> Output:
    """Return GMPO's loss: the geometric mean of a sequence's ratios, each clipped in log space."""
    log_ratio = logprobs - old_logprobs
    bounded = torch.where(advantages > 0, log_ratio.clamp(max=clip_high), log_ratio.clamp(min=-clip_low))
    ratio = _sequence_log_ratio(bounded, sequence_ids).exp()
    return {"loss": -advantages * ratio, "clipped_frac": bounded != log_ratio}


def reinforce(logprobs: Tensor, advantages: Tensor) -> Output:
    """Return the plain policy gradient's loss. Under score centering, it takes the place of `clip`."""
    return {"loss": -advantages * logprobs}


POLICY_LOSSES: dict[str, Callable[..., Output]] = {
    function.__name__: function for function in (clip, gspo, cispo, dppo_tv, dppo_kl, sapo, gmpo)
}
"""By `algorithm.loss`."""


def sequence_sum(values: Tensor, sequence_ids: Tensor) -> Tensor:
    """Return for each token the sum of the values over its sequence."""
    index = sequence_ids - sequence_ids[:1]
    return torch.zeros_like(values).index_add(0, index, values)[index]


def sequence_mean(values: Tensor, sequence_ids: Tensor) -> Tensor:
    """Return for each token the mean of the values over its sequence. Gradients pass through it."""
    return sequence_sum(values, sequence_ids) / sequence_sum(torch.ones_like(values), sequence_ids)


def _sequence_log_ratio(log_ratio: Tensor, sequence_ids: Tensor) -> Tensor:
    """Return the sequence's mean, with the token's own gradient. Summed over the sequence, that is the mean's."""
    return sequence_mean(log_ratio.detach(), sequence_ids) + (log_ratio - log_ratio.detach())


def _ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
