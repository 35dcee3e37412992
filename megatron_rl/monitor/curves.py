"""A run's metrics as series over its steps, which the diagnosis and the report both read."""

import math
import re
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

type Series = dict[int, float]
"""A metric's values by step, in the order of the steps."""
type Curves = dict[str, Series]
"""Series by the name of their metric. The names of an evaluation's metrics start with `eval/`."""

AGENT_REWARD = re.compile(r"agent/([^/]+)/reward_mean")
"""Matches the name of an agent's mean reward, and captures the agent."""

_ACCURACY_PREFIXES = ("accuracy", "mean@", "pass@")
_MAX_MAGNITUDE = 1e100
"""Larger values are left out, since the arithmetic of a chart would overflow."""


def curves_of(rows: Iterable[Mapping[str, Any]]) -> Curves:
    """Return the finite numbers in the rows of a metrics file. If a step has several rows, the last one counts."""
    # `type` and not `isinstance`, which would take a JSON boolean for a number.
    rows_by_step = {row["step"]: row for row in rows if type(row.get("step")) is int}
    curves: Curves = {}
    for step, row in sorted(rows_by_step.items()):
        add_step(curves, step, row)
    return curves


def add_step(curves: Curves, step: int, metrics: Mapping[str, Any]) -> None:
    """Append the finite numbers among a step's metrics to `curves`."""
    for name, value in metrics.items():
        if type(value) in (int, float) and abs(value) < _MAX_MAGNITUDE and math.isfinite(value):
            curves.setdefault(name, {})[step] = value


def with_evaluations(training: Curves, evaluations: Curves) -> Curves:
    """Return the curves of metrics.jsonl together with those of eval.jsonl."""
    # A graded reward has an accuracy only in early evaluations whose values were all 0 or 1 by chance.
    last_evaluation = max(evaluations.get("reward_mean", {}), default=None)
    is_graded = last_evaluation is not None and last_evaluation not in evaluations.get("accuracy", {})
    curves = dict(training)
    for name, series in evaluations.items():
        if not (is_graded and name.startswith(_ACCURACY_PREFIXES)):
            curves[f"eval/{name}"] = series
    return curves


def window_size(series: Series) -> int:
    """Return the number of steps in an eighth of a series."""
    return max(1, len(series) // 8)


def early_mean(series: Series) -> float:
    """Return the mean over the first eighth of a series."""
    return fmean(list(series.values())[: window_size(series)])


def late_mean(series: Series) -> float:
    """Return the mean over the last eighth of a series."""
    return fmean(list(series.values())[-window_size(series) :])


def format_number(value: float, *, percent: bool = False, digits: int = 3) -> str:
    """Format a number with `digits` significant digits. Thousands are written out, as in 12,345."""
    if percent:
        return f"{100 * value:.{digits}g}%"
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:z.{digits}g}"  # `z` writes -0 as 0.
