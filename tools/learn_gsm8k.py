"""Check that a pretrained model learns GSM8K, and measure how much of the gain is only the answer's format.

It trains configs/gsm8k_smollm2_360m.yaml, and evaluates the first and the last model on every test problem.
With --verl or --trl, that trainer gets the same job, and both learning curves are drawn. docs/quickstart.md has the
results.

    python tools/learn_gsm8k.py runs/learn_gsm8k [--verl FOLDER | --trl] [section.key=value ...]
"""

import functools
import json
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from benchmarks import learning, verl_job

from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from megatron_rl.data import load_tasks
from megatron_rl.records import Task
from megatron_rl.rewards.answers.final import final_answers

RECIPE = Path(__file__).parents[1] / "configs" / "gsm8k_smollm2_360m.yaml"
NUMBER = r"-?\d+(?:\.\d+)?"
"""Matches a number such as `12` or `-0.5`."""
SHARED_SETTINGS = ("data.shuffle=false", "optimizer.schedule=constant", "optimizer.warmup_steps=0", "eval.every=0")
"""How the recipe changes beside a peer. verl has no linear decay, and each trainer counts its warm-up differently."""
type TrainPeer = Callable[[Config, Sequence[Task], Path], list[learning.Step]]


def last_number(text: str) -> float | None:
    """Return the last number in a text, ignoring thousands separators."""
    numbers = re.findall(NUMBER, text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def grade(samples: Path, answers: list[str]) -> dict[str, list[bool]]:
    """Return three grades for each problem.

    `accuracy` is the reward's verdict. `any_format` also accepts a response whose last number is right, however it is
    written. `has_final_answer` says whether the response marks an answer at all.
    """
    rows = [json.loads(line) for line in samples.read_bytes().splitlines()]
    grades: dict[str, list[bool]] = {"accuracy": [], "any_format": [], "has_final_answer": []}
    for row, answer in zip(rows, answers, strict=True):
        is_correct = row["reward_parts"]["math"] == 1
        grades["accuracy"].append(is_correct)
        grades["any_format"].append(is_correct or last_number(row["response"]) == last_number(answer))
        grades["has_final_answer"].append(bool(final_answers(row["response"])))
    return grades


def paired_difference(before: list[bool], after: list[bool]) -> dict[str, float]:
    """Return both means, and the mean and standard error of the gain per problem."""
    gains = [int(new) - int(old) for old, new in zip(before, after, strict=True)]
    return {
        "before": statistics.fmean(before),
        "after": statistics.fmean(after),
        "gain": statistics.fmean(gains),
        "standard_error": statistics.stdev(gains) / len(gains) ** 0.5,
    }


def start(command: str, folder: Path, *settings: str) -> subprocess.Popen[bytes]:
    """Start a command on the recipe, with `folder` as its `output_dir`."""
    arguments = [command, str(RECIPE), *settings, f"output_dir={folder}"]
    return subprocess.Popen([sys.executable, "-m", "megatron_rl", *arguments], stdout=sys.stderr)


def wait_for(*processes: subprocess.Popen[bytes]) -> None:
    """Wait for all processes, and exit if one has failed."""
    statuses = [process.wait() for process in processes]
    if any(statuses):
        raise typer.Exit(1)


def compare(first: Path, second: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the paired differences between the evaluations in two folders."""
    config = load_config(RECIPE, overrides)
    data: Any = config.data
    answers = [task.answer or "" for task in load_tasks(data.eval, data, "eval")[: config.eval.max_prompts]]
    before = grade(first / "eval_samples.jsonl", answers)
    after = grade(second / "eval_samples.jsonl", answers)
    return {name: paired_difference(before[name], after[name]) for name in before} | {"problems": len(answers)}


def learn_alone(out: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Train the recipe, and compare the last model with the first."""
    # The first evaluation runs at the same time as the training.
    wait_for(start("eval", out / "before", *overrides), start("train", out / "run", *overrides))
    wait_for(start("eval", out / "after", *overrides, f"model.path={out / 'run' / 'hf'}"))
    return compare(out / "before", out / "after", overrides)


def learn_beside(peer: str, train_peer: TrainPeer, out: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Train here and then in a peer, on the same problems in the same order. Our `eval` scores all three models."""
    overrides = [*SHARED_SETTINGS, *overrides]
    config: Any = load_config(RECIPE, overrides)
    problems = load_tasks(config.data.train, config.data, "train")
    count = config.train.steps * config.rollout.prompts_per_step
    if count > len(problems):
        raise typer.BadParameter(f"the steps need {count} problems, and data.train has {len(problems)}")
    tasks = [problems[row] for row in random.Random(config.seed).sample(range(len(problems)), count)]
    out.mkdir(parents=True, exist_ok=True)
    ordered = out / "problems.jsonl"
    ordered.write_text("".join(json.dumps(dict(task.columns)) + "\n" for task in tasks))

    # The two train one after the other, so that each is timed alone.
    wait_for(start("train", out / "run", *overrides, f"data.train={ordered}", "data.eval=null"))
    peer_curve = out / peer / "curve.json"
    if not peer_curve.exists():
        # In a process of its own, the peer gives its memory back.
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
            peer_curve.write_text(json.dumps(pool.submit(train_peer, config, tasks, out / peer).result()))
    curves = {
        "megatron-rl": learning.our_curve(out / "run"),
        peer: [learning.Step(*step) for step in json.loads(peer_curve.read_text())],
    }
    learning.draw(curves, out / f"curves_{peer}.svg")

    models = {"before": config.model.path, "after": out / "run" / "hf", f"after_{peer}": out / peer / "hf"}
    wait_for(*(start("eval", out / name, *overrides, f"model.path={path}") for name, path in models.items()))
    return compare(out / "before", out / "after", overrides) | {
        f"{peer}_over_start": compare(out / "before", out / f"after_{peer}", overrides),
        f"ours_over_{peer}": compare(out / f"after_{peer}", out / "after", overrides),
        "training_seconds": {name: sum(step.seconds for step in curve) for name, curve in curves.items()},
    }


def main(
    out: Annotated[Path, typer.Argument(help="The experiment's folder. A second run resumes in it.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value, for every command.")] = None,
    verl: Annotated[Path | None, typer.Option(help="Also train with the verl in this virtual environment.")] = None,
    peer_set: Annotated[list[str] | None, typer.Option(help="KEY=VALUE for verl. Repeatable.")] = None,
    trl: Annotated[bool, typer.Option(help="Also train with TRL, which needs `pip install trl`.")] = False,
) -> None:
    """Print the comparison as JSON. The exit status is 1 unless our accuracy rises by two standard errors."""
    if verl and trl:
        raise typer.BadParameter("give only one of --verl and --trl")
    if verl and not verl_job.python_of(verl).exists():
        raise typer.BadParameter(f"--verl {verl} is not a virtual environment: it has no bin/python")
    if peer_set and not verl:
        raise typer.BadParameter("--peer-set is for --verl")
    if verl:
        train_verl = functools.partial(learning.train_verl, environment=verl, overrides=peer_set or ())
        result = learn_beside("verl", train_verl, out, overrides or ())
    elif trl:
        result = learn_beside("trl", learning.train_trl, out, overrides or ())
    else:
        result = learn_alone(out, overrides or ())
    print(json.dumps(result, indent=1))
    if result["accuracy"]["gain"] <= 2 * result["accuracy"]["standard_error"]:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
