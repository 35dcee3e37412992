"""Build the page that compares several runs: their results, how their configs differ, and their curves."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_rl.config.secrets import HIDDEN
from megatron_rl.monitor.curves import Curves
from megatron_rl.monitor.report import charts, page, seeds
from megatron_rl.monitor.report.charts import Chart, ChartSpec
from megatron_rl.monitor.report.files import RunFiles, flatten_config
from model_bridges.errors import UserError

MAX_RUNS = 12
"""Each line has a color, and page.css defines this many."""
_WITHOUT_CHART = re.compile(
    r"""
    .*_(low|high|min|max|std)           # Intervals and spreads: eval/accuracy_low, reward_std.
    | (eval/)?(tokens.*|prompts|step)   # Counts: tokens, eval/prompts.
    | eval/(mean@.*|pass@1|reward/.*)   # Other names for an evaluation's accuracy or reward: eval/mean@4.
    | sync_bytes
    """,
    re.VERBOSE,
)
"""Matches the whole name of a metric that gets no chart in a comparison."""

type TableRow = tuple[str, list[str]]
"""A title, and one cell per run."""


def write_comparison(
    folders: Sequence[Path],
    show_options: bool = False,
    *,
    into: Path | None = None,
    were_named: bool = True,
    separate: bool = False,
    is_live: bool = False,
) -> Path:
    """Write comparison.html, and return its path.

    Args:
        folders: The runs' folders.
        show_options: Whether the texts under the configs' `options` are shown.
        into: The folder to write to. By default it is the first run's.
        were_named: Whether the user named each run. One that was only found is left out if it has no step yet.
        separate: Whether each seed gets a line. Otherwise, runs that differ only in their seed share one.
        is_live: Whether the page reloads itself.
    """
    runs = list({run.folder: run for run in map(RunFiles, folders)}.values())
    if were_named and len(runs) < 2:
        raise UserError(f"A comparison needs 2 or more different runs, and got {len(runs)}.")

    def render() -> str:
        return _render(runs, show_options=show_options, were_named=were_named, separate=separate, is_live=is_live)

    return page.write_page((into or folders[0]) / "comparison.html", render)


def _render(runs: Sequence[RunFiles], *, show_options: bool, were_named: bool, separate: bool, is_live: bool) -> str:
    common_parent = os.path.commonpath([run.folder.parent for run in runs])
    names = {run: str(run.folder.relative_to(common_parent)) for run in runs}
    curves: dict[RunFiles, Curves] = {}
    last_steps: dict[RunFiles, int] = {}
    for run in runs:
        curves[run], last_steps[run] = run.curves()
        if not curves[run]:
            if were_named:
                raise page.no_steps_error(run)
            run.note_omission("It has no finished step, and is left out.")
    started = [run for run in runs if curves[run]]
    if not started:
        raise page.no_steps_error(runs[0])

    groups = [[run] for run in started] if separate else seeds.group_by_config(started)
    if len(groups) > MAX_RUNS:
        raise UserError(
            f"A comparison has at most {MAX_RUNS} lines, and these runs need {len(groups)}. Name fewer different runs."
        )
    curves_by_line = {}
    results = []
    for group in groups:
        merged = seeds.merge_curves([curves[run] for run in group])
        curves_by_line[_line_name([names[run] for run in group])] = merged
        shared_steps = min(last_steps[run] for run in group)
        results.append({"Steps": f"{shared_steps:,}"} | _figures(merged, [curves[run] for run in group]))
        if shared_steps < max(last_steps[run] for run in group):
            shortest = min(group, key=last_steps.__getitem__)
            shortest.note_omission(
                f"It has only {shared_steps:,} steps, so the mean of its seeds ends there. --separate shows each seed."
            )
    has_seeds = len(groups) < len(started)
    if has_seeds:
        for result, group in zip(results, groups, strict=True):
            result["Runs"] = ", ".join(names[run] for run in group)

    differences = _config_differences(groups, show_options=show_options)
    return page.fill_template(
        "page.comparison.html",
        name=f"{len(started)} run{'s' if len(started) > 1 else ''}",
        facts=list(curves_by_line),
        is_live=is_live,
        has_seeds=has_seeds,
        runs=list(curves_by_line),
        figures=_table_rows(results),
        differences=differences,
        charts=_comparison_charts(curves_by_line),
        omissions=[f"{names[run]}: {omission}" for run in runs for omission in run.omissions],
    )


def _line_name(names: Sequence[str]) -> str:
    """Return the name of one run's line, or that of several seeds' mean. No two lines start with the same run."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more seed{'s' if len(names) > 2 else ''}"


