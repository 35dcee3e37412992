"""This module turns the output head's log-probs into the policy's `Predictions`, under the sampling masks.

The head normalises over the whole vocabulary, and also gives the log-probs of any further tokens that it is asked for.
A log-prob under a mask is the head's minus the logsumexp of the kept tokens'. So a mask needs no full logits.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms.loss_types import Predictions
from megatron_rl.algorithms.samples import Sample
from megatron_rl.candidates import NO_TOKEN, Candidates
from megatron_rl.records import Trajectory
from model_bridges.runtime import distributed

EVERY_ROW = slice(None)


class Readout:
    """Says which further tokens the head must score for one micro-batch, and reads its results.

    The ids are `[predictions, k]`, padded with `NO_TOKEN`. The masks come from the `samples`, where they have any.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        *,
        teacher_top_ids: Tensor | None = None,
        rollout_top_ids: Tensor | None = None,
    ) -> None:
        named = {"mask": _upload_masks(samples), "teacher": teacher_top_ids, "rollout": rollout_top_ids}
        self._ids = {name: ids for name, ids in named.items() if ids is not None}
        self.others = next(iter(self._ids.values()), None)
        """The further tokens, as the head takes them: distinct within each row."""
        self._columns: Tensor | None = None
        """With several lists of ids, the column of `others` that has each of their entries."""
        if len(self._ids) > 1:
            self.others, self._columns = _without_repeats(torch.cat(list(self._ids.values()), dim=1))

    def predictions(self, rows: slice, logprobs: Tensor, entropy: Tensor, others: Tensor | None = None) -> Predictions:
        """Return the predictions for `rows`, from the head's results for them. Gradients pass through."""
        if others is None:
            return Predictions(logprobs, entropy)
        if self._columns is not None:
            others = others.gather(1, self._columns[rows])
        widths = [ids.shape[1] for ids in self._ids.values()]
        by_name = dict(zip(self._ids, others.split(widths, dim=1), strict=True))
        predictions = Predictions(logprobs, entropy, by_name.get("teacher"), by_name.get("rollout"))
        if "mask" not in by_name:
            return predictions

        is_kept = self._ids["mask"][rows] != NO_TOKEN
        # A row without a mask keeps its finite entries, since the logsumexp of none would have a NaN gradient.
        has_mask = is_kept[:, :1]
        kept_logprobs = by_name["mask"].masked_fill(has_mask & ~is_kept, -torch.inf)
        log_mass = kept_logprobs.logsumexp(1, keepdim=True) * has_mask  # [rows, 1]
        return predictions._replace(
            logprobs=logprobs - log_mass[:, 0],
            at_rollout_top=by_name["rollout"] - log_mass if "rollout" in by_name else None,
            before_mask=logprobs,
        )


def has_rollout_top(trajectory: Trajectory) -> bool:
    """Return whether the engine's likeliest tokens are known for every trained token. Metadata is enough for this."""
    candidates = trajectory.candidates
    return not trajectory.sampled_tokens or (candidates is not None and candidates.top_ids is not None)


def upload_rollout_top(samples: Sequence[Sample], k: int) -> tuple[Tensor, Tensor]:
    """Return the ids and log-probs of the engine's k likeliest tokens, `[predictions, k]`, on this rank's device.

    Where the engine has reported fewer, the id is `NO_TOKEN` and the log-prob is -inf.
    """
    count = sum(sample.trajectory.sampled_tokens for sample in samples)
    ids = np.full((count, k), NO_TOKEN, dtype=np.int64)
    logprobs = np.zeros((count, k), dtype=np.float32)
    start = 0
    for sample in samples:
        trained = _trained_candidates(sample)
        if trained.top_ids is None or trained.top_logprobs is None:
            continue  # By `has_rollout_top`, it has no trained token.
        stop = start + len(trained.top_ids)
        width = min(k, trained.top_ids.shape[1])
        ids[start:stop, :width] = trained.top_ids[:, :width]
        logprobs[start:stop, :width] = trained.top_logprobs[:, :width]
        start = stop
    logprobs[ids == NO_TOKEN] = -np.inf
    return distributed.upload(ids), distributed.upload(logprobs)


def _trained_candidates(sample: Sample) -> Candidates:
    trajectory = sample.trajectory
    return trajectory.candidates.at(trajectory.loss_mask) if trajectory.candidates else Candidates()


def _upload_masks(samples: Sequence[Sample]) -> Tensor | None:
    """Return the kept tokens as `[predictions, largest mask]` on this rank's device, or None if there are no masks."""
    if not any(sample.trajectory.candidates for sample in samples):
        return None
    sizes_by_sample = []
    ids = []
    for sample in samples:
        trained = _trained_candidates(sample)
        if trained.mask_sizes is None or trained.mask_ids is None:
            sizes_by_sample.append(np.zeros(sample.trajectory.sampled_tokens, dtype=np.int32))
        else:
            sizes_by_sample.append(trained.mask_sizes)
            ids.append(trained.mask_ids)
    sizes = np.concatenate(sizes_by_sample)
    if not sizes.any():
        return None
    # Most masks are far smaller than the largest, so the padding is added on the device.
    is_kept = torch.arange(int(sizes.max()), device=distributed.device()) < distributed.upload(sizes)[:, None]
    padded = torch.full_like(is_kept, NO_TOKEN, dtype=torch.int64)
    return padded.masked_scatter_(is_kept, distributed.upload(np.concatenate(ids)).long())


def _without_repeats(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[rows, k]` ids with each token once per row, and the column in which each of the given ids now is."""
    ordered = ids.sort(dim=1).values
    first_columns = torch.searchsorted(ordered, ids)
    is_repeat = torch.zeros_like(ordered, dtype=torch.bool)
    is_repeat[:, 1:] = ordered[:, 1:] == ordered[:, :-1]
    return ordered.masked_fill(is_repeat, NO_TOKEN), first_columns
