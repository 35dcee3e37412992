"""Our side of the rows that time the trainer alone, without an engine."""

import dataclasses
import json

import torch

from benchmarks.configs import make_config
from benchmarks.gpu_memory import limit_memory, reserved_gib
from benchmarks.trainers import LR, make_samples, make_trainer, random_checkpoint, timed_unshared_update, timed_update
from benchmarks.updating import train_on
from benchmarks.workload import Figures, Setting, WaitForGpu, profiled, timed
from megatron_rl.algorithms.aggregation import Normaliser
from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.planning import costs
from megatron_rl.planning.gpu_memory import available_bytes
from megatron_rl.planning.memory import Activations
from megatron_rl.run import fitting
from megatron_rl.training import passes
from megatron_rl.training.batching import pack_micro_batches
from megatron_rl.training.frozen import choose_linear_layers
from megatron_rl.training.heads.lm import LMLoss
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.optim.groups import POLICY
from model_bridges.model.layers.recomputation import Recomputation
from model_bridges.model.layout import Layout
from model_bridges.model.sharded import ShardedModel
from model_bridges.model.stages import arrange_ranks
from model_bridges.runtime import distributed


def forward_backward(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time forward and backward passes of the GRPO loss on every token, with float32 gradients and no optimizer."""
    workload = setting.workload
    max_tokens = workload.batch * (workload.prompt_tokens + workload.new_tokens)
    config = make_config(setting, f"train.max_tokens_per_microbatch={max_tokens}", "train.share_prefixes=false")
    samples = make_samples(workload)
    arrange_ranks(Layout())
    model = ShardedModel(random_checkpoint(setting), Layout(), torch.bfloat16)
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


def offloaded_update(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update with the optimizer's state offloaded, within `MEMORY_LIMIT`."""
    limit_memory()
    trainer = make_trainer(setting, "optimizer.offload=true")
    wait_for_gpu()
    figures = timed_update(trainer, setting.workload, setting.repeats) | {
        "layers_recomputed": trainer.recomputed.layers
    }
    figures["reserved_gib"] = reserved_gib()
    figures["optimizer_seconds"] = timed(lambda: trainer.step(LR, gradient_norms={POLICY: 1.0}), repeats=1)["seconds"]
    return figures


def planned_update(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update with the memory settings that a run on recorded rollouts would choose for this GPU."""
    distributed.join()
    workload = setting.workload
    architecture = random_checkpoint(setting).architecture
    planner = fitting.Hardware.measure().planner(architecture, {}, prompt_tokens=workload.prompt_tokens)
    config = make_config(setting, "rollout.engine=replay", "rollout.replay_path=unused")
    plan = fitting.plan_run(planner, config, Layout())
    trainer = make_trainer(setting, *(f"{key}={json.dumps(value)}" for key, value in plan.chosen.items()))
    wait_for_gpu()
    figures = timed_update(trainer, workload, setting.repeats) | trainer.recomputed._asdict()
    figures["reserved_gib"] = reserved_gib()
    return figures | {"optimizer_offloaded": trainer.config.optimizer.is_offloaded}


def recipe_update(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update as in configs/gsm8k_2b.yaml: packing, the reference model, the policy, and the optimizer."""
    trainer = make_trainer(setting, "algorithm.kl_coef=0.04")
    wait_for_gpu()
    figures = timed_update(trainer, setting.workload, setting.repeats)
    if setting.profile:
        with profiled(figures):
            train_on(trainer, make_samples(setting.workload), LR)
    return figures


def tenfold(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update, and one with ten times as many prompts."""
    trainer = make_trainer(setting)
    wait_for_gpu()
    larger_workload = dataclasses.replace(setting.workload, prompts=10 * setting.workload.prompts)
    small = timed_update(trainer, setting.workload, setting.repeats)
    large = timed_update(trainer, larger_workload, setting.repeats)
    figures = small | {f"tenfold_{key}": value for key, value in large.items()}
    return figures | {"ratio": large["seconds"] / small["seconds"]}


def shared_image(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time an update on prompts with an image, with and without prefix sharing.

    Without sharing, each sample encodes its image and computes its prompt again.
    """
    trainer = make_trainer(setting)
    wait_for_gpu()
    figures = timed_update(trainer, setting.workload, setting.repeats)
    if setting.profile:
        with profiled(figures):
            train_on(trainer, make_samples(setting.workload), LR)
    unshared = timed_unshared_update(trainer, setting.workload, setting.repeats)
    figures |= {f"unshared_{key}": value for key, value in unshared.items()}
    return figures | {"gain_from_sharing": unshared["seconds"] / figures["seconds"]}
