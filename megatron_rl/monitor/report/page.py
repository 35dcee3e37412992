"""Build and write the report's page for one run."""

import base64
import hashlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import yaml

from megatron_rl.monitor.curves import Curves, early_mean, format_number, late_mean
from megatron_rl.monitor.diagnosis import Evidence, diagnose, summarize
from megatron_rl.monitor.report import charts, models, samples
from megatron_rl.monitor.report.files import RunFiles
from megatron_rl.monitor.report.rollouts import read_groups
from megatron_rl.monitor.report.samples import ShownGroup
from megatron_rl.records import Group
from model_bridges.errors import UserError

_TEMPLATE_FOLDER = Path(__file__).parent
_HEADLINE_TITLES = {
    "reward_mean": "Reward",
    "eval/accuracy": "Held-out accuracy",
    "eval/loss": "Held-out loss",
    "teacher_kl": "KL to the teacher",
    "eval/teacher_kl": "Held-out KL to the teacher",
    "response_tokens_mean": "Response tokens",
    "truncated_frac": "Truncated",
    "entropy": "Entropy",
    "logprob_gap": "Log-prob gap",
}
"""The metrics at the top of the page, with their titles. Those that a run lacks are left out."""
_DIAGNOSED_GROUPS = 48
"""How many of the latest step's groups the diagnosis reads."""
_DARKEST_SHADE = 4
"""page.css colors rewards with the classes `shade0` to `shade4`."""


class NothingToReport(UserError):
    """No step has finished. That may change, so `report --watch` waits."""


@dataclass(frozen=True, kw_only=True)
class HeadlineFigure:
    """A metric at the end and at the start of a run, formatted."""

    title: str
    latest: str
    first: str
    value: float
    """`latest` as a number."""


def write_report(folder: Path, steps: Sequence[int] = (), show_options: bool = False, *, is_live: bool = False) -> Path:
    """Write report.html into a run's folder, and return its path.

    `steps` are the steps whose samples to show. Without any, they are spread over the run. A page that `is_live`
    reloads itself.
    """
    run = RunFiles(folder)
    return write_page(folder / "report.html", lambda: _render(run, steps, show_options=show_options, is_live=is_live))


def write_page(path: Path, render: Callable[[], str]) -> Path:
    """Render a page and write it atomically. A file that cannot be read or written raises a `UserError`."""
    try:
        html = render()
        partial = path.with_suffix(f".{os.getpid()}.partial")  # `report --watch` may be writing the same page.
        partial.unlink(missing_ok=True)
        partial.write_text(html, encoding="utf-8", errors="replace")
        return partial.replace(path)
    except PermissionError as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Copy the run to a folder of yours.") from None


def fill_template(template: str, *, facts: Sequence[str], is_live: bool, **values: Any) -> str:
    """Return a template's HTML, with the style and the script inside it. `facts` go under the title."""
    style = (_TEMPLATE_FOLDER / "page.css").read_text(encoding="utf-8")
    script = (_TEMPLATE_FOLDER / "page.js").read_text(encoding="utf-8")
    # Should escaping ever fail, this policy lets the browser run and load nothing but these two.
    content_policy = f"default-src 'none'; img-src data:; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}"
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = format_number
    environment.filters["spread"] = samples.spread
    return environment.get_template(template).render(
        facts=[*facts, time.strftime("written %Y-%m-%d %H:%M UTC", time.gmtime())],
        is_live=is_live,
        frame=charts,  # For the constants that give a chart's size.
        style=style,
        script=script,
        content_policy=content_policy,
        **values,
    )


def headline_figures(curves: Curves) -> list[HeadlineFigure]:
    """Return the figures at the top of the page. Training metrics are noisy, and so are averaged over some steps."""
    figures = []
    for name, title in _HEADLINE_TITLES.items():
        series = curves.get(name)
        if not series:
            continue
        if name.startswith("eval/"):
            first = series[min(series)]
            latest = series[max(series)]
        else:
            first = early_mean(series)
            latest = late_mean(series)
        percent = name.endswith(("accuracy", "_frac"))
        figures.append(
            HeadlineFigure(
                title=title,
                latest=format_number(latest, percent=percent),
                first=format_number(first, percent=percent),
                value=latest,
            )
        )
    return figures


def no_steps_error(run: RunFiles) -> NothingToReport:
    """Return the error for a folder that has nothing to report."""
    problem = f"{run.folder} has no metrics.jsonl with a finished step. Name a run, or a folder of runs."
    return NothingToReport("\n".join([problem, *run.omissions]))


