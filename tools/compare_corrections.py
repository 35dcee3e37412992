#!/usr/bin/env python
"""Compare score centering with truncated importance sampling, by training one config with each over several seeds.

The overrides say why the engine differs from the trainer. docs/algorithms.md has the results.

    python tools/compare_corrections.py runs/stale configs/quickstart.yaml rollout.max_staleness=8
    python tools/compare_corrections.py runs/fp8 configs/gsm8k_smollm2_360m.yaml rollout.quantization=fp8
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

import megatron_rl

CORRECTIONS = {
    "truncate": ["algorithm.correction=truncate"],
    "score_centering": ["algorithm.correction=score_centering"],
    "score_centering_unweighted": ["algorithm.correction=score_centering", "algorithm.centering_weight=none"],
    "none": ["algorithm.correction=none"],
}
LAST_SHARE = 0.1
"""The final reward is the mean over this share of the steps."""


def summarise(result: megatron_rl.Result) -> dict[str, float | None]:
    """Return how fast and how far one run learned, and how far its engine was from its trainer."""

    def mean(rows: list[dict[str, Any]], name: str) -> float | None:
        values = [row[name] for row in rows if row.get(name) is not None]
        return fmean(values) if values else None

    steps = result.metrics
    last_steps = steps[-max(1, round(LAST_SHARE * len(steps))) :]
    gap_name = "logprob_gap_stale" if "logprob_gap_stale" in steps[0] else "logprob_gap"
    return {
        "mean_reward": mean(steps, "reward_mean"),
        "final_reward": mean(last_steps, "reward_mean"),
        "final_accuracy": mean(result.evaluations[-1:], "accuracy"),
        "logprob_gap": mean(steps, gap_name),
        "steps": len(steps),
    }


def main(
    out: Annotated[Path, typer.Argument(help="The experiment's folder. A second run resumes in it.")],
    config: Annotated[Path, typer.Argument(help="The config to train.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Changes to it, as key=value.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="The number of seeds, from 0.")] = 3,
    corrections: Annotated[str, typer.Option(help=f"Any of {', '.join(CORRECTIONS)}.")] = "truncate,score_centering",
) -> None:
    """Print each run's results as JSON, and write them to OUT/results.json after each run."""
    results: dict[str, list[dict[str, float | None]]] = {name: [] for name in corrections.split(",")}
    if not results.keys() <= CORRECTIONS.keys():
        raise typer.BadParameter(f"choose among {', '.join(CORRECTIONS)}", param_hint="--corrections")
    for seed in range(seeds):
        for name, of_seeds in results.items():
            # A run that collapses is a result, and must not stop the others.
            settings = {"seed": seed, "output_dir": out / f"{name}_seed_{seed}", "train.max_idle_steps": 0}
            of_seeds.append(summarise(megatron_rl.train(config, *(overrides or ()), *CORRECTIONS[name], settings)))
            (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    typer.run(main)
