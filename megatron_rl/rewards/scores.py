"""Parsing and checking of what a reward function or an environment returns: a number, a dict or None."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from megatron_rl.records import CORRECTNESS, Trajectory
from megatron_rl.utils.text import shorten
from model_bridges.errors import UserError

NOTE_CHARS = 4000
"""The longest note that is stored with a trajectory."""
MAX_REWARD = 1e100
"""The largest magnitude of a reward. Sums of squared rewards must stay within float64."""
AGENT_SCORES = "agent_scores"
"""The key of a returned dict that gives agents scores of their own, as a dict by the agents' names."""


def read_score(value: Any, agent: str | None = None) -> dict[str, float]:
    """Return the finite numbers in a returned number or dict, by name. A bare number is named `score`.

    What the dict's `agent_scores` has for `agent` is added to `score`. If those are malformed, there is no `score`.
    A correctness score that is not a finite number is kept as NaN, which `check_scores` refuses.
    """
    items = value.items() if isinstance(value, Mapping) else [("score", value)]
    numbers = {}
    for key, item in items:
        if is_finite_number(item):
            numbers[str(key)] = float(item)
        elif key == "acc" and item is not None:
            numbers["acc"] = math.nan
        elif key in CORRECTNESS and isinstance(item, float):
            numbers[key] = math.nan
    if not isinstance(value, Mapping) or AGENT_SCORES not in value:
        return numbers

    agent_scores = value[AGENT_SCORES]
    shared_score = value.get("score", 0.0)
    numbers.pop("score", None)
    if isinstance(agent_scores, Mapping) and all(map(is_finite_number, [shared_score, *agent_scores.values()])):
        numbers["score"] = float(shared_score) + float(agent_scores.get(agent, 0.0))
    return numbers


def scored_agents(value: Any) -> list[str]:
    """Return the agents that a returned value has scores of their own for."""
    agent_scores = value.get(AGENT_SCORES) if isinstance(value, Mapping) else None
    return list(agent_scores) if isinstance(agent_scores, Mapping) else []


def agent_scores_hint(value: Any) -> str:
    """Return a sentence to append to the error about a malformed value, if that value has `agent_scores`."""
    if isinstance(value, Mapping) and AGENT_SCORES in value:
        return f" `{AGENT_SCORES}` must be a dict of finite numbers, by the agents' names."
    return ""


def read_notes(value: Any) -> dict[str, str]:
    """Return the texts in a returned dict, such as a judge's reasons, each shortened to `NOTE_CHARS`."""
    if not isinstance(value, Mapping):
        return {}
    return {str(key): shorten(item, NOTE_CHARS) for key, item in value.items() if isinstance(item, str) and item}


def is_no_score(value: Any) -> bool:
    """Return whether a reward declined to score a sample, by returning None or a dict whose `score` is None."""
    if isinstance(value, Mapping):
        return "score" in value and value["score"] is None
    return value is None


def is_finite_number(value: Any) -> bool:
    """Return whether `value` converts to a finite float, as a bool or a tensor of one element does."""
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def check_scores(trajectories: Iterable[Trajectory], origin: str) -> None:
    """Refuse a reward or a reward part that is NaN or too large to compute with. `origin` names the data row."""
    for trajectory in trajectories:
        for name, value in trajectory.reward_parts.items():
            _check_score(value, f"On {origin}, the score `{name}`")
        _check_score(trajectory.reward, f"On {origin}, the weighted sum of the rewards")


def _check_score(value: float, subject: str) -> None:
    if math.isnan(value):
        raise UserError(f"{subject} is not a finite number. Return one, such as 0 or 1.")
    if abs(value) > MAX_REWARD:
        raise UserError(f"{subject} is {value:g}. Rewards must lie within ±{MAX_REWARD:g}, so scale it down.")
