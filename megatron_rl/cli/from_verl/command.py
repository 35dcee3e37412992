"""Run every part of the translation, and check that the result is a valid config."""

import logging
from collections.abc import Sequence

from megatron_rl.cli.from_verl import critic_flags, remaining_flags, runtime_flags, task_flags, training_flags
from megatron_rl.cli.from_verl.draft import Draft
from megatron_rl.cli.from_verl.flags import Flags
from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.config.yaml_text import parse_yaml

_TRANSLATORS = (
    runtime_flags.translate_model,
    task_flags.translate_data,
    task_flags.translate_sampling,
    task_flags.translate_eval_sampling,
    task_flags.translate_rewards,
    task_flags.translate_tools,
    training_flags.translate_batches,
    training_flags.translate_advantage,
    critic_flags.translate_critic,
    training_flags.translate_policy_loss,
    training_flags.translate_kl,
    training_flags.translate_correction,
    training_flags.translate_dynamic_sampling,
    training_flags.translate_overlong_penalty,
    task_flags.translate_rllm,
    training_flags.translate_optimizer,
    runtime_flags.translate_layout,
    runtime_flags.translate_engine,
    runtime_flags.translate_schedule,
    runtime_flags.translate_logging,
    remaining_flags.explain_remaining,
)
"""The order matters: a later function may overwrite a key, and the last one takes every flag that is left."""
logger = logging.getLogger(__name__)


def translate(arguments: Sequence[str]) -> str:
    """Return the config for a job's flags, as YAML.

    What became of each flag is said in the YAML's comments, so that it is saved with the config.
    """
    draft = Draft(Flags(arguments))
    for translator in _TRANSLATORS:
        translator(draft)
    text = draft.render(_heading(draft.flags))
    validate(Config, parse_yaml(text, "The translation"), (), "These flags make no valid config")
    if draft.differences:
        logger.warning("The config differs from the job in %d way(s); its first lines say how.", len(draft.differences))
    return text


def _heading(flags: Flags) -> str:
    """Return the config's opening comment, with the commands that plan and launch it on the job's GPUs."""
    nodes = flags.get("trainer.nnodes", 1)
    gpus_per_node = flags.get("trainer.n_gpus_per_node", 8)
    if nodes > 1:
        launch = f"megatron-rl submit CONFIG --nodes {nodes} --gpus-per-node {gpus_per_node}"
    else:
        launch = f"RANKS={gpus_per_node} launch/one_node.sh CONFIG    # `megatron-rl recipes .` copies launch/ here"
    return (
        "Translated from a verl job. The `parallel` section shards the weights, not FSDP, so first see what fits:\n"
        f"  megatron-rl plan CONFIG --gpus {nodes * gpus_per_node}\n"
        f"  {launch}"
    )