def _figures(merged: Curves, curves_by_seed: Sequence[Curves]) -> dict[str, str]:
    """Return a line's headline figures by their titles. A mean of seeds has the lowest and the highest beside it."""
    figures_of_seeds = []
    for curves in curves_by_seed:
        shared = {
            name: {step: value for step, value in series.items() if step in merged.get(name, {})}
            for name, series in curves.items()
        }
        figures_of_seeds += page.headline_figures(shared)
    cells = {}
    for figure in page.headline_figures(merged):
        cells[figure.title] = figure.latest
        ranked = sorted((each for each in figures_of_seeds if each.title == figure.title), key=lambda each: each.value)
        if len(ranked) > 1:
            cells[figure.title] += f" ({ranked[0].latest} to {ranked[-1].latest})"
    return cells


def _comparison_charts(curves_by_run: Mapping[str, Curves]) -> list[Chart]:
    """Return one chart per metric, with one line per run."""
    run_names = list(curves_by_run)
    steps = [step for curves in curves_by_run.values() for series in curves.values() for step in series]
    metrics = list(dict.fromkeys(metric for curves in curves_by_run.values() for metric in curves))

    result = []
    already_drawn: list[Curves] = []
    for metric, spec in _chart_specs(metrics).items():
        series_by_run = {run: curves[metric] for run, curves in curves_by_run.items() if metric in curves}
        has_nonzero = any(charts.has_nonzero_value(series) for series in series_by_run.values())
        if _WITHOUT_CHART.fullmatch(metric) or series_by_run in already_drawn or not has_nonzero:
            continue
        already_drawn.append(series_by_run)

        # In this chart a line is named after its run, and so the bounds of its interval must be too.
        bounds = {}
        for run in series_by_run:
            bounds[f"{run}_low"] = curves_by_run[run].get(f"{metric}_low", {})
            bounds[f"{run}_high"] = curves_by_run[run].get(f"{metric}_high", {})
        chart = charts.build_chart(
            spec,
            list(series_by_run),
            bounds | series_by_run,
            first_step=min(steps),
            last_step=max(steps),
            max_lines=MAX_RUNS,
        )
        # A run keeps its color in a chart that lacks some of the other runs.
        lines = [replace(line, color=run_names.index(line.name)) for line in chart.lines]
        result.append(replace(chart, lines=lines))
    return result


def _chart_specs(metrics: Sequence[str]) -> dict[str, ChartSpec]:
    """Return a spec for each metric: first for those on a single run's page, in its order, and then for any others."""
    specs = {}
    for spec in charts.CHART_SPECS:
        for metric in spec.matching(metrics):
            specs[metric] = replace(spec, title=metric, caption=spec.title, stacked=False)
    for metric in metrics:
        specs.setdefault(metric, ChartSpec(title=metric, from_zero=False))
    return specs


def _config_differences(groups: Sequence[Sequence[RunFiles]], *, show_options: bool) -> list[TableRow]:
    """Return a row for each config key whose value differs between the lines. Secrets are compared, and not shown."""
    shown_columns = [_merged_config([run.config(show_options=show_options) for run in group]) for group in groups]
    shown_cells = dict(_table_rows(shown_columns))
    rows = []
    for key, values in _table_rows([_merged_config([run.config_with_secrets() for run in group]) for group in groups]):
        if len(set(values)) > 1 and key != "output_dir":
            rows.append((key, shown_cells.get(key, [HIDDEN] * len(groups))))
    return rows


def _merged_config(configs: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the values of one line's runs by their dotted keys. Where the runs differ, all values are listed."""
    rows = _table_rows([flatten_config(config) for config in configs])
    return {key: ", ".join(dict.fromkeys(values)) for key, values in rows}


def _table_rows(columns: Sequence[Mapping[str, str]]) -> list[TableRow]:
    """Turn one mapping per run into a table. A run that lacks a title gets a dash."""
    titles = dict.fromkeys(title for column in columns for title in column)
    return [(title, [column.get(title, "-") for column in columns]) for title in titles]
