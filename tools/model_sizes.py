#!/usr/bin/env python
"""Print the table in docs/scaling.md of the GPUs that each Qwen3.5 size needs. It is calculated by `plan`'s code."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from megatron_rl.cli.plan import make_planner
from megatron_rl.config import Config
from megatron_rl.config.keys import with_values
from megatron_rl.config.loading import validate
from megatron_rl.planning import costs
from megatron_rl.run.starting import read_architecture

SIZES = ("0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B")
HARDWARE = ((1, 24), (1, 48), *((2**doublings, 80) for doublings in range(10)))
"""The numbers of GPUs and their GiB, in the order in which they are tried."""
LENGTHS = (
    "data.max_prompt_tokens=1024",
    "rollout.max_new_tokens=8192",
    "sft.max_tokens=8192",
)
LORA = "model.lora_rank=16"


def table(models: Path | None = None) -> str:
    """Return the table in Markdown. `models` has a folder like Qwen3.5-2B for each size. None means the hub."""
    lines = ["| Qwen3.5 | Weights, GiB | RL | RL with LoRA | SFT | SFT with LoRA |", "|---|---|---|---|---|---|"]
    for size in SIZES:
        path = str(models / f"Qwen3.5-{size}") if models else f"Qwen/Qwen3.5-{size}"
        weights_gib = 2 * costs.parameters(read_architecture(path)) / costs.GIB
        cells = [size, f"{weights_gib:,.1f}"]
        for sft in (False, True):
            cells += [least_hardware(path, sft=sft), least_hardware(path, LORA, sft=sft)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def least_hardware(path: str, *overrides: str, sft: bool) -> str:
    """Return the first of `HARDWARE` on which `plan` finds settings for the model at `path`, as a table cell."""
    three_keys = {"model": {"path": path}, "data": {"train": "unread.jsonl"}, "output_dir": "runs/model_sizes"}
    config = validate(Config, three_keys, [*LENGTHS, *overrides], "the table's config")
    planner, config = make_planner(config, gpus=1, gpu_gib=1, command="sft" if sft else "train")
    for gpus, gib in HARDWARE:
        on_hardware = dataclasses.replace(planner, gpus=gpus, memory=gib * costs.GIB)
        if any(on_hardware.fitting_plans(config)):
            must_offload = not any(on_hardware.fitting_plans(with_values(config, {"optimizer.offload": False})))
            return f"{gpus} x {gib}, offloaded" if must_offload else f"{gpus} x {gib}"
    return "More than {} x {}".format(*HARDWARE[-1])


def main(
    models: Annotated[
        Path | None, typer.Option(help="A folder with Qwen3.5-0.8B/config.json and so on. The default is the hub.")
    ] = None,
) -> None:
    """Print the least hardware on which each size trains. The figures are calculated, not measured."""
    print(table(models))


if __name__ == "__main__":
    typer.run(main)
