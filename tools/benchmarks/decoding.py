"""Time the decode steps of one engine, with a run's settings and vLLM's dummy weights."""

import dataclasses
import itertools
import os
import time

from benchmarks.workload import Figures, Setting, WaitForGpu, profiled
from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.engines import process
from megatron_rl.engines.placement import place
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.planning.memory import Footprint
from megatron_rl.records import Request
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.random_weights import RandomTensors


def decode(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Measure the milliseconds per token of a sequence, at each of the workload's batch sizes."""
    os.environ.update(process.environment(range(1)))
    from megatron_rl.engines.vllm.backend import VllmBackend

    workload = setting.workload
    request_keys = itertools.count()
    rollout = {"engine": "vllm", "max_new_tokens": workload.new_tokens, "vllm": setting.vllm, "speculative_tokens": 0}
    values = {"model": {"path": "unused"}, "data": {"train": "unused"}, "output_dir": "unused", "rollout": rollout}
    config = validate(Config, values, setting.overrides, "benchmark")
    source = HFCheckpoint(setting.folder, RandomTensors(setting.folder, mtp=True))
    demand = Demand(
        sequences=max(workload.batches),
        prompt_tokens=workload.prompt_tokens,
        max_length=workload.prompt_tokens + workload.new_tokens,
    )
    placement = place(config.rollout, source, "bfloat16", demand, Footprint())
    engine = VllmBackend(placement.spec, setting.folder)

    def decode_until(fraction: float) -> float:
        """Decode until the mean response has this fraction of its full length, and return that mean."""
        while True:
            lengths = engine.lengths()
            mean_length = sum(lengths.values()) / len(lengths)
            if mean_length >= fraction * workload.new_tokens:
                return mean_length
            engine.step()

    def measure(batch: int, profile: Figures | None = None) -> float:
        """Return the milliseconds per token in the middle of the responses. Fill `profile` from some later steps."""
        requests = {}
        for prompt in dataclasses.replace(workload, prompts=batch).prompt_ids(steps=1):
            request = Request(prompt, workload.new_tokens, temperature=1.0, top_p=1.0, top_k=0, stop_tokens=(), seed=0)
            requests[next(request_keys)] = request
        engine.add(requests, {})
        start_length = decode_until(1 / 8)
        start = time.perf_counter()
        end_length = decode_until(3 / 4)
        seconds = time.perf_counter() - start
        if profile is not None:
            with profiled(profile):
                profile["tokens"] = decode_until(13 / 16) - end_length
        engine.interrupt()
        return 1000 * seconds / (end_length - start_length)

    # In this warm-up, an engine with adaptive drafts also times their lengths, as it would in a run's first step.
    for batch in reversed(workload.batches if placement.spec.drafts else workload.batches[:1]):
        measure(batch)
    wait_for_gpu()
    figures: Figures = {"engine": placement.describe(), "kernels_ms": {}}
    for batch in workload.batches:
        figures[f"ms a token at batch {batch}"] = measure(batch)
    # This comes last, since the profiler slows all later launches.
    if setting.profile:
        for batch in workload.batches:
            measure(batch, profile=figures["kernels_ms"].setdefault(batch, {}))
    return figures
