"""Find the runs that differ only in their seed, and merge their curves into a mean with a band."""

from collections.abc import Sequence
from statistics import fmean

from megatron_rl.monitor.curves import Curves
from megatron_rl.monitor.report.files import RunFiles, flatten_config

_FREE_KEYS = ("seed", "output_dir", "logging")
"""The seeds of one experiment may differ in these top-level keys."""


def group_by_config(runs: Sequence[RunFiles]) -> list[list[RunFiles]]:
    """Return the runs in groups whose configs are equal but for the seed, in the order of each group's first run.

    Runs that also share their seed must differ in something that no config records, such as code. They stay apart.
    """
    by_config: dict[frozenset[tuple[str, str]], list[tuple[str, RunFiles]]] = {}
    for run in runs:
        config = run.config_with_secrets()
        settings = {key: value for key, value in config.items() if key not in _FREE_KEYS}
        by_config.setdefault(frozenset(flatten_config(settings).items()), []).append((str(config.get("seed")), run))

    groups = []
    for members in by_config.values():
        seeds = {seed for seed, _ in members}
        if len(seeds) == len(members) and "None" not in seeds:
            groups.append([run for _, run in members])
        else:
            groups += [[run] for _, run in members]
    return sorted(groups, key=lambda group: runs.index(group[0]))


def merge_curves(curves_by_seed: Sequence[Curves]) -> Curves:
    """Return each metric's mean over the seeds, with the lowest and the highest seed as `NAME_low` and `NAME_high`.

    Only the steps that all seeds have count, since the mean would jump where a seed ends. A seed that lacks a metric
    altogether, such as `crashed_frac`, is left out of that metric.
    """
    if len(curves_by_seed) == 1:
        return curves_by_seed[0]
    merged: Curves = {}
    for metric in dict.fromkeys(metric for curves in curves_by_seed for metric in curves):
        if metric.endswith(("_low", "_high")):
            continue
        all_series = [curves[metric] for curves in curves_by_seed if metric in curves]
        steps = [step for step in all_series[0] if all(step in series for series in all_series)]
        values_by_step = {step: [series[step] for series in all_series] for step in steps}
        if steps:
            merged[metric] = {step: fmean(values) for step, values in values_by_step.items()}
            merged[f"{metric}_low"] = {step: min(values) for step, values in values_by_step.items()}
            merged[f"{metric}_high"] = {step: max(values) for step, values in values_by_step.items()}
    return merged
