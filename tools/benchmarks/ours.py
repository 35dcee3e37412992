"""megatron-rl's side of each benchmark row, with the defaults that a user gets."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import random
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.updating import train_on
from benchmarks.workload import GIB, Figures, Setting, WaitForGpu, Workload, medians, peak_gib, profiled, timed
from megatron_rl.algorithms.aggregation import Normaliser
from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.data.pictures import placed
from megatron_rl.loops import rl
from megatron_rl.monitor.metrics_file import read_steps
from megatron_rl.planning import costs
from megatron_rl.planning.engine_memory import PROCESS_BYTES
from megatron_rl.planning.gpu_memory import available_bytes
from megatron_rl.planning.memory import SLACK, Activations, footprint
from megatron_rl.records import PlacedImage, Request, Trajectory
from megatron_rl.run import fitting
from megatron_rl.run.opening import open_run
from megatron_rl.run.run import Run
from megatron_rl.training import passes
from megatron_rl.training.batching import pack_micro_batches
from megatron_rl.training.frozen import choose_linear_layers
from megatron_rl.training.heads.lm import LMLoss
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.model_spec import resolve_model_spec
from megatron_rl.training.optim.groups import POLICY
from megatron_rl.training.trainer import Trainer
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.random_weights import RandomTensors
from model_bridges.model.layers.recomputation import Recomputation
from model_bridges.model.layout import Layout
from model_bridges.model.sharded import ShardedModel
from model_bridges.model.stages import arrange_ranks
from model_bridges.runtime import distributed

MEMORY_LIMIT = 76 * GIB
"""The GPU memory that the LoRA row and the offloading row may use."""
PIXELS_PER_TOKEN = 32
"""The side of the square of an image that becomes one token."""
LR = 1e-6
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }} "
    "{% if message.role == 'assistant' %}<end> {% endif %}{% endfor %}"
)
"""A template for the commands that need one. It adds only the end token, so that a prompt keeps its length."""


async def coin(response: str) -> float:
    """Return a random reward."""
    return random.random()


def forward_backward(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time forward and backward passes of the GRPO loss on every token, with float32 gradients and no optimizer."""
    workload = setting.workload
    max_tokens = workload.batch * (workload.prompt_tokens + workload.new_tokens)
    config = make_config(setting, f"train.max_tokens_per_microbatch={max_tokens}", "train.share_prefixes=false")
    samples = _samples(workload)
    arrange_ranks(Layout())
    model = ShardedModel(_source(setting), Layout(), torch.bfloat16)
    for shard in model.shards:
        vars(shard.parameter)["main_grad"] = torch.zeros_like(shard.parameter, dtype=torch.float32)
    choose_linear_layers(model, config.model)
    model.kernels.warm_up(model.architecture.delta_net, ranks=1)
    work = pack_micro_batches(samples, model, config.train)
    normaliser = Normaliser.over(samples, "token-mean", 1)
    loss = LMLoss(MiniBatch(loss=PolicyLoss(config.algorithm), normaliser=normaliser, micro_batches=work))

    def run(recomputation: Recomputation) -> None:
        passes.run(model, work.batches, 1.0, loss, recomputation)

    # The first pass only compiles. It saves memory, because a peer is starting on the same GPU.
    all_layers = 2 * model.architecture.blocks
    run(Recomputation(selective=True, layers=all_layers if max_tokens > 16384 else 0))
    wait_for_gpu()
    activations = Activations(config.model, model.architecture, Layout(), 0)
    recomputation = activations.recomputation(max_tokens, context=1, available=available_bytes())
    figures = timed(lambda: run(recomputation), repeats=2 * setting.repeats) | recomputation._asdict()
    figures["tokens_per_second"] = work.tokens / figures["seconds"]
    figures["mfu"] = work.flops / figures["seconds"] / costs.peak_flops(torch.bfloat16)
    if setting.profile:
        with profiled(figures):
            run(recomputation)
    return figures


def steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time whole RL steps: the rollout, the update and the weight sync."""
    # `asyncio.run` would close the run, which then saves a checkpoint that a benchmark has no use for.
    return asyncio.new_event_loop().run_until_complete(_steps(setting, wait_for_gpu))


def lora_steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time LoRA steps with a KL loss, with the trainer and the engine together within `MEMORY_LIMIT`."""
    # The allocator's limit does not count our CUDA context, or what the engine keeps while it sleeps.
    _limit_memory(MEMORY_LIMIT - PROCESS_BYTES - GIB)
    overrides = ["model.lora_rank=16", "algorithm.kl_coef=0.04", *setting.overrides]
    return steps(dataclasses.replace(setting, overrides=overrides), wait_for_gpu)


