"""Turn metrics into the coordinates of SVG charts, which page.frame.html draws without any script."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from megatron_rl.monitor.curves import Curves, Series, format_number

# A chart's size and the edges of its plotting area, in SVG units. The y axis points down.
WIDTH = 420
HEIGHT = 210
LEFT = 48
RIGHT = 408
TOP = 10
BOTTOM = 186

_MAX_POINTS = 300
"""A line with more steps is drawn in bins of several steps."""
_MAX_DOTS = 15
"""A line with at most this many points has a dot at each."""
_MAX_LINES = 6
_MAX_TICK_INTERVALS = 5

type Point = tuple[float, float]
type Tick = tuple[float, str]
"""A position on an axis, and its label."""


@dataclass(frozen=True, kw_only=True)
class ChartSpec:
    """Which metrics a chart shows, and how."""

    title: str
    caption: str = ""
    patterns: tuple[str, ...] = ()
    """Regular expressions for the whole names of its metrics, in the order of the legend.

    The names from eval.jsonl start with `eval/`. So `(?!eval/).*/reward_mean` matches `gsm8k/reward_mean`, a data set's
    reward in training, and not `eval/reward_mean`.
    """
    always_shown: bool = False
    """Whether the chart appears even if its metrics are missing or all 0."""
    percent: bool = False
    from_zero: bool = True
    """Whether the y axis includes 0."""
    stacked: bool = False

    def matching(self, names: Iterable[str]) -> list[str]:
        """Return the metrics among `names` that belong in this chart."""
        candidates = list(names)
        return [name for pattern in self.patterns for name in candidates if re.fullmatch(pattern, name)]


CHART_SPECS = (
    ChartSpec(
        title="Reward",
        caption="Mean over a step's episodes, with its parts.",
        patterns=("reward_mean", "reward/.*", "(?!eval/|(.*/)?agent/.*/).*/reward_mean"),
        always_shown=True,
        from_zero=False,
    ),
    ChartSpec(
        title="Reward by agent",
        caption="Mean over the episodes in which the agent replied.",
        patterns=("agent/.*/reward_mean", "eval/agent/.*/reward_mean"),
        from_zero=False,
    ),
    ChartSpec(
        title="Evaluation",
        caption="On held-out prompts, with the 95% interval.",
        patterns=("eval/accuracy", r"eval/pass@(?!1$)\d+", "eval/.*/accuracy"),
        always_shown=True,
        percent=True,
        from_zero=False,
    ),
    ChartSpec(
        title="Response length",
        caption="Sampled tokens per episode.",
        patterns=("response_tokens_mean", "response_tokens_m(in|ax)", "(?!eval/).*/response_tokens_mean"),
        always_shown=True,
    ),
    ChartSpec(
        title="Truncation",
        caption="Episodes that reached a limit.",
        patterns=("truncated_frac", "(?!eval/).*/truncated_frac"),
        always_shown=True,
        percent=True,
    ),
    ChartSpec(
        title="Entropy", caption="In nats. Near 0, exploration has ended.", patterns=("entropy",), always_shown=True
    ),
    ChartSpec(
        title="Log-prob gap",
        caption="Mean difference between the engine and the trainer.",
        patterns=("logprob_gap", "logprob_gap_stale", "logprob_gap_worst_engine"),
        always_shown=True,
    ),
    ChartSpec(
        title="Time by phase",
        caption="Seconds per step.",
        patterns=("time_rollout", "time_train", "time_sync"),
        always_shown=True,
        stacked=True,
    ),
    ChartSpec(
        title="Reward spread",
        caption="Over a step's episodes.",
        patterns=("reward_std", "reward_m(in|ax)"),
        from_zero=False,
    ),
    ChartSpec(
        title="Groups without advantage",
        caption="Their rewards are all equal.",
        patterns=("(.*/)?zero_advantage_frac",),
        percent=True,
    ),
    ChartSpec(
        title="Without a score",
        caption="Episodes for which a reward returned None.",
        patterns=("unscored_frac",),
        percent=True,
    ),
    ChartSpec(
        title="Scoring", caption="Seconds of a step's sampling in which a reward ran.", patterns=("time_reward",)
    ),
    ChartSpec(title="Gradient norm", caption="Before clipping.", patterns=("grad_norm",)),
    ChartSpec(title="Loss", caption="In RL it need not fall.", patterns=("loss", "eval/loss"), from_zero=False),
    ChartSpec(
        title="Turns and tools",
        caption="Means per episode, and the share of calls that failed.",
        patterns=("turns_mean", "tool_.*", "agent/.*/turns_mean"),
    ),
    ChartSpec(title="KL", caption="To the reference model.", patterns=("kl",)),
    ChartSpec(
        title="KL to the teacher",
        caption="In nats per token.",
        patterns=("teacher_kl", "eval/teacher_kl", "teacher_top_k_kl"),
    ),
    ChartSpec(
        title="Prompts by their latest group", caption="All correct, or none.", patterns=("prompts_(un)?solved",)
    ),
    ChartSpec(title="Staleness", caption="Steps between sampling and training.", patterns=("staleness_.*",)),
    ChartSpec(
        title="Pair accuracy",
        caption="Pairs in which the chosen reply is ahead.",
        patterns=("pair_accuracy", "eval/pair_accuracy"),
        percent=True,
        from_zero=False,
    ),
    ChartSpec(title="Margin", caption="Of the chosen reply over the rejected one.", patterns=("margin", "eval/margin")),
    ChartSpec(
        title="Explained variance",
        caption="At 0, the critic is no better than a constant.",
        patterns=("explained_variance",),
    ),
    ChartSpec(
        title="Draft acceptance",
        caption="Draft tokens that the policy accepted.",
        patterns=("draft_acceptance_rate",),
        percent=True,
    ),
)
"""The charts of a run's page, in order. To chart another metric, add an entry here."""


