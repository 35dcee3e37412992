"""Train a peer as a run's config says, and draw the learning curves. `tools/learn_gsm8k.py` uses this.

A peer gets the config's model, batch, lengths, temperature, clipping and optimizer, and our `math` reward.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import verl_job
from benchmarks.verl_job import ACTOR, MODEL, ROLLOUT
from megatron_rl.checkpoint.reader import locate_weights
from megatron_rl.config import Config
from megatron_rl.monitor.metrics_file import read_steps
from megatron_rl.records import Task
from megatron_rl.rewards.builtin import math_reward

MICRO_BATCH = 64
"""The most sequences in a peer's micro-batch."""
VERL_PHASES = ("gen", "old_log_prob", "adv", "update_actor", "update_weights")
"""What counts as verl's training time. Its own time for a step also has saving, and at first its workers' start."""


class Step(NamedTuple):
    """One step of a learning curve."""

    reward: float
    seconds: float


def our_curve(run: Path) -> list[Step]:
    """Read a run's curve. A step's seconds are those of its sampling, its update and its weight sync."""
    lines = read_steps(run / "metrics.jsonl")
    return [Step(line["reward_mean"], line["time_rollout"] + line["time_train"] + line["time_sync"]) for line in lines]


def train_verl(
    config: Config, tasks: Sequence[Task], folder: Path, environment: Path, overrides: Sequence[str]
) -> list[Step]:
    """Train verl on `tasks` in their order, and save its model as `folder/hf`."""
    rollout = config.rollout
    settings = verl_job.batch_settings(
        prompts=rollout.prompts_per_step,
        group=rollout.group_size,
        prompt_tokens=config.data.max_prompt_tokens,
        new_tokens=rollout.max_new_tokens,
        batch=_micro_batch(config),
    )
    settings |= {
        f"{MODEL}.path": str(locate_weights(config.model.path).absolute()),
        f"{MODEL}.enable_gradient_checkpointing": False,
        f"{ROLLOUT}.temperature": rollout.temperature,
        f"{ROLLOUT}.enable_prefix_caching": True,
        f"{ACTOR}.clip_ratio_low": config.algorithm.clip_low,
        f"{ACTOR}.clip_ratio_high": config.algorithm.clip_high,
        f"{ACTOR}.clip_ratio_c": config.algorithm.dual_clip,
        f"{ACTOR}.loss_agg_mode": config.algorithm.aggregation,
        f"{ACTOR}.optim.lr": config.optimizer.lr,
        f"{ACTOR}.optim.betas": config.optimizer.betas,
        f"{ACTOR}.optim.weight_decay": config.optimizer.weight_decay,
        f"{ACTOR}.optim.clip_grad": config.optimizer.clip_grad,
        f"{ACTOR}.checkpoint.save_contents": ["hf_model"],
        "trainer.save_freq": config.train.steps,
        "reward.custom_reward_function.name": "math",
    }
    rows = [verl_job.make_row(task.messages, task.answer or "") for task in tasks]
    logged = verl_job.train(environment, folder, rows, settings, overrides)
    (folder / f"global_step_{len(logged)}" / "actor" / "huggingface").rename(folder / "hf")
    return [Step(step["critic/score/mean"], sum(step[f"timing_s/{name}"] for name in VERL_PHASES)) for step in logged]


def train_trl(config: Config, tasks: Sequence[Task], folder: Path) -> list[Step]:
    """Train TRL on `tasks` in their order, and save its model as `folder/hf`. On a GPU it samples with vLLM."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_USE_FLASHINFER_SAMPLER="0")
    import datasets
    import trl

    from benchmarks import peers

    async def math(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
        replies = [completion[-1]["content"] for completion in completions]
        return [await math_reward(reply, reference) for reply, reference in zip(replies, answer, strict=True)]

    rollout = config.rollout
    on_gpu = torch.cuda.is_available()
    batch = _micro_batch(config)
    arguments = trl.GRPOConfig(
        output_dir=str(folder),
        # The weights stay in float32, since bf16 would round small updates away.
        model_init_kwargs={"dtype": "float32"},
        bf16=on_gpu,
        use_cpu=not on_gpu,
        max_steps=config.train.steps,
        shuffle_dataset=False,
        num_generations=rollout.group_size,
        max_completion_length=rollout.max_new_tokens,
        temperature=rollout.temperature,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=rollout.prompts_per_step * rollout.group_size // batch,
        gradient_checkpointing=False,
        loss_type="dapo",
        epsilon=config.algorithm.clip_low,
        epsilon_high=config.algorithm.clip_high,
        learning_rate=config.optimizer.lr,
        lr_scheduler_type="constant",
        adam_beta1=config.optimizer.betas[0],
        adam_beta2=config.optimizer.betas[1],
        weight_decay=config.optimizer.weight_decay,
        max_grad_norm=config.optimizer.clip_grad,
        use_vllm=on_gpu or rollout.engine == "vllm",
        vllm_max_model_length=config.data.max_prompt_tokens + rollout.max_new_tokens,
        vllm_gpu_memory_utilization=0.2,
        vllm_importance_sampling_correction=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    measured: list[dict[str, float]] = []
    trainer = trl.GRPOTrainer(
        str(locate_weights(config.model.path)),
        reward_funcs=math,
        args=arguments,
        train_dataset=datasets.Dataset.from_list([{"prompt": task.messages, "answer": task.answer} for task in tasks]),
        callbacks=[peers.Clock(measured)],
    )
    trainer.train()
    trainer.save_model(folder / "hf")
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    return [Step(reward, step["seconds"]) for reward, step in zip(rewards, measured, strict=False)]


def _micro_batch(config: Config) -> int:
    """Return the largest micro-batch up to `MICRO_BATCH` that divides a step's sequences."""
    sequences = config.rollout.prompts_per_step * config.rollout.group_size
    return max(size for size in range(1, MICRO_BATCH + 1) if sequences % size == 0)


def draw(curves: Mapping[str, Sequence[Step]], path: Path) -> None:
    """Draw each trainer's mean reward by step and by wall time."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    by_step, by_time = figure.subplots(ncols=2, sharey=True)
    for name, curve in curves.items():
        rewards = [step.reward for step in curve]
        by_step.plot(range(1, len(curve) + 1), rewards, label=name)
        by_time.plot(list(itertools.accumulate(step.seconds for step in curve)), rewards)
    by_step.set(xlabel="Step", ylabel="Mean training reward")
    by_time.set(xlabel="Seconds of training")
    by_step.legend()
    figure.savefig(path)