def asynchronous_steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time on-policy steps, and then asynchronous steps, on the same engines."""
    return steps(dataclasses.replace(setting, overrides=["rollout.max_staleness=2", *setting.overrides]), wait_for_gpu)


async def _steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Open a run, time its steps, and stop its engines."""
    workload = setting.workload
    start = time.perf_counter()
    data = write_prompts(setting.folder / "prompts.ndjson", workload.prompt_texts(setting.repeats + 1))
    config = make_config(setting, f"data.train={data}", f"data.max_prompt_tokens={workload.prompt_tokens}")
    # The run is entered and never left.
    run_context = open_run(config)
    run = await run_context.__aenter__()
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
        figures["time_train_unshared"] = _unshared_update(run.trainer, workload, repeats=1)["seconds"]
        figures["gain_from_sharing"] = figures["time_train_unshared"] / figures["time_train"]
    if setting.profile:
        await router.sleep()
        with profiled(figures):
            train_on(run.trainer, _samples(workload), LR)

    # The engine's memory is what stopping it frees.
    gib_with_engine = used_gib()
    router.__exit__(run_context)
    if torch.cuda.is_available():
        # The driver takes a moment to free a process's memory.
        time.sleep(2)
        engine_gib = gib_with_engine - used_gib()
        plan = vars(run.source)["plan"]
        figures |= {
            "whole_gpu_gib": max(readings),
            "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
            "engine_gib": engine_gib,
            "planned_engine_gib": plan.engine.total / GIB,
            "plan": plan.table(),
        }
    return figures


