"""The `fit` rows: steps of a `configs/one_gpu_*.yaml` recipe within the memory of its card, beside `plan`'s estimate.

The benchmark's main process holds the rest of the GPU, so the limit covers the trainer, the engine and their CUDA
contexts. The run finds that limit itself.
"""

import asyncio
import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import configs, gpu_memory, our_steps
from benchmarks.drawn_weights import drawing_weights
from benchmarks.runs import open_unsaved_run
from benchmarks.workload import GIB, Figures, Setting, WaitForGpu, Workload
from megatron_rl.cli.plan import make_planner
from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from megatron_rl.planning.layouts import layout_of

CONFIGS = Path(__file__).parents[2] / "configs"
FULL_RESPONSES = 2
"""The responses of a step that have the full length."""


def recipe_steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Run the recipe's first steps, and return the last one's times, the peak memory and the estimates."""
    # The start counts towards the peak, so it needs the GPU alone too.
    wait_for_gpu()
    held_gib = 0.0
    if torch.cuda.is_available():
        total = torch.cuda.get_device_properties().total_memory
        held_gib = total / GIB - setting.workload.card_gib
    with drawing_weights(setting.folder, mtp=True), gpu_memory.watching_memory() as used_gib:
        # `asyncio.run` would close the run, which then saves a checkpoint.
        figures = asyncio.new_event_loop().run_until_complete(_steps(setting))
    peak = max(used_gib) - held_gib
    if peak:
        figures["estimate_over_peak"] = figures["planned_gib"] / peak
    return {"card_gib": setting.workload.card_gib, "peak_gib": peak} | figures


async def _steps(setting: Setting) -> Figures:
    workload = setting.workload
    config = _config(setting)
    run = await open_unsaved_run(config)
    assert run.source.engines is not None
    assert run.source.plan is not None
    router: Any = run.source.engines.router
    our_steps.fix_lengths(router, workload, _lengths(workload))
    await run.sync()
    measured = [await our_steps.timed_step(run) for _ in range(setting.repeats + 1)]
    rank = psutil.Process()
    host_bytes = sum(process.memory_info().rss for process in (rank, *rank.children(recursive=True)))
    router.__exit__()

    # `plan` assumes the longest prompt that the config allows, whereas a run has read its data.
    planner, planned_config = make_planner(config, gpus=1, gpu_gib=workload.card_gib)
    plan = run.source.plan
    return measured[-1] | {
        "planned_gib": plan.expected_peak / GIB,
        "plan_command_gib": planner.estimate(planned_config, layout_of(config.parallel)).expected_peak / GIB,
        "reserved_gib": gpu_memory.reserved_gib(),
        "host_gib": host_bytes / GIB,
        "planned_host_gib": plan.host_bytes / GIB,
        "engine": run.source.description,
        "plan": f"{plan.describe_choices()}\n{plan.table()}",
    }


def _config(setting: Setting) -> Config:
    """Return the recipe with the benchmark's model, prompts and reward."""
    workload = setting.workload
    data = configs.write_prompts(setting.folder / "prompts.jsonl", workload.prompt_texts(setting.repeats + 1))
    overrides = [
        f"model.path={setting.folder}",
        f"data.train={data}",
        "data.eval=null",
        # The benchmark's tokenizer has no chat template.
        "data.system_prompt=null",
        "data.enable_thinking=null",
        f"rewards=['{configs.__name__}:coin']",
        "rollout.engine=vllm",
        "rollout.ignore_eos=true",
        f"rollout.prompts_per_step={workload.prompts}",
        f"rollout.max_new_tokens={workload.new_tokens}",
        f"rollout.vllm={json.dumps(setting.vllm)}",
        # A run saves its last step, so that must not be among these.
        f"train.steps={setting.repeats + 2}",
        f"output_dir={setting.folder / 'run'}",
    ]
    return load_config(CONFIGS / workload.recipe, [*overrides, *setting.overrides])


def _lengths(workload: Workload) -> Iterator[int]:
    """Return the responses' lengths. The first step only compiles, so its responses are short."""
    responses = workload.prompts * workload.group
    short = dataclasses.replace(workload, new_tokens=max(2, workload.new_tokens // 32))
    return itertools.chain(itertools.islice(short.lengths(), responses), itertools.cycle(long_step_lengths(workload)))


def long_step_lengths(workload: Workload) -> list[int]:
    """Return the responses' lengths in each step after the first."""
    others = itertools.islice(workload.lengths(), workload.prompts * workload.group - FULL_RESPONSES)
    return [*[workload.new_tokens] * FULL_RESPONSES, *others]
