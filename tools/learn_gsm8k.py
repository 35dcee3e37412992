"""Do real weights learn GSM8K, and how much of the gain is only the answer's format?

It trains configs/gsm8k_smollm2_360m.yaml, and evaluates the first and the last model on every test problem.
docs/quickstart.md has the results.

    python tools/learn_gsm8k.py runs/learn_gsm8k [section.key=value ...]
"""

import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_rl.config.loading import load_config
from megatron_rl.data import load_tasks
from megatron_rl.rewards.answers.final import final_answers

RECIPE = Path(__file__).parents[1] / "configs" / "gsm8k_smollm2_360m.yaml"
NUMBER = r"-?\d+(?:\.\d+)?"


def last_number(text: str) -> float | None:
    numbers = re.findall(NUMBER, text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def marks(samples: Path, answers: list[str]) -> dict[str, list[bool]]:
    """For each problem. `any_format` also takes a response whose last number is right, however it is written."""
    rows = [json.loads(line) for line in samples.open()]
    right = [row["reward_parts"]["math"] == 1 for row in rows]
    ends_right = [last_number(row["response"]) == last_number(own) for row, own in zip(rows, answers, strict=True)]
    return {
        "accuracy": right,
        "any_format": [a or b for a, b in zip(right, ends_right, strict=True)],
        "has_final_answer": [bool(final_answers(row["response"])) for row in rows],
    }


def paired(before: list[bool], after: list[bool]) -> dict[str, float]:
    gains = [b - a for a, b in zip(before, after, strict=True)]
    means = {"before": statistics.fmean(before), "after": statistics.fmean(after), "gain": statistics.fmean(gains)}
    return means | {"standard_error": statistics.stdev(gains) / len(gains) ** 0.5}


def main(
    out: Annotated[Path, typer.Argument(help="The experiment's folder. A second run resumes in it.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for every command.")] = None,
) -> None:
    """Print the comparison as JSON. The exit status is 1 unless accuracy rises by two standard errors."""

    def start(command: str, name: str, *settings: str) -> subprocess.Popen[bytes]:
        arguments = command, str(RECIPE), *(overrides or ()), f"output_dir={out / name}", *settings
        return subprocess.Popen([sys.executable, "-m", "megatron_rl", *arguments], stdout=sys.stderr)

    statuses = [process.wait() for process in (start("eval", "before"), start("train", "run"))]
    if any(statuses) or start("eval", "after", f"model.path={out / 'run' / 'hf'}").wait():
        raise typer.Exit(1)
    data: Any = load_config(RECIPE, overrides or ()).data
    answers = [task.answer or "" for task in load_tasks(data.eval, data, "eval")]
    before, after = (marks(out / name / "eval_samples.jsonl", answers) for name in ("before", "after"))
    result = {name: paired(before[name], after[name]) for name in before}
    print(json.dumps(result | {"problems": len(answers)}, indent=1))
    raise typer.Exit(result["accuracy"]["gain"] <= 2 * result["accuracy"]["standard_error"])


if __name__ == "__main__":
    typer.run(main)
