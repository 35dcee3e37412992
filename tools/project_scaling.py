#!/usr/bin/env python
"""Estimate how long the parts of a step would take on a cluster. The results are projections, not measurements."""

from pathlib import Path
from typing import Annotated

import typer

from megatron_rl.config.loading import load_config
from megatron_rl.planning import costs
from megatron_rl.planning.layouts import NODE
from megatron_rl.planning.projection import sampling, sync, update
from model_bridges.hf.hub import locate
from model_bridges.hf.model_config import HFModelConfig


def main(
    recipe: Path,
    gpus: Annotated[int, typer.Option(min=NODE, help="The number of GPUs that train, and of those that sample.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value")] = None,
    prompt: Annotated[int, typer.Option(min=1, help="Tokens in a prompt.")] = 256,
    response: Annotated[int, typer.Option(min=1, help="Tokens in every response.")] = 2048,
    link: Annotated[float, typer.Option(min=0.1, help="GB/s from a GPU to another node.")] = 40,
) -> None:
    """Print the projected seconds of sampling, the update, the weight sync and a whole step."""
    config = load_config(recipe, overrides or ())
    model = HFModelConfig.read(locate(config.model.path, weights=False)).architecture
    link_bytes_per_second = link * 1e9
    update_parts = update(config, model, gpus, prompt, response, link_bytes_per_second)
    update_seconds = sum(update_parts.values())
    sampling_seconds = sampling(config, model, gpus, prompt, response)
    colocated_sync = sync(config, model, link_bytes_per_second)
    remote_sync = sync(config, model, link_bytes_per_second, is_remote=True)
    times = {
        "sampling": sampling_seconds,
        "update": update_seconds,
        **{f"  {name}": seconds for name, seconds in update_parts.items()},
        "sync, colocated": colocated_sync,
        "sync, remote": remote_sync,
        "step, colocated": sampling_seconds + update_seconds + colocated_sync,
        # In asynchronous RL, sampling overlaps with the update.
        "step, remote and async": max(sampling_seconds, update_seconds) + remote_sync,
    }
    weight_bytes = 2 * costs.parameters(model)
    print(f"Projected, not measured. {weight_bytes / costs.GIB:.0f} GiB of weights.")
    for name, seconds in times.items():
        print(f"{name:24}{seconds:6.1f} s")


if __name__ == "__main__":
    typer.run(main)