@dataclass(frozen=True, kw_only=True)
class Line:
    """One series as it is drawn."""

    name: str
    color: int
    """The N of its CSS class, `seriesN`."""
    path: str
    """The `d` attribute of its SVG path."""
    background_path: str
    """The faint path behind it: a band if `has_band`, and otherwise the values before smoothing."""
    has_band: bool
    dots: list[Point]
    readings: list[tuple[float, str, str]]
    """The x, the step and the value of each point. page.js shows the one nearest to the pointer."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A chart as it is drawn. Without lines, the page says that the run has not recorded its metrics."""

    spec: ChartSpec
    lines: list[Line] = field(default_factory=list)
    x_ticks: list[Tick] = field(default_factory=list)
    y_ticks: list[Tick] = field(default_factory=list)
    num_omitted_lines: int = 0


@dataclass(frozen=True, kw_only=True)
class _Bin:
    """Consecutive steps of a series, which are drawn as one point and the band around it."""

    steps: list[int]
    mean: float
    low: float
    high: float

    @property
    def label(self) -> str:
        first_step = min(self.steps)
        last_step = max(self.steps)
        return str(first_step) if first_step == last_step else f"{first_step}-{last_step}"


@dataclass(frozen=True, kw_only=True)
class _Axes:
    """Maps steps and values to SVG coordinates."""

    first_step: int
    last_step: int
    lowest: float
    highest: float

    def x(self, step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - self.first_step) / (self.last_step - self.first_step), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - self.lowest) / (self.highest - self.lowest), 1)


def run_charts(curves: Curves) -> list[Chart]:
    """Return the charts of one run's page. They share one range of steps."""
    steps = [step for series in curves.values() for step in series]
    charts = []
    for spec in CHART_SPECS:
        names = spec.matching(curves)
        if names and not spec.stacked:
            # Leave out what only repeats the first line. A run's only reward, for example, is also its total.
            first_name = names[0]
            names = [name for name in names if name == first_name or curves[name] != curves[first_name]]
        has_nonzero = any(has_nonzero_value(curves[name]) for name in names)
        if names and (spec.always_shown or has_nonzero):
            charts.append(build_chart(spec, names, curves, first_step=min(steps), last_step=max(steps)))
        elif spec.always_shown:
            charts.append(Chart(spec=spec))
    return charts


def build_chart(
    spec: ChartSpec, names: list[str], curves: Curves, *, first_step: int, last_step: int, max_lines: int = _MAX_LINES
) -> Chart:
    """Return a chart of the first `max_lines` of these series.

    If `curves` also has `<name>_low` and `<name>_high`, they are drawn as a band around that line.
    """
    drawn_names = names[:max_lines]
    if spec.stacked:
        bins_by_name = _stacked_bins({name: curves[name] for name in drawn_names})
    else:
        bins_by_name = {name: _bins_with_ranges(curves, name) for name in drawn_names}

    extremes = [value for bins in bins_by_name.values() for bin_ in bins for value in (bin_.low, bin_.high)]
    lowest = min(*extremes, 0) if spec.from_zero else min(extremes)
    tick_values = _round_ticks(lowest, max(extremes))
    last_step = max(last_step, first_step + 1)  # A single step still needs an axis with a width.
    tick_steps = [
        step for step in _round_ticks(first_step, last_step) if first_step <= step <= last_step and step == int(step)
    ]
    axes = _Axes(first_step=first_step, last_step=last_step, lowest=tick_values[0], highest=tick_values[-1])

    lines = [_line(name, bins, axes, spec, color=index) for index, (name, bins) in enumerate(bins_by_name.items())]
    return Chart(
        spec=spec,
        lines=lines,
        x_ticks=[(axes.x(step), f"{step:,.0f}") for step in tick_steps],
        y_ticks=[(axes.y(value), format_number(value, percent=spec.percent, digits=6)) for value in tick_values],
        num_omitted_lines=len(names) - len(lines),
    )


