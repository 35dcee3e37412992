"""Our side of the `generate` rows: the command's speed, and its memory from early in the job to its end."""

import asyncio
import math
import time
from typing import Any, NamedTuple
from unittest import mock

import psutil

from benchmarks import configs, gpu_memory, our_steps
from benchmarks.workload import GIB, Figures, Setting, WaitForGpu
from megatron_rl.generation.row_sampler import RowSampler
from megatron_rl.loops.generate import generate_data

WARM_UP = 0.1
"""The share of the rows after which the memory is first read. It is compared with the most that follows."""
SECONDS_PER_READING = 1.0


class Reading(NamedTuple):
    """The job's memory at one time."""

    at: float
    rank_gib: float
    engines_gib: float
    gpu_gib: float


def generate(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Sample all of the workload's rows into a file, with as many sequences in flight as one of its steps has."""
    workload = setting.workload
    data = configs.write_prompts(
        setting.folder / "rows.jsonl", workload.prompt_texts(workload.rows // workload.prompts)
    )
    overrides = [f"data.train={data}", f"output_dir={setting.folder / 'generate'}", configs.with_template(setting)]
    config = configs.make_config(setting, *overrides)
    readings: list[Reading] = []
    started_at = None
    finished_rows = 0
    poll = RowSampler.poll

    async def poll_and_read(sampler: RowSampler[Any]) -> list[Any]:
        """Poll as the sampler does, and take a reading if one is due."""
        nonlocal started_at, finished_rows
        if started_at is None:  # The engine has its weights, and no row has been started.
            # vLLM tunes its kernels on its first prompt.
            await vars(sampler)["_sample"](0)
            await asyncio.to_thread(wait_for_gpu)
            started_at = time.perf_counter()
        rows = await poll(sampler)
        finished_rows += len(rows)
        is_due = not readings or time.perf_counter() - readings[-1].at > SECONDS_PER_READING
        if finished_rows >= math.ceil(WARM_UP * workload.rows) and (is_due or sampler.is_done):
            readings.append(_read())
        return rows

    out = setting.folder / "samples.jsonl"
    with mock.patch.object(RowSampler, "poll", poll_and_read):
        counts = asyncio.run(generate_data(config, out, samples=workload.group, keep="all", pass_rate=None))
    assert started_at is not None
    seconds = readings[-1].at - started_at
    figures: Figures = {"rows": counts["rows"], "lines": counts["lines"], "timed_seconds": seconds}
    figures["sampled_per_second"] = counts["samples"] * workload.new_tokens / seconds
    for name in ("rank_gib", "engines_gib", "gpu_gib"):
        figures[f"early_{name}"] = getattr(readings[0], name)
        figures[f"peak_{name}"] = max(getattr(reading, name) for reading in readings)
    return figures


def training(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time the sampling of a training run with the same settings."""
    workload = setting.workload
    seconds = our_steps.steps(setting, wait_for_gpu)["time_rollout"]
    return {"sampled_per_second": workload.prompts * workload.group * workload.new_tokens / seconds}


def _read() -> Reading:
    """Read the resident host memory of this process and of its engines, and the GPU's memory."""
    rank = psutil.Process()
    engines_bytes = sum(child.memory_info().rss for child in rank.children(recursive=True))
    return Reading(time.perf_counter(), rank.memory_info().rss / GIB, engines_bytes / GIB, gpu_memory.used_gib())
