"""The results of `eval --models`, as they are stored, and as the console and the report show them."""

from typing import Any

from pydantic import BaseModel, FiniteFloat

from megatron_rl.utils.text import printable

MODELS_FOLDER = "eval_models"
RESULTS_FILE = "results.json"
_CHANGES_ON_CONSOLE = 3
"""How many prompts the console lists per model and direction."""
_PROMPT_CHARS_ON_CONSOLE = 70


class Difference(BaseModel):
    """A model's score minus the first model's, over the prompts that both have, with its 95% interval."""

    mean: FiniteFloat
    low: FiniteFloat | None
    high: FiniteFloat | None
    """A single prompt's reward has no interval."""
    prompts: int
    better: int
    worse: int
    """The numbers of prompts on which the model scores higher and lower."""

    @property
    def verdict(self) -> str:
        if self.low is not None and self.low > 0:
            return "better"
        if self.high is not None and self.high < 0:
            return "worse"
        return "not clear"


class ChangedPrompt(BaseModel):
    """A prompt on which a model scores differently from the first model."""

    row: str
    set: str
    prompt: str
    """The start of its last user message."""
    metric: str
    first: FiniteFloat
    score: FiniteFloat
    first_group: str
    group: str
    """The `group` of its lines in the first model's samples, and in this model's."""

    @property
    def change(self) -> str:
        return f"{self.metric} {format_score(self.metric, self.first)} to {format_score(self.metric, self.score)}"


class ModelResult(BaseModel):
    """One model's scores. The first model has no `differences` and no `changed` prompts."""

    name: str
    samples_file: str
    sampling: dict[str, int | FiniteFloat | None]
    scores: dict[str, int | FiniteFloat]
    differences: dict[str, Difference]
    """By the name of the score, such as `accuracy` or `gsm8k/reward_mean`."""
    changed: list[ChangedPrompt]
    """The largest change comes first."""

    def changed_by_direction(self) -> dict[str, list[ChangedPrompt]]:
        return {
            "better": [prompt for prompt in self.changed if prompt.score > prompt.first],
            "worse": [prompt for prompt in self.changed if prompt.score < prompt.first],
        }


class Comparison(BaseModel):
    """The content of `eval_models/results.json`."""

    models: list[ModelResult]

    def summary(self) -> dict[str, Any]:
        """Return everything but the changed prompts, for one line of JSON."""
        return self.model_dump(exclude={"models": {"__all__": {"changed"}}})

    def score_table(self) -> list[list[str]]:
        """Return a header, and a row of scores per model."""
        names = [name for model in self.models for name in model.scores]
        pass_at_k = [name for name in names if name.startswith("pass@") and name != "pass@1"]
        wanted = ["accuracy", *pass_at_k, "reward_mean", *(name for name in names if name.endswith("/accuracy"))]
        wanted += ["response_tokens_mean", "truncated_frac", "crashed_frac", "unscored_frac", "prompts"]
        shown = [name for name in dict.fromkeys(wanted) if name in names]
        rows = [[model.name, *(_score_cell(model, name) for name in shown)] for model in self.models]
        return [["model", *shown], *rows]

    def difference_table(self) -> list[list[str]]:
        """Return a header, and a row per model and score. A reward that only repeats the accuracy is left out."""
        rows = [["model", "score", "difference", "95% interval", "verdict", "prompts better", "worse"]]
        for model in self.models:
            for name, difference in model.differences.items():
                accuracy = model.differences.get(name.removesuffix("reward_mean") + "accuracy")
                if accuracy and (accuracy.mean, accuracy.better) == (difference.mean, difference.better):
                    continue
                bounds = [bound for bound in (difference.low, difference.high) if bound is not None]
                interval = " to ".join(format_score(name, bound, sign="+") for bound in bounds) or "-"
                mean = format_score(name, difference.mean, sign="+")
                counts = [f"{difference.better:,}", f"{difference.worse:,}"]
                rows.append([model.name, name, mean, interval, difference.verdict, *counts])
        return rows

    def caveats(self) -> list[str]:
        """Return a sentence for each thing in which a model's evaluation was unlike the first model's."""
        caveats = []
        for model in self.models[1:]:
            first = self.models[0]
            for key, value in model.sampling.items():
                if value != first.sampling.get(key):
                    caveats.append(
                        f"{model.name} had {_setting(key, value)}, and {first.name} had "
                        f"{_setting(key, first.sampling.get(key))}."
                    )
            shared = max((difference.prompts for difference in model.differences.values()), default=0)
            if not shared:
                caveats.append(f"{model.name} and {first.name} have no scored prompt in common.")
            elif shared < max(model.scores.get("prompts", 0), first.scores.get("prompts", 0)):
                caveats.append(f"{model.name} is compared on the {shared:,} prompts that were too long for neither.")
        return caveats

    def describe(self) -> str:
        """Return both tables and some of the changed prompts, as text for a terminal."""
        blocks = [_aligned(self.score_table())]
        differences = self.difference_table()
        if len(differences) > 1:
            blocks.append(f"Paired differences from {self.models[0].name}:\n{_aligned(differences)}")
        for model in self.models:
            for direction, prompts in model.changed_by_direction().items():
                if prompts:
                    lines = [f"{model.name} is {direction} on {len(prompts):,} prompt(s), most of all on:"]
                    for prompt in prompts[:_CHANGES_ON_CONSOLE]:
                        text = " ".join(prompt.prompt.split())[:_PROMPT_CHARS_ON_CONSOLE]
                        lines.append(f"  {prompt.change}  {prompt.row}: {text}")
                    blocks.append("\n".join(lines))
        return printable("\n\n".join([*blocks, *self.caveats()]))


def format_score(name: str, value: float, *, sign: str = "-") -> str:
    """Format a share as a percentage, and any other score as a number. With `sign="+"`, a gain has its sign too."""
    if name.endswith(("accuracy", "_frac")) or name.startswith("pass@"):
        return f"{value:{sign}z.1%}"
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}z.3g}"


def _setting(key: str, value: float | None) -> str:
    return f"no {key}" if value is None else f"{key}={value:g}"


def _score_cell(model: ModelResult, name: str) -> str:
    if name not in model.scores:
        return "-"
    text = format_score(name, model.scores[name])
    bounds = [model.scores[key] for key in (f"{name}_low", f"{name}_high") if key in model.scores]
    if bounds:
        text += f" ({' to '.join(format_score(name, bound) for bound in bounds)})"
    return text


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