def has_nonzero_value(series: Series) -> bool:
    """Return whether a series is anything but 0 at every step."""
    return any(value != 0 for value in series.values())


def _split_into_bins(series: Series) -> list[Series]:
    steps_per_bin = math.ceil(len(series) / _MAX_POINTS)
    return [dict(items) for items in itertools.batched(series.items(), steps_per_bin)]


def _bins_with_ranges(curves: Curves, name: str) -> list[_Bin]:
    """Return a series' bins. A bin's band spans its values and their intervals, so that a spike still shows."""
    lower_bounds = curves.get(f"{name}_low", {})
    upper_bounds = curves.get(f"{name}_high", {})
    return [
        _Bin(
            steps=list(values),
            mean=fmean(values.values()),
            low=min(lower_bounds.get(step, value) for step, value in values.items()),
            high=max(upper_bounds.get(step, value) for step, value in values.items()),
        )
        for values in _split_into_bins(curves[name])
    ]


def _stacked_bins(curves: Curves) -> dict[str, list[_Bin]]:
    """Return the bins of each series, with its band resting on the band of the one before. A missing step is 0."""
    steps = sorted({step for series in curves.values() for step in series})
    bins_by_name = {}
    below: list[_Bin] = []
    for name, series in curves.items():
        filled = {step: series.get(step, 0.0) for step in steps}
        bins = []
        for index, values in enumerate(_split_into_bins(filled)):
            base = below[index].high if below else 0.0
            mean = fmean(values.values())
            bins.append(_Bin(steps=list(values), mean=mean, low=base, high=base + mean))
        bins_by_name[name] = bins
        below = bins
    return bins_by_name


def _line(name: str, bins: Sequence[_Bin], axes: _Axes, spec: ChartSpec, *, color: int) -> Line:
    xs = [axes.x(fmean(bin_.steps)) for bin_ in bins]

    def points_at(values: Iterable[float]) -> list[Point]:
        return [(x, axes.y(value)) for x, value in zip(xs, values, strict=True)]

    upper_edge = points_at(bin_.high for bin_ in bins)
    lower_edge = points_at(bin_.low for bin_ in bins)
    has_band = lower_edge != upper_edge
    means = [bin_.mean for bin_ in bins]
    if spec.stacked:
        points = upper_edge
    elif has_band:
        points = points_at(means)
    else:
        points = points_at(_smooth(means))

    # A band is outlined from left to right along its top, and back along its bottom.
    background = [*upper_edge, *reversed(lower_edge)] if has_band else upper_edge
    readings = [
        (x, bin_.label, format_number(bin_.mean, percent=spec.percent)) for x, bin_ in zip(xs, bins, strict=True)
    ]
    return Line(
        name=name,
        color=color,
        path=_svg_path(points),
        background_path=_svg_path(background),
        has_band=has_band,
        dots=points if len(points) <= _MAX_DOTS else [],
        readings=readings,
    )


def _smooth(values: list[float]) -> list[float]:
    """Return a centered moving average. Its window narrows towards both ends, so that it does not lag."""
    max_radius = len(values) // 30
    smoothed = []
    for index in range(len(values)):
        radius = min(max_radius, index, len(values) - 1 - index)
        smoothed.append(fmean(values[index - radius : index + radius + 1]))
    return smoothed


def _round_ticks(low: float, high: float) -> list[float]:
    """Return evenly spaced round numbers that enclose a range, such as 0, 0.2, 0.4 and 0.6 for 0.03 to 0.57."""
    is_constant = high - low <= max(1e-9 * abs(high), 1e-30)
    if is_constant and abs(high) <= 1e-30:
        low = 0
        high = 1
    elif is_constant:
        low -= abs(low) / 2
        high += abs(high) / 2

    # The small margins keep rounding errors from adding a tick.
    span = high - low
    power_of_ten = 10 ** math.floor(math.log10(span / _MAX_TICK_INTERVALS))
    round_spacings = [factor * power_of_ten for factor in (1, 2, 5, 10)]
    spacing = next(spacing for spacing in round_spacings if span / spacing <= _MAX_TICK_INTERVALS + 0.001)
    first_index = math.floor(low / spacing + 1e-9)
    last_index = math.ceil(high / spacing - 1e-9)
    return [index * spacing for index in range(first_index, last_index + 1)]


def _svg_path(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{x:g} {y:g}" for x, y in points)
