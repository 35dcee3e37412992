"""A decoding step of one engine, with a run's settings and vLLM's placeholder weights, after prompts of 256 tokens."""

import dataclasses
import itertools
import os
import time
from typing import Any

from benchmarks.workload import Figures, Setting, Turn, profiled
from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.engines import process
from megatron_rl.engines.placement import place
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.planning.memory import Footprint
from megatron_rl.records import Request
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.random_weights import RandomTensors

SYNTHETIC = {
    "method": "mtp",
    "num_speculative_tokens": 3,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": 3,
}
"""Random weights accept no drafts, so vLLM is told to accept as many as a trained layer gets."""
VARIANTS = {
    "decode-2b": {"ours": [], "float16 state": ["rollout.state_dtype=float16"]},
    "draft-9b": {"ours": ["rollout.speculative_tokens=3", f"rollout.vllm.speculative_config={SYNTHETIC}"], "plain": []},
    "fp8-9b": {"ours": ["rollout.quantization=fp8"], "plain": []},
}


def decode(setting: Setting, turn: Turn) -> Figures:
    os.environ.update(process.environment(range(1)))
    from megatron_rl.engines.vllm.backend import VllmBackend

    workload, keys = setting.workload, itertools.count()
    rollout = {"engine": "vllm", "max_new_tokens": workload.new_tokens, "vllm": setting.vllm, "speculative_tokens": 0}
    values = {"model": {"path": "unused"}, "data": {"train": "unused"}, "output_dir": "unused", "rollout": rollout}
    config = validate(Config, values, setting.overrides, "benchmark")
    source = HFCheckpoint(setting.folder, RandomTensors(setting.folder, mtp=True))
    demand = Demand(max(workload.batches), workload.prompt_tokens, workload.prompt_tokens + workload.new_tokens)
    placement = place(config.rollout, source, "bfloat16", demand, Footprint())
    engine = VllmBackend(placement.spec, setting.folder)

    def until(share: float) -> float:
        """Decode until the mean reply has this share of its length, and return that length."""
        while (length := sum((lengths := engine.lengths()).values()) / len(lengths)) < share * workload.new_tokens:
            engine.step()
        return length

    def measure(batch: int, profile: dict[str, Any] | None = None) -> float:
        prompts = dataclasses.replace(workload, prompts=batch).prompt_ids(1)
        engine.add({next(keys): Request(prompt, workload.new_tokens, 1.0, 1.0, 0, (), 0) for prompt in prompts}, {})
        first, start = until(1 / 8), time.perf_counter()
        last, seconds = until(3 / 4), time.perf_counter() - start
        if profile is not None:
            with profiled(profile):
                profile["tokens"] = until(13 / 16) - last
        engine.interrupt()
        return 1000 * seconds / (last - first)

    measure(workload.batches[0])
    turn()
    figures: Figures = {"engine": placement.describe(), "kernels_ms": {}}
    for batch in workload.batches:
        figures[f"ms a token at batch {batch}"] = measure(batch)
    for batch in workload.batches if setting.profile else ():  # Last, since the profiler slows all later launches.
        measure(batch, figures["kernels_ms"].setdefault(batch, {}))
    return figures