def _render(run: RunFiles, requested_steps: Sequence[int], *, show_options: bool, is_live: bool) -> str:
    curves, last_step = run.curves()
    # The files of later steps are from before a resume, and are ignored.
    rollout_steps = [step for step in run.steps_in("rollouts") if step <= last_step]
    eval_steps = [step for step in run.steps_in("evals") if step <= last_step]

    shown_steps = []
    for file, label in _sample_files(run, set(requested_steps), rollout_steps, eval_steps).items():
        groups, has_more = read_groups(run, file, samples.MAX_GROUPS)
        if groups:
            shown_steps.append(samples.show_step(run, groups, label=label, file=file, has_more=has_more))
    latest_groups: list[Group] = []
    if rollout_steps:
        latest_groups, _ = read_groups(run, f"rollouts/step_{rollout_steps[-1]}.jsonl", _DIAGNOSED_GROUPS)
    comparison = models.read_comparison(run)
    if not curves and not shown_steps and not comparison:
        raise no_steps_error(run)
    changes = models.show_changes(run, comparison) if comparison else []
    shown_groups = [group for step in shown_steps for group in step.groups]
    shown_groups += [group for each in changes for change in each.shown for group in (change.first, change.other)]
    # A folder in which models were only compared has no training to show.
    has_run = bool(curves or shown_steps)

    config = run.config(show_options=show_options)
    return fill_template(
        "page.html",
        name=run.folder.name,
        facts=[*_model_and_data(config), f"{last_step:,} steps"] if has_run else [],
        is_live=is_live,
        has_run=has_run,
        comparison=comparison,
        changes=changes,
        figures=headline_figures(curves),
        findings=diagnose(Evidence(curves, summarize(latest_groups), config)),
        charts=charts.run_charts(curves) if has_run else [],
        steps=shown_steps,
        shade=_reward_shades(shown_groups),
        omissions=run.omissions,
        config=yaml.safe_dump(config, sort_keys=False, allow_unicode=True) if config else "",
    )


def _sample_files(
    run: RunFiles, requested_steps: set[int], rollout_steps: list[int], eval_steps: list[int]
) -> dict[str, str]:
    """Choose the files whose samples are shown. Return the label of each file's button, by the file's name."""
    missing_steps = requested_steps - {*rollout_steps, *eval_steps}
    if missing_steps:
        available = f"it has steps {rollout_steps[0]} to {rollout_steps[-1]}" if rollout_steps else "it has none"
        raise UserError(
            f"--step {min(missing_steps)}: {run.folder / 'rollouts'} has no samples of that step; {available}."
        )

    shown_rollouts = sorted(requested_steps) or samples.spread(rollout_steps, samples.MAX_STEPS)
    shown_evals = sorted(requested_steps & set(eval_steps)) or samples.spread(eval_steps, samples.MAX_EVALUATIONS)
    if len(shown_rollouts) < len(rollout_steps):
        run.note_omission(
            f"Samples are shown for {len(shown_rollouts)} of the {len(rollout_steps):,} recorded steps; "
            "`--step N` shows another."
        )
    labels = {"eval_samples.jsonl": "eval"}  # The `eval` command writes this file.
    labels |= {f"evals/step_{step}.jsonl": f"eval {step}" for step in shown_evals}
    labels |= {f"rollouts/step_{step}.jsonl": str(step) for step in shown_rollouts}
    return labels


def _reward_shades(groups: Sequence[ShownGroup]) -> Callable[[float], int]:
    """Return a function that gives a reward's shade, on a scale that spans 0 and all the rewards shown."""
    rewards = [reward for group in groups for reward in group.rewards]
    lowest_reward = min(rewards, default=0)
    highest_reward = max(rewards, default=0)
    scale_start = min(lowest_reward, 0)
    scale_end = max(highest_reward, lowest_reward + 1e-9)
    if lowest_reward == highest_reward:
        scale_end = max(scale_end, 1)  # Equal rewards give no scale, so the usual 0 to 1 is assumed.
    return lambda reward: round(_DARKEST_SHADE * (reward - scale_start) / (scale_end - scale_start))


def _model_and_data(config: Mapping[str, Any]) -> list[str]:
    """Return the values of `model.path` and `data.train`, as far as the config has them."""
    facts = []
    for section_name, key in (("model", "path"), ("data", "train")):
        section = config.get(section_name)
        if isinstance(section, dict) and section.get(key):
            facts.append(str(section[key]))
    return facts


def _csp_hash(text: str) -> str:
    """Return the hash by which a Content-Security-Policy allows an inline style or script."""
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
