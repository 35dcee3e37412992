"""The checks of `submit`, which refuse a job before it waits in Slurm's queue.

They also download the job's models and data, because compute nodes often have no network.
"""

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.config import Config
from megatron_rl.data.sources import is_on_hub, open_source
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.engine_memory import engine_tp_problem
from megatron_rl.planning.layouts import layout_of
from megatron_rl.planning.planner import Planner
from megatron_rl.rewards import reward_model
from megatron_rl.run import plugin_files, tiny
from megatron_rl.run.defaults import PAIR_COMMANDS, Command, with_defaults
from megatron_rl.run.starting import checked_layout, data_sources, other_architectures, other_paths, read_architecture
from megatron_rl.utils import plugins
from model_bridges.errors import UserError
from model_bridges.hf.hub import is_hub_id


def check_ranks(config: Config, ranks: int) -> None:
    """Refuse a layout that does not divide the job's `ranks` trainer ranks."""
    needed = layout_of(config.parallel).model_ranks
    if ranks % needed:
        raise UserError(
            f"parallel.tp x pp x cp = {needed} does not divide the job's {ranks} training rank(s). Change --nodes, "
            "--gpus-per-node or the layout; `megatron-rl plan` suggests one."
        )


def check_files(config: Config, *, download: bool) -> None:
    """Check that the data, the plugin files and any recording exist. Data on the hub is checked only with `download`.

    The user's plugins are not imported, because they may need packages that only the compute nodes have.
    """
    for source, split, data in data_sources(config):
        if download or not is_on_hub(source):
            open_source(source, split, data)
    for kind, spec in plugin_files.specs(config):
        plugins.file_of(spec, kind)
    replay_path = config.rollout.replay_path
    if replay_path and not replay_path.expanduser().exists():
        raise UserError(f"rollout.replay_path: there is no {replay_path.absolute()}.")


def check_models(
    config: Config, *, command: Command, ranks: int, ranks_per_node: int, gpu_gib: float | None, download: bool
) -> None:
    """Check the layout against the models' configs, and then download the models.

    With `gpu_gib`, also check that the run fits in GPUs of that size. The plan assumes one-token prompts, so it refuses
    only what no data could make fit. Without `download`, nothing is checked if a model or adapter is on the hub.
    `config` comes from `for_command`.
    """
    paths = [path for path in (config.model.path, *other_paths(config)) if path not in tiny.WRITERS]
    if not download and any(is_hub_id(path) for path in filter(None, (*paths, config.model.adapter))):
        return
    config = with_defaults(config, command, on_gpus=True)
    model = read_architecture(config.model.path)
    frozen = other_architectures(config)
    layout = checked_layout(config, model, ranks, frozen)
    if config.rollout.tp > 1:
        problem = engine_tp_problem(config.rollout.tp, model, local_ranks=ranks_per_node, ranks=ranks)
        if problem:
            raise UserError(problem)
    if gpu_gib and command != "train":
        pairs = command in PAIR_COMMANDS
        planner = Planner(
            model, gpus=ranks, memory=gpu_gib * GIB, prompt_tokens=0, frozen=frozen, sft=True, pairs=pairs
        )
        planner.refuse_at_any_length(config, layout)
    elif gpu_gib:
        planner = Planner(model, gpus=ranks, memory=gpu_gib * GIB, prompt_tokens=1, frozen=frozen)
        planner.fitting(config, layout)

    if download:
        _download_other_models(config)
    for path in paths:
        open_model(path)


def _download_other_models(config: Config) -> None:
    """Download the reward models, and the config and tokenizer of each teacher that runs on servers."""
    for teacher in config.teachers.values():
        if teacher.engine == "remote" and teacher.path and is_hub_id(teacher.path):
            # Its servers hold the weights, but the job compares its config and tokenizer with the policy's.
            read_architecture(teacher.path)
    for member in config.data_sets:
        for reward in member.rewards:
            if reward.name == "reward_model":
                reward_model.download(reward_model.checked_options(reward).path)