def write_prompts(path: Path, prompts: list[str]) -> Path:
    """Write a data set of prompts, and return its path."""
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def with_template(setting: Setting) -> str:
    """Write `CHAT_TEMPLATE` to a file, and return the override that uses it."""
    path = setting.folder / "template.jinja"
    path.write_text(CHAT_TEMPLATE)
    return f"data.chat_template={path}"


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

    Such steps end in bursts. So the mean is over whole rounds of the pipeline, after the step that fills it.
    """
    await timed_step(run)
    steps_per_round = staleness + 1
    steady = [await timed_step(run) for _ in range(rounds * steps_per_round)]
    return {f"ahead_{name}": statistics.fmean(step[name] for step in steady) for name in steady[0]}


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


@contextlib.contextmanager
def watching_memory() -> Iterator[list[float]]:
    """Yield a list to which a thread appends `used_gib()` ten times per second."""
    used = [used_gib()]
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(0.1):
            used.append(used_gib())

    distributed.start_thread(watch)
    try:
        yield used
    finally:
        stop.set()


def used_gib() -> float:
    """Return the GPU memory that all processes use together, or 0 without a GPU."""
    if not torch.cuda.is_available():
        return 0.0
    free, total = torch.cuda.mem_get_info()
    return (total - free) / GIB


def offloaded_update(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update with the optimizer's state offloaded, within `MEMORY_LIMIT`."""
    _limit_memory()
    trainer = _trainer(setting, "optimizer.offload=true")
    wait_for_gpu()
    figures = _update(trainer, setting.workload, setting.repeats) | {"layers_recomputed": trainer.recomputed.layers}
    figures["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB if torch.cuda.is_available() else 0.0
    figures["optimizer_seconds"] = timed(lambda: trainer.step(LR, gradient_norms={POLICY: 1.0}), repeats=1)["seconds"]
    return figures


def planned_update(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update with the memory settings that a run on recorded rollouts would choose for this GPU."""
    distributed.join()
    workload = setting.workload
    architecture = _source(setting).architecture
    planner = fitting.Hardware.measure().planner(architecture, {}, prompt_tokens=workload.prompt_tokens)
    config = make_config(setting, "rollout.engine=replay", "rollout.replay_path=unused")
    plan = fitting.plan_run(planner, config, Layout())
    trainer = _trainer(setting, *(f"{key}={json.dumps(value)}" for key, value in plan.chosen.items()))
    wait_for_gpu()
    figures = _update(trainer, workload, setting.repeats) | trainer.recomputed._asdict()
    figures["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB if torch.cuda.is_available() else 0.0
    return figures | {"optimizer_offloaded": trainer.config.optimizer.is_offloaded}


def recipe_update(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update as in configs/gsm8k_2b.yaml: packing, the reference model, the policy, and the optimizer."""
    trainer = _trainer(setting, "algorithm.kl_coef=0.04")
    wait_for_gpu()
    figures = _update(trainer, setting.workload, setting.repeats)
    if setting.profile:
        with profiled(figures):
            train_on(trainer, _samples(setting.workload), LR)
    return figures


def tenfold(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update, and one with ten times as many prompts."""
    trainer = _trainer(setting)
    wait_for_gpu()
    larger_workload = dataclasses.replace(setting.workload, prompts=10 * setting.workload.prompts)
    small = _update(trainer, setting.workload, setting.repeats)
    large = _update(trainer, larger_workload, setting.repeats)
    figures = small | {f"tenfold_{key}": value for key, value in large.items()}
    return figures | {"ratio": large["seconds"] / small["seconds"]}


def shared_image(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update on prompts with an image, with and without prefix sharing.

    Without sharing, each sample encodes its image and computes its prompt again.
    """
    trainer = _trainer(setting)
    wait_for_gpu()
    figures = _update(trainer, setting.workload, setting.repeats)
    if setting.profile:
        with profiled(figures):
            train_on(trainer, _samples(setting.workload), LR)
    unshared = _unshared_update(trainer, setting.workload, setting.repeats)
    figures |= {f"unshared_{key}": value for key, value in unshared.items()}
    return figures | {"gain_from_sharing": unshared["seconds"] / figures["seconds"]}


def _unshared_update(trainer: Trainer, workload: Workload, repeats: int) -> Figures:
    """Time an update with `train.share_prefixes` turned off."""
    config = trainer.config
    trainer.config = dataclasses.replace(config, train=config.train.model_copy(update={"share_prefixes": False}))
    figures = _update(trainer, workload, repeats)
    trainer.config = config
    return figures


def _limit_memory(limit: int = MEMORY_LIMIT) -> None:
    """Limit torch's allocator in this process to `limit` bytes of the GPU."""
    if torch.cuda.is_available():
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))


def _update(trainer: Trainer, workload: Workload, repeats: int) -> Figures:
    """Time an update on the workload's samples. The figures include the memory that the planner predicts."""
    samples = _samples(workload)
    metrics: Figures = {}
    figures = timed(lambda: metrics.update(train_on(trainer, samples, LR)), repeats)
    max_tokens = max(len(batch.tokens) for batch in trainer.prepare(samples).batches)
    has_images = workload.image_side > 0
    planned = footprint(
        trainer.config, trainer.model.architecture, Layout(), ranks=1, tokens=max_tokens, images=has_images
    )
    activations = SLACK * trainer.activations.bytes(max_tokens, context=2, recomputation=trainer.recomputed)
    figures["planned_gib"] = (planned.idle - planned.staging + planned.gradients + activations) / GIB
    return figures | {name: metrics[name] for name in ("tokens_computed", "mfu", "grad_norm")}


def _trainer(setting: Setting, *overrides: str) -> Trainer:
    """Return a warmed-up trainer on one rank, with random weights."""
    distributed.join()
    config = make_config(setting, *overrides)
    reference = _source(setting) if config.algorithm.kl_coef else None
    settings = TrainerSettings.of(config)
    source = _source(setting)
    spec = resolve_model_spec(settings, source, has_images=setting.workload.image_side > 0)
    trainer = Trainer(settings, Layout(), source, reference, spec=spec)
    trainer.warm_up()
    return trainer


def _source(setting: Setting) -> HFCheckpoint:
    """Return a checkpoint whose random weights are generated as they are read."""
    return HFCheckpoint(setting.folder, RandomTensors(setting.folder, encoder=setting.workload.image_side > 0))


def _samples(workload: Workload) -> list[Sample]:
    """Return one step's samples, with random tokens, images and advantages. Every call gives the same ones."""
    generator = np.random.default_rng(1)
    lengths = workload.lengths()
    samples = []
    for group, prompt in enumerate(workload.prompt_ids(steps=1)):
        images: tuple[PlacedImage, ...] = ()
        if workload.image_side:
            side = workload.image_side * PIXELS_PER_TOKEN
            pixels = generator.integers(256, size=(side, side, 3), dtype=np.uint8)
            images = (dataclasses.replace(placed(pixels, PIXELS_PER_TOKEN), start=2),)
        for _ in range(workload.group):
            response = generator.integers(low=10, high=900, size=next(lengths))
            ids = np.concatenate([prompt, response]).astype(np.int32)
            is_sampled = np.arange(len(ids)) >= len(prompt)
            trajectory = Trajectory(ids, is_sampled, images=images)
            samples.append(Sample(trajectory, advantage=generator.normal(), group=group))
    return samples


def make_config(setting: Setting, *overrides: str) -> Config:
    """Return the config for the workload. The command line's overrides win over `overrides`."""
    workload = setting.workload
    values = {
        "model": {"path": str(setting.folder), "lora_rank": workload.lora_rank},
        "data": {"train": "unused"},
        "rewards": [f"{__name__}:coin"],
        "rollout": {
            "engine": "vllm",
            "prompts_per_step": workload.prompts,
            "group_size": workload.group,
            "max_new_tokens": workload.new_tokens,
            "ignore_eos": True,
            "vllm": setting.vllm,
        },
        "eval": {"every": 0},
        "output_dir": setting.folder / "run",
    }
    return validate(Config, values, [*overrides, *setting.overrides], "benchmark")
