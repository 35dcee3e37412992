"""Functions that tests run on every rank."""

import dataclasses
import functools

import torch

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification import comparison
from megatron_rl.cli.verification.reference import Reference
from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.engines.placement import place
from megatron_rl.engines.router import Router
from megatron_rl.planning.memory import Footprint
from megatron_rl.rollout import metadata
from megatron_rl.run.starting import checked_layout
from megatron_rl.training.model_spec import resolve_model_spec
from megatron_rl.training.optim import optimizer
from megatron_rl.training.trainer import Trainer
from model_bridges.runtime import distributed
from support.models import awkward_samples

# A test model is smaller than one usual bucket, whose reduction could not start early.
optimizer.BUCKET_ELEMENTS = 20_000


def make_config(folder, settings=""):
    values = {"model": {"path": str(folder), "dtype": "float32"}, "output_dir": "unused", "data": {"train": "unused"}}
    return validate(Config, values, settings.split(), "test")


def make_trainer(folder, settings="", reference=None, engines_draft=False):
    distributed.join()
    config, source = make_config(folder, settings), open_model(str(folder))
    layout = checked_layout(config, source.architecture, distributed.size())
    settings = TrainerSettings.of(config)
    spec = resolve_model_spec(settings, source, engines_draft=engines_draft)
    return Trainer(settings, layout, source, reference and open_model(str(reference)), spec=spec)


def make_router(config, source, demand):
    demand = dataclasses.replace(demand, routes=config.train.replay_routes)
    placement = place(config.rollout, source, config.model.dtype, demand, Footprint())
    return Router(placement, config.rollout, config.output_dir, config.seed)


def scattered(samples):
    """As after sampling: one rank has each sample whole, and the others its metadata."""
    own = range(distributed.rank(), len(samples), distributed.size())
    shared = metadata.all_gather_metadata({index: [dataclasses.replace(samples[index].trajectory)] for index in own})
    return [dataclasses.replace(sample, trajectory=shared[index][0]) for index, sample in enumerate(samples)]


@functools.cache
def expected(folder, temperature):
    return Reference(folder, torch.float32, torch.device("cpu")).differentiate(awkward_samples(), temperature)


def parity(folder, settings):
    """The largest log-prob difference, the worst tensor, its gradient's error, and the norm over the true one."""
    trainer = make_trainer(folder, settings)
    wanted = expected(folder, trainer.config.temperature) if distributed.rank() == 0 else None
    errors = comparison.measure(trainer, awkward_samples(), wanted)
    norm, worst = float(trainer.optimizer._megatron.get_grad_norm()), errors.worst_tensor()
    true_norm = wanted and float(torch.cat([x.flatten() for x in wanted.gradients.values()]).double().norm())
    return float(errors.logprobs.max()), worst, errors.relative([worst]), wanted and norm / true_norm
