"""These checks refuse a run before any weights are downloaded. They read only the models' configs and tokenizers."""

import torch

from megatron_rl.config import Config, RolloutConfig
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.engine_memory import Demand, engine_memory, engine_tp_problem
from megatron_rl.planning.gpu_memory import device_bytes
from megatron_rl.planning.memory import Footprint
from megatron_rl.run import tiny
from megatron_rl.run.collecting import make_collector, make_renderer_without_weights
from megatron_rl.run.defaults import PAIR_COMMANDS, Command
from megatron_rl.run.fitting import Hardware
from megatron_rl.run.starting import (
    checked_layout,
    other_architectures,
    other_paths,
    read_architecture,
    without_weights,
)
from model_bridges.architecture import Architecture
from model_bridges.errors import UserError
from model_bridges.hf.hub import is_hub_id
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.runtime import compute_mode, distributed

ENGINE_SIZES = (1, 2, 4, 8, 16)
"""The values of `rollout.tp` that a refusal may suggest."""


def check_gpus_can_be_shared(sharers: str, alternative: str) -> None:
    """Refuse GPUs in exclusive-process mode.

    `sharers` names the processes that need one GPU together, and `alternative` a way to run without that.
    """
    if distributed.accelerator() != "cuda":
        return
    exclusive = compute_mode.exclusive_gpus()
    if exclusive:
        raise UserError(
            f"GPU {', '.join(map(str, exclusive))} is in exclusive-process mode, so {sharers} cannot share it. "
            f"Either {compute_mode.REMEDY}, or {alternative}."
        )


def check_training(config: Config, hardware: Hardware, command: Command) -> None:
    """Refuse a model, a layout or a memory plan with which `command` cannot work. This is collective.

    If all models are local, nothing is checked here, since the run soon makes the same checks with the opened models.
    """
    paths = [config.model.path, *other_paths(config)]
    if any(is_hub_id(path) and path not in tiny.WRITERS for path in paths):
        distributed.from_node_leader(lambda: _check_training(config, hardware, command))


def _check_training(config: Config, hardware: Hardware, command: Command) -> None:
    is_rl = command == "train"
    model = read_architecture(config.model.path)
    frozen = other_architectures(config)
    layout = checked_layout(config, model, distributed.size(), frozen)
    if is_rl and config.rollout.is_colocated and config.rollout.uses_vllm(on_gpus=torch.cuda.is_available()):
        _check_engine_size(config.rollout.tp, model, distributed.local_size(), distributed.size())
    if not hardware.has_gpus:
        return
    if not is_rl or config.rollout.engine == "replay":
        planner = hardware.planner(model, frozen, prompt_tokens=0, sft=not is_rl, pairs=command in PAIR_COMMANDS)
        planner.refuse_at_any_length(config, layout)
        return
    with_longest_allowed = hardware.planner(model, frozen, prompt_tokens=config.data.max_prompt_tokens)
    if not with_longest_allowed.estimate(config, layout).is_impossible:
        return
    # It depends on how long the prompts really are. Only this case pays for reading the data twice.
    demand = _demand_of_the_data(config)
    hardware.planner(model, frozen, prompt_tokens=demand.prompt_tokens, images=demand.images).fitting(config, layout)


def _demand_of_the_data(config: Config) -> Demand:
    with without_weights(config.model.path) as folder:
        spec = HFModelConfig.read(folder)
        renderer = make_renderer_without_weights(config, folder, spec)
        collector = make_collector(config, renderer, spec.architecture.max_positions, ("train", "eval"))
    return collector.demand(config.rollout.sequences_in_flight, config.train.replay_routes)


def check_engines(path: str, rollout: RolloutConfig, *, gpus: int, local_gpus: int, section: str = "rollout") -> None:
    """Refuse engines that cannot hold the model at `path`, although they have the GPUs to themselves.

    `section` is the part of the config that `rollout.tp` came from.
    """
    if not rollout.uses_vllm(on_gpus=torch.cuda.is_available()):
        return
    model = read_architecture(path)
    _check_engine_size(rollout.tp, model, local_gpus, gpus)
    memory = device_bytes()
    if memory is None:
        return
    one_short_prompt = Demand(sequences=1, prompt_tokens=1, max_length=1 + rollout.max_new_tokens)

    def least_bytes(tp: int) -> float:
        resized = rollout.model_copy(update={"tp": tp})
        return engine_memory(resized, model, one_short_prompt, Footprint(), gpus, memory).total

    if least_bytes(rollout.tp) <= memory:
        return
    possible = [tp for tp in ENGINE_SIZES if engine_tp_problem(tp, model, local_gpus, gpus) is None]
    fitting = [tp for tp in possible if least_bytes(tp) <= memory]
    remedy = f"Set {section}.tp={fitting[0]}." if fitting else f"Use more GPUs, and raise {section}.tp."
    raise UserError(
        f"An engine for {path} needs at least {least_bytes(rollout.tp) / GIB:.1f} GiB on each GPU, which has "
        f"{memory / GIB:.1f}. {remedy}"
    )


def _check_engine_size(tp: int, model: Architecture, local_ranks: int, ranks: int) -> None:
    problem = engine_tp_problem(tp, model, local_ranks, ranks)
    if problem:
        raise UserError(problem)
