"""This module starts engines that sample without a trainer, for the commands `eval` and `generate`."""

import contextlib
from collections.abc import AsyncIterator

import torch

from megatron_rl.config import Config
from megatron_rl.engines.placement import Placement, place, with_auto_drafts
from megatron_rl.planning import gpu_memory
from megatron_rl.planning.memory import Footprint
from megatron_rl.rollout.collector import Collector
from megatron_rl.run import early_checks
from megatron_rl.run.defaults import with_agreed_defaults
from megatron_rl.run.engine_manager import EngineManager
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.runtime import distributed
from model_bridges.weights import StoredWeights


def join_without_trainer(config: Config, command: str) -> Config:
    """Connect the ranks, check that engines can run, and return `config` with its defaults. This is collective."""
    if config.rollout.engine == "replay":
        raise UserError(f"{command} needs an engine that samples. Remove rollout.engine=replay.")
    distributed.join()
    config = with_agreed_defaults(config, "eval")
    if config.rollout.is_colocated:
        gpu_memory.measure()
        distributed.from_node_leader(lambda: _check_engines(config))
    return config


def place_alone(config: Config, model: HFCheckpoint, collector: Collector, *, sequences: int) -> Placement:
    """Place engines that have the GPUs to themselves, for `sequences` sequences in flight over all of them."""
    demand = collector.demand(sequences, config.train.replay_routes)
    rollout = with_auto_drafts(config.rollout, model, demand, on_servers=config.rollout.engine == "remote")
    return place(rollout, model, config.model.dtype, demand, Footprint())


@contextlib.asynccontextmanager
async def loaded_engines(config: Config, placement: Placement, model: HFCheckpoint) -> AsyncIterator[EngineManager]:
    """Start the engines, and yield them once they have the weights of `model`. This is collective."""
    with EngineManager(config, placement) as engines:
        await engines.router.started()
        with phase("Loading the weights"):
            await engines.sync(StoredWeights(model, getattr(torch, config.model.dtype)), version=0)
        yield engines


def _check_engines(config: Config) -> None:
    early_checks.check_gpus_can_be_shared("a rank and its engine", "sample on other GPUs with rollout.engine=remote")
    early_checks.check_engines(
        config.model.path, config.rollout, gpus=distributed.size(), local_gpus=distributed.local_size()
    )
