#!/usr/bin/env python
"""Time the update of the benchmark's `step` row with the built-in clipped loss, and with a user's copy of it.

The two losses alternate on one trainer, with the 2B's shapes and random weights. No engine starts.
"""

import dataclasses
import json
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from model_bridges.runtime.optional import hide_unusable_packages

USERS_COPY = f"{Path(__file__).parents[1] / 'examples' / 'own_loss.py'}:clipped"

type Metrics = dict[str, float | None]


def median_seconds(history: list[Metrics]) -> float:
    """Return the median time of these updates, without the first, which is the warm-up."""
    return statistics.median(metrics["time_train"] or 0 for metrics in history[1:])


def main(
    repeats: Annotated[int, typer.Option(min=1, help="Timed updates per loss, after one warm-up.")] = 4,
    tiny: Annotated[bool, typer.Option(help="Shrink the model and the work, to try this script itself.")] = False,
) -> None:
    """Print the median seconds of an update with each loss, as JSON."""
    hide_unusable_packages()
    import torch
    from benchmarks import models, trainers
    from benchmarks.rows import ROWS
    from benchmarks.updating import train_on
    from benchmarks.workload import Setting

    from megatron_rl.utils import compile_cache

    compile_cache.use()
    workload = ROWS["step"].workload
    if tiny:
        workload = dataclasses.replace(workload, size="tiny", prompts=2, prompt_tokens=2, new_tokens=4)
    with tempfile.TemporaryDirectory() as folder:
        models.write_config(Path(folder), workload.size, real_encoder=False)
        trainer = trainers.make_trainer(Setting(workload, Path(folder), repeats, {}, [], profile=False))
        samples = trainers.make_samples(workload)
        settings = trainer.config
        updates: dict[str, list[Metrics]] = {"clip": [], USERS_COPY: []}
        for _ in range(1 + repeats):
            for loss, history in updates.items():
                algorithm = settings.algorithm.model_copy(update={"loss": loss})
                trainer.config = dataclasses.replace(settings, algorithm=algorithm)
                history.append(train_on(trainer, samples, lr=0.0))
    built_in_seconds = median_seconds(updates["clip"])
    users_seconds = median_seconds(updates[USERS_COPY])
    figures = {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "built_in_seconds": built_in_seconds,
        "users_seconds": users_seconds,
        "extra": users_seconds / built_in_seconds - 1,
        "all_seconds": [[metrics["time_train"] for metrics in history] for history in updates.values()],
        "grad_norms": [history[-1]["grad_norm"] for history in updates.values()],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    typer.run(main)
