"""This module builds the advantage that a config describes, and checks it and the loss before a model loads."""

from megatron_rl.algorithms.advantages import Advantages
from megatron_rl.algorithms.functions import Spec, check_options
from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.config import Config
from megatron_rl.config.tasks import rewards_by_part
from megatron_rl.rollout import metadata
from megatron_rl.rollout.teacher_prompts import prompt_function
from model_bridges.errors import UserError
from model_bridges.runtime import distributed


def make_advantages(config: Config, function: Spec | None = None) -> Advantages:
    """Build the config's advantage estimator, or the one that `function` names."""
    weights = {
        data_set.name: {name: reward.weight for name, reward in rewards_by_part(data_set.rewards).items()}
        for data_set in config.data_sets
    }
    return Advantages(
        config.algorithm,
        config.rollout.max_new_tokens,
        weights,
        function,
        metadata.map_on_owners,
        target_lambda=config.critic.target_lambda,
    )


def check_objective(config: Config) -> None:
    """Refuse a loss, an advantage, a teacher and a reference that do not fit together, and try the functions out."""
    loss = PolicyLoss(config.algorithm)
    advantages = make_advantages(config)
    options = config.algorithm.options
    prompts = [prompt_function(teacher.prompt, options) for teacher in config.teachers.values() if teacher.prompt]
    check_options(options, loss.function, advantages.function, *prompts)
    if loss.needs.teacher and not config.teachers:
        raise UserError(f"{loss.function.title} asks for `teacher_logprobs`. Set teacher.path.")
    if config.teachers and not loss.needs.teacher:
        raise UserError(
            "A teacher is set, and nothing uses it. Set algorithm.preset=distill to learn from it alone, or "
            "algorithm.teacher_coef to add it to the rewards, or remove it."
        )
    if config.reference.path and not loss.needs.reference:
        raise UserError("reference.path is set, and nothing uses it. Set algorithm.kl_coef, or remove it.")
    if config.critic.path and not config.has_critic:
        raise UserError("critic.path is set, and nothing uses it. Set algorithm.advantage=gae, or remove it.")
    if config.algorithm.preset == "ppo" and not config.has_critic:
        raise UserError(
            f"algorithm.advantage={config.algorithm.advantage} overrides algorithm.preset=ppo, so the run would have "
            "no critic. Set algorithm.advantage=gae, or choose another preset."
        )
    if config.algorithm.advantage == "none" and not loss.needs.every_sample:
        raise UserError("With algorithm.advantage=none and no teacher, this loss has nothing to learn from.")
    loss.try_out(distributed.device())
    advantages.try_out(config.rollout.group_size)
