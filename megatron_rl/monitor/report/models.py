"""Read the results of `eval --models`, and choose the changed prompts whose replies the page shows."""

from dataclasses import dataclass

from pydantic import ValidationError

from megatron_rl.monitor.model_results import MODELS_FOLDER, RESULTS_FILE, ChangedPrompt, Comparison, ModelResult
from megatron_rl.monitor.report import samples
from megatron_rl.monitor.report.files import RunFiles
from megatron_rl.monitor.report.rollouts import read_groups
from megatron_rl.monitor.report.samples import ShownGroup

_MAX_CHANGES = 10
"""Per model and direction."""


@dataclass(frozen=True, kw_only=True)
class ShownChange:
    """A prompt that changed, with the first model's replies and this model's."""

    prompt: ChangedPrompt
    first: ShownGroup
    other: ShownGroup


@dataclass(frozen=True, kw_only=True)
class ShownChanges:
    """The prompts on which a model is `better`, or those on which it is `worse`."""

    model: str
    direction: str
    count: int
    """The number of such prompts, shown or not."""
    shown: list[ShownChange]


def read_comparison(run: RunFiles) -> Comparison | None:
    """Return the results in a run's folder, or None if it has none that can be read."""
    name = f"{MODELS_FOLDER}/{RESULTS_FILE}"
    path = run.find(name)
    if path is None:
        return None
    try:
        comparison = Comparison.model_validate_json(path.read_bytes())
    except ValidationError:
        run.note_omission(f"{name} is damaged, and is left out.")
        return None
    return comparison if comparison.models else None


def show_changes(run: RunFiles, comparison: Comparison) -> list[ShownChanges]:
    """Return each model's largest changes in both directions."""
    first = comparison.models[0]
    result = []
    for model in comparison.models[1:]:
        for direction, prompts in model.changed_by_direction().items():
            if not prompts:
                continue
            chosen = prompts[:_MAX_CHANGES]
            first_groups = _show_groups(run, first, [prompt.first_group for prompt in chosen])
            groups = _show_groups(run, model, [prompt.group for prompt in chosen])
            shown = [
                ShownChange(prompt=prompt, first=first_groups[prompt.first_group], other=groups[prompt.group])
                for prompt in chosen
                if prompt.first_group in first_groups and prompt.group in groups
            ]
            result.append(ShownChanges(model=model.name, direction=direction, count=len(prompts), shown=shown))
    return result


def _show_groups(run: RunFiles, model: ModelResult, names: list[str]) -> dict[str, ShownGroup]:
    """Return those of a model's groups with these names that fit into the page, by their names."""
    file = f"{MODELS_FOLDER}/{model.samples_file}"
    groups, _ = read_groups(run, file, len(names), only=set(names))
    groups.sort(key=lambda group: names.index(group.name))
    step = samples.show_step(run, groups, label=model.name, file=file, has_more=False)
    return {group.name: shown for group, shown in zip(groups, step.groups, strict=False)}
