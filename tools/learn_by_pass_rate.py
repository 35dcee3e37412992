#!/usr/bin/env python
"""On a task with many trivial prompts, does drawing by pass rate reach an accuracy with fewer sampled tokens?

The task is a number's last digit, and most training numbers end in 0. The held-out ones end in every digit.
docs/algorithms.md has the results.

    python tools/learn_by_pass_rate.py runs/learn_by_pass_rate
"""

import json
import random
from pathlib import Path
from typing import Annotated, Any

import typer

import megatron_rl
from megatron_rl.monitor.metrics_file import read_steps

TRIVIAL, OTHERS, HELD_OUT = 270, 90, 100
TARGET = 0.9
CONFIG: dict[str, Any] = {
    "model": {"path": "builtin:tiny", "dtype": "float32"},
    "rewards": ["exact"],
    "rollout": {"engine": "transformers", "prompts_per_step": 24, "group_size": 8, "max_new_tokens": 1},
    "algorithm": {"entropy_coef": 0.1},
    "optimizer": {"lr": 2e-3},
    "eval": {"every": 5},
    "logging": {"rollouts_every": 0},
}


class Reached(Exception):
    """Raised from the callback, to end a run early."""


def write_data(out: Path) -> dict[str, Path]:
    stems = random.Random(0).sample(range(100, 1000), TRIVIAL + OTHERS + HELD_OUT)
    digits = [0] * TRIVIAL + [1 + n % 9 for n in range(OTHERS)] + [n % 10 for n in range(HELD_OUT)]
    rows = [json.dumps({"prompt": f"{a}{b}", "answer": str(b)}) + "\n" for a, b in zip(stems, digits, strict=True)]
    out.mkdir(parents=True)
    for split, part in (("train", rows[:-HELD_OUT]), ("eval", rows[-HELD_OUT:])):
        (out / f"{split}.jsonl").write_text("".join(part))
    return {split: out / f"{split}.jsonl" for split in ("train", "eval")}


def tokens_until_the_target(folder: Path, settings: dict[str, Any]) -> int | None:
    tokens, rollout = [], CONFIG["rollout"]

    def on_step(metrics: dict[str, Any]) -> None:
        tokens.append(round(metrics["response_tokens_mean"] * rollout["prompts_per_step"] * rollout["group_size"]))
        if read_steps(folder / "eval.jsonl")[-1]["accuracy"] >= TARGET:
            raise Reached

    try:
        megatron_rl.train(CONFIG, settings, {"output_dir": folder}, on_step=on_step)
    except Reached:
        return sum(tokens)
    return None


def main(
    out: Annotated[Path, typer.Argument(help="A new folder for the experiment.")],
    seeds: int = 3,
    steps: Annotated[int, typer.Option(help="The most for a run.")] = 400,
) -> None:
    """Print each run's sampled tokens as JSON. The exit status is 1 unless pass rates save some with every seed."""
    data, tokens = write_data(out), dict[str, list[int | None]](by_pass_rate=[], uniform=[])
    for seed in range(seeds):
        for name, chance in (("by_pass_rate", 0.1), ("uniform", 1.0)):
            settings = {"data": data | {"keep_solved": chance}, "seed": seed, "train.steps": steps}
            tokens[name].append(tokens_until_the_target(out / f"{name}_{seed}", settings))
    print(json.dumps({"target": TARGET} | tokens))
    raise typer.Exit(not all(own and (not other or own < other) for own, other in zip(*tokens.values(), strict=True)))


if __name__ == "__main__":
    typer.run(main)
