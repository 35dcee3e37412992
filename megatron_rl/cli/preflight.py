"""These checks refuse a job before it waits in a queue, and download what its nodes may not be able to."""

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.config import Config
from megatron_rl.data.mix import SetConfig
from megatron_rl.data.sources import is_on_hub, open_source
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.engine_memory import engine_tp_problem
from megatron_rl.planning.planner import Planner, layout_of
from megatron_rl.run import tiny
from megatron_rl.run.starting import checked_layout, data_sources, without_weights
from megatron_rl.utils import plugins
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFModelSpec, is_hub_id


def check_ranks(config: Config, ranks: int) -> None:
    if ranks % (needed := layout_of(config.parallel).model_ranks):
        raise UserError(
            f"parallel.tp x pp x cp = {needed} does not divide the job's {ranks} training rank(s). Change --nodes, "
            "--gpus-per-node or the layout; `megatron-rl plan` suggests one."
        )


def check_files(config: Config, fetch: bool) -> None:
    """The user's plugins are not imported: they may need what only the compute nodes have."""
    for source, split, data in data_sources(config):
        if fetch or not is_on_hub(source):
            open_source(source, split, data)
    for member in SetConfig(config.data, config.env, config.rewards).members():
        plugins.file_of(member.env.name, "environment")
        for tool in member.env.tools:
            plugins.file_of(tool, "tool")
        for reward in member.rewards:
            plugins.file_of(reward.name, "reward")
    if (replayed := config.rollout.replay_path) and not replayed.expanduser().exists():
        raise UserError(f"rollout.replay_path: there is no {replayed.absolute()}.")


def check_model(config: Config, ranks: int, ranks_per_node: int, gpu_gib: float | None, fetch: bool) -> None:
    """The plan is for the shortest prompts, so it refuses only what no data could fit."""
    path = config.model.path
    if path not in tiny.WRITERS:
        if is_hub_id(path) and not fetch:
            return
        path = str(open_model(path).folder)
    with without_weights(path) as folder:
        model = HFModelSpec.read(folder).architecture
    layout = checked_layout(config, model, ranks)
    if config.rollout.tp > 1 and (problem := engine_tp_problem(config.rollout.tp, model, ranks_per_node, ranks)):
        raise UserError(problem)
    if gpu_gib:
        Planner(model, ranks, gpu_gib * GIB, prompt_tokens=1).fitting(config, layout)
