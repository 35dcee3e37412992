"""How many engines share a GPU with the trainer, how much memory they get, and whether they sleep."""

import importlib.util
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_rl.config import Config, RolloutConfig
from megatron_rl.rollout.protocol import Launch
from megatron_rl.training.costs import GIB, parameters
from megatron_rl.training.memory import Footprint
from model_bridges import world
from model_bridges.architecture import Architecture
from model_bridges.errors import UserError

PROCESS_BYTES = 3 * GIB
"""A vLLM process's context, CUDA graphs and activations."""
MAX_SEQUENCES = 256
MAX_PROCESSES = 4
SMALL_MODEL_BYTES = 10 * GIB
"""Above this a decoding step waits for the weights to be read, not for vLLM's Python, so more processes do harm."""


@dataclass(frozen=True)
class Placement:
    launch: Launch
    tp: int = 1
    processes: int = 1
    sleeps: bool = False

    @property
    def leads(self) -> bool:
        return world.rank() % self.tp == 0

    def describe(self) -> str:
        if self.launch.kind == "transformers":
            return "transformers"
        cache = self.launch.options["kv_cache_memory_bytes"] / GIB
        rests = "asleep" if self.sleeps else "awake"
        return f"vLLM (TP {self.tp}, {self.processes} a device with {cache:.1f} GiB of cache each, {rests} in training)"


@dataclass(frozen=True)
class Demand:
    """What a rollout asks of all engines together."""

    sequences: int
    prompt_tokens: int
    """Of the longest prompt that was seen."""
    max_length: int


def place(config: Config, folder: Path, model: Architecture, demand: Demand, trainer: Footprint) -> Placement:
    rollout, on_gpu = config.rollout, torch.cuda.is_available()

    def launch(kind: Any, **options: Any) -> Launch:
        truncates = rollout.top_p < 1 or rollout.top_k > 0
        return Launch(kind, folder.absolute(), config.model.dtype, rollout.temperature, truncates, options)

    if rollout.engine == "transformers" or (rollout.engine == "auto" and not on_gpu):
        if rollout.tp > 1:
            raise UserError("rollout.tp is for vLLM. Set rollout.engine=vllm, or rollout.tp=1.")
        return Placement(launch("transformers"), sleeps=on_gpu)
    _check_vllm(rollout, model)
    weights = 2 * parameters(model) / rollout.tp
    sequences = -(-demand.sequences * rollout.tp // world.size())
    processes = (
        _processes(rollout, weights, sequences) if rollout.engines_per_gpu == "auto" else rollout.engines_per_gpu
    )
    # vLLM caches a hybrid's prefixes in blocks as large as a recurrent state, which short prompts never fill.
    caching = model.delta_net is None or demand.prompt_tokens >= 2 * _block_tokens(model)
    concurrent = min(MAX_SEQUENCES, -(-sequences // processes))
    wanted = max(
        concurrent * _cache_bytes(model, rollout.tp, demand.prompt_tokens + rollout.max_new_tokens, caching),
        least := max(GIB / 8, 2 * _cache_bytes(model, rollout.tp, demand.max_length, caching)),
    )
    cache, sleeps = min(wanted, max(least, GIB)), False
    if on_gpu:
        memory = 0.95 * torch.cuda.get_device_properties(world.device()).total_memory / world.ranks_per_device()
        room = memory - processes * (weights + PROCESS_BYTES)
        sleeps = room - trainer.peak < processes * wanted if rollout.sleep == "auto" else rollout.sleep
        room -= trainer.idle if sleeps else trainer.least
        cache = max(least, min(wanted, room / processes))
    options = {
        # vLLM's Gated DeltaNet kernels have no float32.
        "dtype": "bfloat16" if model.delta_net or not on_gpu else config.model.dtype,
        "tensor_parallel_size": rollout.tp,
        "max_model_len": min(demand.max_length, model.max_positions),
        "max_num_seqs": concurrent,
        "max_num_batched_tokens": 8192,
        "kv_cache_memory_bytes": int(cache),
        # Given the cache's size, vLLM uses this only to check that as much is free.
        "gpu_memory_utilization": 0.01,
        "enable_prefix_caching": caching,
        "enable_sleep_mode": sleeps,
    }
    return Placement(launch("vllm", **(options | rollout.vllm)), rollout.tp, processes, sleeps)


def _check_vllm(rollout: RolloutConfig, model: Architecture) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise UserError("vLLM is not installed. Run `pip install vllm`, or set rollout.engine=transformers.")
    counts = {"attention heads": model.attention.heads, "ranks on this node": world.local_size()}
    counts |= {"Gated DeltaNet key heads": model.delta_net.key_heads} if model.delta_net else {}
    for name, count in counts.items():
        if count % rollout.tp:
            raise UserError(f"rollout.tp={rollout.tp} does not divide the {count} {name}. Choose a divisor.")


def _processes(rollout: RolloutConfig, weights: float, sequences: int) -> int:
    """vLLM's Python takes longer for a step of many sequences than a small model's kernels do."""
    if not torch.cuda.is_available() or rollout.tp > 1:
        return 1
    cores = len(os.sched_getaffinity(0)) // world.local_size()
    return max(1, min(MAX_PROCESSES, cores // 2, sequences // 128, int(SMALL_MODEL_BYTES / weights)))


def _block_tokens(model: Architecture) -> int:
    if (shape := model.delta_net) is None:
        return 16
    state = 4 * shape.value_rows * shape.key_dim + 2 * shape.conv_width * (2 * shape.key_rows + shape.value_rows)
    return 128 * math.ceil(state / (4 * model.attention.kv_rows) / 128)


def _cache_bytes(model: Architecture, tp: int, length: int, caching: bool) -> float:
    """For one sequence on one GPU. A recurrent layer takes a block, and a second one while it caches."""
    block = _block_tokens(model)
    blocks = model.mixers.count("*") * (length // block + 2) + model.mixers.count("G") * (1 + caching)
    return blocks * block * 4 * model.attention.kv_rows / min(tp, model.attention.kv_heads)
