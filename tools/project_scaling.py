#!/usr/bin/env python
"""Project a step's times on a cluster, from rates that one GPU reached and an assumed speed between nodes.

docs/benchmarks.md has the formulas in words, and where each rate comes from.
"""

import math
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from megatron_rl.planning import costs
from megatron_rl.records import Sample, Trajectory
from megatron_rl.training.batching import flops
from megatron_rl.training.prefixes import Tree
from model_bridges.architecture import Architecture
from model_bridges.hf.checkpoint import HFModelSpec, locate

NODE = 8
# Measured on one H200, in operations, bytes or seconds.
FLOPS = 0.22 * 989e12
DECODING_BYTES = 2.0e12
BLOCK_LATENCY = 5e-3 / 24
LOADING_BYTES = 34e9
OFFLOADED_WEIGHTS = 3e9


def sampling(config: Config, model: Architecture, gpus: int, prompt: int, response: int) -> float:
    """For each token, an engine reads the weights that its sequences meet, their states and their keys and values."""
    rollout, tp = config.rollout, config.rollout.tp
    sequences = rollout.prompts_per_step * rollout.group_size / (gpus / tp)
    idle = 0.0
    if experts := model.experts:
        unused = experts.count * (1 - experts.top_k / experts.count) ** sequences
        idle = costs.elements(model, model.layers(range(model.blocks)), unused)[1]
    net = model.delta_net
    state = 4 * net.value_rows * net.key_dim * model.mixers.count("G") if net else 0
    cache = 4 * model.attention.head_dim * max(model.attention.kv_heads, tp) * model.mixers.count("*")
    traffic = 2 * (costs.parameters(model) - idle) + sequences * (2 * state + cache * (prompt + response / 2))
    return response * max(model.blocks * BLOCK_LATENCY, traffic / tp / DECODING_BYTES)


def update(config: Config, model: Architecture, gpus: int, prompt: int, response: int, link: float) -> dict[str, float]:
    size, prompts, layout = config.rollout.group_size, config.rollout.prompts_per_step, config.parallel
    sample = Sample(Trajectory(np.zeros(prompt + response, np.int32), np.arange(prompt + response) >= prompt), 1.0, 0)
    group = Tree([sample] * size, [0] + [prompt] * (size - 1))
    # In forward passes: the reference's is a fourth.
    passes = 4 if config.algorithm.kl_coef else 3
    micro_batches = math.ceil(prompts * group.tokens / config.train.max_tokens_per_microbatch)
    bubble = 1 + (layout.pp - 1) * gpus / (layout.tp * layout.pp * layout.cp) / micro_batches
    times = {"passes": prompts * flops(model, group) * passes / 3 / gpus / FLOPS * bubble}
    if model.experts and layout.ep > NODE:
        # A token goes to its experts and back: forward, backward, and for the reference.
        routed = prompts * group.tokens / gpus * model.blocks * model.experts.top_k * 2 * model.hidden
        times["routing"] = routed * 2 * (passes - 1) * (1 - NODE / layout.ep) / link
    _, routed = costs.elements(model, model.layers(range(model.blocks)), model.experts.count if model.experts else 0)
    held = (costs.parameters(model) - routed) / layout.tp / layout.pp
    held += routed / layout.ep / layout.pp * (gpus > layout.ep * layout.pp)
    times["reduction"] = (4 + 2) * held / link
    if config.optimizer.offload:
        times["offload"] = costs.parameters(model) / gpus / OFFLOADED_WEIGHTS
    return times


def main(
    recipe: Path,
    gpus: Annotated[int, typer.Option(min=NODE, help="Training GPUs. As many sample.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value")] = None,
    prompt: Annotated[int, typer.Option(min=1, help="Tokens in a prompt.")] = 256,
    response: Annotated[int, typer.Option(min=1, help="Tokens in every response.")] = 2048,
    link: Annotated[float, typer.Option(min=0.1, help="GB/s from a GPU to another node.")] = 40,
) -> None:
    config = load_config(recipe, overrides or ())
    model = HFModelSpec.read(locate(config.model.path, weights=False)).architecture
    size, rate = 2 * costs.parameters(model), link * 1e9
    parts = update(config, model, gpus, prompt, response, rate)
    sample, train = sampling(config, model, gpus, prompt, response), sum(parts.values())
    # A worker's share crosses its link at most once. For servers all goes through rank 0, in and out at the same time.
    remote = size / rate + size / LOADING_BYTES
    colocated = remote / config.rollout.tp
    times = {"sampling": sample, "update": train, **{f"  {name}": value for name, value in parts.items()}}
    times |= {"sync, colocated": colocated, "sync, remote": remote, "step, colocated": sample + train + colocated}
    times["step, remote and ahead"] = max(sample, train) + remote
    print(f"Projected, not measured. {size / costs.GIB:.0f} GiB of weights.")
    print(*(f"{name:24}{seconds:6.1f} s" for name, seconds in times.items()), sep="\n")


if __name__ == "__main__":
    typer.run(main)
