"""Compare two models prompt by prompt.

Both models find the same prompts hard, so the differences per prompt vary less than the scores do. The interval of
their mean is therefore narrower than the two models' own intervals suggest.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from megatron_rl.monitor import correctness
from megatron_rl.monitor.model_results import ChangedPrompt, Difference
from megatron_rl.monitor.summary import has_rewards
from megatron_rl.records import Group

Z = 1.96
"""The standard normal quantile of a two-sided 95% interval."""
_METRICS = ("accuracy", "reward_mean")
_PROMPT_CHARS = 300

type Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class _ScoredPrompt:
    group: Group
    scores: dict[str, float]


def differences(first: Sequence[Group], other: Sequence[Group]) -> dict[str, Difference]:
    """Return `other` minus `first` for each score: over all prompts, and for each set of `data.mix` under its name."""
    pairs = _pairs(first, other)
    pairs_by_prefix = {"": pairs} if pairs else {}
    for before, after in pairs:
        if before.group.data_set:
            pairs_by_prefix.setdefault(f"{before.group.data_set}/", []).append((before, after))

    result = {}
    for prefix, chosen in pairs_by_prefix.items():
        problems = distinct_prompts([before.group for before, _ in chosen])
        for metric in _METRICS:
            if not all(metric in side.scores for pair in chosen for side in pair):
                continue
            gains = [_gain(before, after, metric) for before, after in chosen]
            interval = accuracy_interval(gains, problems) if metric == "accuracy" else t_interval(gains, problems)
            low, high = interval or (None, None)
            result[prefix + metric] = Difference(
                mean=fmean(gains),
                low=low,
                high=high,
                prompts=len(gains),
                better=sum(gain > 0 for gain in gains),
                worse=sum(gain < 0 for gain in gains),
            )
    return result


def changed_prompts(first: Sequence[Group], other: Sequence[Group]) -> list[ChangedPrompt]:
    """Return the prompts whose scores differ, with the largest change first.

    A data set's prompts are judged by their accuracy. If it has none, or none changed, they are judged by their reward.
    """
    pairs = _pairs(first, other)
    sets_by_accuracy = {before.group.data_set for before, after in pairs if _differs(before, after, "accuracy")}
    changed = []
    for before, after in pairs:
        metric = "accuracy" if before.group.data_set in sets_by_accuracy else "reward_mean"
        if not _differs(before, after, metric):
            continue
        group = after.group
        changed.append(
            ChangedPrompt(
                row=group.origin,
                set=group.data_set,
                prompt=group.task.prompt[:_PROMPT_CHARS] if group.task else "",
                metric=metric,
                first=before.scores[metric],
                score=after.scores[metric],
                first_group=before.group.name,
                group=group.name,
            )
        )
    return sorted(changed, key=lambda prompt: -abs(prompt.score - prompt.first))


def accuracy_interval(gains: Sequence[float], problems: int) -> Interval:
    """Return the 95% interval of the mean of `gains`, which are differences of pass rates, on so many problems.

    This is the adjusted Wald interval of Bonett and Price. It adds one prompt that was won and one that was lost, so
    that a few prompts without a change do not give an interval of no width.
    """
    rows_per_problem = len(gains) / problems
    values = [*gains, 1.0, -1.0]
    weights = [1.0] * len(gains) + [rows_per_problem] * 2
    center = fmean(values, weights)
    mean_square = fmean([(value - center) ** 2 for value in values], weights)
    margin = Z * math.sqrt(mean_square / (problems + 2))
    return max(center - margin, -1.0), min(center + margin, 1.0)


def t_interval(gains: Sequence[float], problems: int) -> Interval | None:
    """Return Student's 95% interval of the mean of `gains`, or None if they come from a single problem."""
    from scipy import stats  # It takes most of a second to import.

    if problems < 2:
        return None
    quantile = float(stats.t.ppf(0.975, problems - 1))
    margin = quantile * math.sqrt(variance(gains) / problems)
    return fmean(gains) - margin, fmean(gains) + margin


def distinct_prompts(groups: Sequence[Group]) -> int:
    """Count a problem once, however many rows repeat it. Without an answer, equal prompts may be different problems."""
    problems = {
        (group.data_set, repr(group.task.messages), group.answer) if group.task and group.answer else index
        for index, group in enumerate(groups)
    }
    return len(problems)


def _gain(before: _ScoredPrompt, after: _ScoredPrompt, metric: str) -> float:
    return after.scores[metric] - before.scores[metric]


def _differs(before: _ScoredPrompt, after: _ScoredPrompt, metric: str) -> bool:
    return metric in before.scores and metric in after.scores and _gain(before, after, metric) != 0


def _pairs(first: Sequence[Group], other: Sequence[Group]) -> list[tuple[_ScoredPrompt, _ScoredPrompt]]:
    """Match the groups by their rows. A prompt may have been too long for one model's tokenizer, and be missing."""
    others = _scored_by_row(other)
    return [(prompt, others[row]) for row, prompt in _scored_by_row(first).items() if row in others]


def _scored_by_row(groups: Sequence[Group]) -> dict[tuple[str, str, int], _ScoredPrompt]:
    """Score each prompt. As in a model's own scores, an episode without a reward counts as the lowest, at most 0."""
    if not has_rewards(groups):
        return {}
    criteria = correctness.by_data_set(groups)
    lowest = min([0.0, *(episode.reward for group in groups for episode in group.scored_attempts)])
    repeats = Counter[tuple[str, str]]()
    scored = {}
    for group in groups:
        scores = {"reward_mean": fmean(episode.reward if episode.scored else lowest for episode in group.attempts)}
        criterion = criteria[group.data_set]
        if criterion:
            scores["accuracy"] = criterion.pass_rate(group)
        # Files in different folders may have the same name, and so give two rows the same origin.
        repeats[group.data_set, group.origin] += 1
        row = (group.data_set, group.origin, repeats[group.data_set, group.origin])
        scored[row] = _ScoredPrompt(group=group, scores=scores)
    return scored
