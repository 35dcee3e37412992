"""Our side of the rows that time whole RL steps."""

import asyncio
import dataclasses
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.configs import make_config, write_prompts
from benchmarks.drawn_weights import drawing_weights
from benchmarks.gpu_memory import MEMORY_LIMIT, limit_memory, reserved_gib, used_gib, watching_memory
from benchmarks.runs import open_unsaved_run
from benchmarks.trainers import LR, make_samples, timed_unshared_update
from benchmarks.updating import train_on
from benchmarks.workload import GIB, Figures, Setting, WaitForGpu, Workload, medians, peak_gib, profiled
from megatron_rl.loops import rl
from megatron_rl.monitor.metrics_file import read_steps
from megatron_rl.records import Request
from megatron_rl.run.run import Run

REAL_PROMPTS = "openai/gsm8k:main:train"


def steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time whole RL steps: the rollout, the update and the weight sync."""
    # `asyncio.run` would close the run, which then saves a checkpoint that a benchmark has no use for.
    return asyncio.new_event_loop().run_until_complete(_steps(setting, wait_for_gpu))


def lora_steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time LoRA steps with a KL loss, with the trainer and the engine together within `MEMORY_LIMIT`."""
    # The allocator's limit does not count our CUDA context, or what the engine keeps while it sleeps.
    limit_memory(MEMORY_LIMIT - 4 * GIB)
    overrides = ["model.lora_rank=16", "algorithm.kl_coef=0.04", *setting.overrides]
    return steps(dataclasses.replace(setting, overrides=overrides), wait_for_gpu)


async def _steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Open a run, time its steps, and stop its engines."""
    workload = setting.workload
    start = time.perf_counter()
    run = await _open_run(setting)
    assert run.source.engines is not None
    router: Any = run.source.engines.router
    fix_lengths(router, workload, itertools.chain(workload.warm_up_lengths(steps=2), workload.lengths()))
    # The first steps are on-policy in every row. The run's parts share this object, so a change reaches them all.
    rollout_config = run.config.rollout
    staleness = rollout_config.max_staleness
    vars(rollout_config)["max_staleness"] = 0
    await run.sync()
    # vLLM tunes its kernels on its first prompt.
    await run.source.next_batch(0)
    startup = time.perf_counter() - start
    wait_for_gpu()

    with watching_memory() as readings:
        measured = [await timed_step(run) for _ in range(setting.repeats + 1)]
    figures: Figures = medians(measured) | {
        "peak_gib": peak_gib(),
        "startup": startup,
        "engine": run.source.description,
    }
    if staleness:
        vars(rollout_config)["max_staleness"] = staleness
        figures |= await _time_asynchronous_steps(run, staleness, rounds=setting.repeats)
        figures["gain_from_sampling_ahead"] = figures["seconds"] / figures["ahead_seconds"]
    if workload.prompt_tokens > workload.new_tokens:
        figures["time_train_unshared"] = timed_unshared_update(run.trainer, workload, repeats=1)["seconds"]
        figures["gain_from_sharing"] = figures["time_train_unshared"] / figures["time_train"]
    if setting.profile:
        await router.sleep()
        with profiled(figures):
            train_on(run.trainer, make_samples(workload), LR)

    # The engine's memory is what stopping it frees.
    gib_with_engine = used_gib()
    router.__exit__()
    if torch.cuda.is_available():
        # The driver takes a moment to free a process's memory.
        time.sleep(2)
        gib_without_engine = used_gib()
        # Other sides and rows may be waiting on this GPU. Our CUDA context cannot be told from their memory.
        gib_of_others = gib_without_engine - torch.cuda.memory_reserved() / GIB
        plan = vars(run.source)["plan"]
        figures |= {
            "peak_with_engine_gib": max(readings) - gib_of_others,
            "reserved_gib": reserved_gib(),
            "engine_gib": gib_with_engine - gib_without_engine,
            "planned_engine_gib": plan.engine.total / GIB,
            "plan": plan.table(),
        }
    return figures


async def _open_run(setting: Setting) -> Run:
    """Open a run with the workload's model and prompts."""
    workload = setting.workload
    # Several sides of a row may open a run at once.
    folder = Path(tempfile.mkdtemp(dir=setting.folder))
    overrides = [f"output_dir={folder / 'run'}", f"data.max_prompt_tokens={workload.prompt_tokens}"]
    if workload.has_real_weights:
        config = make_config(setting, *overrides, f"model.path={workload.size}", f"data.train={REAL_PROMPTS}")
        return await open_unsaved_run(config)
    data = write_prompts(folder / "prompts.ndjson", workload.prompt_texts(setting.repeats + 1))
    config = make_config(setting, *overrides, f"data.train={data}")
    with drawing_weights(setting.folder, mtp=config.rollout.drafts > 0):
        return await open_unsaved_run(config)


def fix_lengths(router: Any, workload: Workload, lengths: Iterator[int]) -> None:
    """Patch the router, so that each response has the next of `lengths`."""
    generate = router.generate

    def generate_with_length(request: Request, slot: int) -> Any:
        is_probe = request.max_new_tokens != workload.new_tokens
        if not is_probe:
            request = dataclasses.replace(request, max_new_tokens=next(lengths))
        return generate(request, slot)

    router.generate = generate_with_length


async def _time_asynchronous_steps(run: Run, staleness: int, *, rounds: int) -> Figures:
    """Return the mean figures of asynchronous steps, with names that start with `ahead_`.

    Such steps end in bursts, so the mean is over whole rounds of the pipeline. It starts with nothing in flight, and
    so includes all sampling of the steps that it counts.
    """
    steps_per_round = staleness + 1
    measured = [await timed_step(run) for _ in range(rounds * steps_per_round)]
    return {f"ahead_{name}": statistics.fmean(step[name] for step in measured) for name in measured[0]}


async def timed_step(run: Run) -> Figures:
    """Take one step, and return its seconds and some of the metrics that it logged."""
    start = time.perf_counter()
    next(run.remaining_steps())
    await rl.take_step(run)
    seconds = time.perf_counter() - start
    names = ("time_rollout", "time_train", "time_sync", "tokens", "tokens_computed", "mfu", "logprob_gap")
    drafts = run.source.engines and run.source.engines.placement.spec.drafts
    figures: Figures = {"seconds": seconds} | (last_metrics(run, "draft_tokens_per_pass") if drafts else {})
    return figures | last_metrics(run, *names)


def last_metrics(run: Run, *names: str) -> Figures:
    """Return these metrics of the step that the run has logged last."""
    metrics = read_steps(run.config.output_dir / "metrics.jsonl")[-1]
    return {name: metrics[name] for name in names}
