"""A trainer with random weights, a workload's samples for it, and the timing of an update on them."""

import dataclasses

import numpy as np

from benchmarks.configs import make_config
from benchmarks.updating import train_on
from benchmarks.workload import GIB, Figures, Setting, Workload, timed
from megatron_rl.algorithms.samples import Sample
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.data.pictures import placed
from megatron_rl.planning.memory import SLACK, footprint
from megatron_rl.records import PlacedImage, Trajectory
from megatron_rl.training.model_spec import resolve_model_spec
from megatron_rl.training.trainer import Trainer
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.random_weights import RandomTensors
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

PIXELS_PER_TOKEN = 32
"""The side of the square of an image that becomes one token."""
LR = 1e-6


def make_trainer(setting: Setting, *overrides: str) -> Trainer:
    """Return a warmed-up trainer on one rank, with random weights."""
    distributed.join()
    config = make_config(setting, *overrides)
    reference = random_checkpoint(setting) if config.algorithm.kl_coef else None
    settings = TrainerSettings.of(config)
    source = random_checkpoint(setting)
    spec = resolve_model_spec(settings, source, has_images=setting.workload.image_side > 0)
    trainer = Trainer(settings, Layout(), source, reference, spec=spec)
    trainer.warm_up()
    return trainer


def random_checkpoint(setting: Setting) -> HFCheckpoint:
    """Return a checkpoint whose random weights are generated as they are read."""
    return HFCheckpoint(setting.folder, RandomTensors(setting.folder, encoder=setting.workload.image_side > 0))


def make_samples(workload: Workload) -> list[Sample]:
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


def timed_update(trainer: Trainer, workload: Workload, repeats: int) -> Figures:
    """Time an update on the workload's samples. The figures include the memory that the planner predicts."""
    samples = make_samples(workload)
    metrics: Figures = {}
    figures = timed(lambda: metrics.update(train_on(trainer, samples, LR)), repeats)
    max_tokens = max(len(batch.tokens) for batch in trainer.prepare(samples).batches)
    has_images = workload.image_side > 0
    planned = footprint(
        trainer.config, trainer.model.architecture, Layout(), ranks=1, tokens=max_tokens, images=has_images
    )
    activations = SLACK * trainer.activations.bytes(max_tokens, context=2, recomputation=trainer.recomputed)
    # This is compared with the allocator's peak, in a process that syncs nothing.
    idle = planned.idle - planned.staging - planned.context
    figures["planned_gib"] = (idle + planned.gradients + activations) / GIB
    return figures | {name: metrics[name] for name in ("tokens_computed", "mfu", "grad_norm")}


def timed_unshared_update(trainer: Trainer, workload: Workload, repeats: int) -> Figures:
    """Time an update with `train.share_prefixes` turned off."""
    config = trainer.config
    trainer.config = dataclasses.replace(config, train=config.train.model_copy(update={"share_prefixes": False}))
    figures = timed_update(trainer, workload, repeats)
    trainer.config = config
    return figures
