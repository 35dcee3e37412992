"""Translate the flags of GAE and of the critic. The defaults in this module are verl's."""

import math

from megatron_rl.cli.from_verl.draft import Draft
from model_bridges.errors import UserError

_SHARED_WITH_POLICY = {
    "critic.optim.betas": ("actor.optim.betas", [0.9, 0.999]),
    "critic.optim.weight_decay": ("actor.optim.weight_decay", 0.01),
    "critic.grad_clip": ("actor.grad_clip", 1.0),
    "critic.loss_agg_mode": ("actor.loss_agg_mode", "token-mean"),
    "critic.model.lora_rank": ("model.lora_rank", 0),
}
"""The critic's flags whose value is the policy's here. Each has the policy's flag, and the default of both."""


def has_critic(draft: Draft) -> bool:
    """Return whether the job is PPO with a critic, which is verl's default."""
    return draft.flags.get("algorithm.adv_estimator", "gae") == "gae"


def translate_critic(draft: Draft) -> None:
    """Translate GAE's settings and the critic's, or drop them if the job has no critic."""
    flags = draft.flags
    warmup_flag = "trainer.critic_warmup"
    if not has_critic(draft):
        unused = [*flags.with_prefix("critic."), warmup_flag, "algorithm.gamma", "algorithm.lam"]
        draft.drop("The job's advantage needs no critic.", *unused)
        return
    draft.copy("algorithm.discount", "algorithm.gamma", default=1.0)
    draft.copy("algorithm.gae_lambda", "algorithm.lam", default=1.0)
    draft.copy("critic.target_lambda", "algorithm.lam", default=1.0)
    draft.copy_if_set("critic.path", "critic.model.path", str)
    draft.copy("critic.lr", "critic.optim.lr", default=1e-5)
    draft.copy("critic.clip", "critic.cliprange_value", default=0.5)
    # verl counts steps from 1, and first updates the policy in the step that this flag names.
    draft.set("critic.warmup_steps", max(0, flags.get(warmup_flag, 0) - 1), warmup_flag)
    draft.copy("critic.epochs", "critic.ppo_epochs", default=flags.get("actor.ppo_epochs", 1))
    _translate_mini_batches(draft)
    _compare_with_policy(draft)


def _translate_mini_batches(draft: Draft) -> None:
    flags = draft.flags
    size_flag = "critic.ppo_mini_batch_size"
    if size_flag not in flags:
        return
    mini_batch_prompts = flags.get(size_flag, 0)
    if mini_batch_prompts < 1:
        raise UserError(f"{flags.show(size_flag)}: the value should be at least 1.")
    updates = math.ceil(flags.get("data.train_batch_size", 1024) / mini_batch_prompts)
    draft.set("critic.updates_per_step", updates, size_flag)


def _compare_with_policy(draft: Draft) -> None:
    """Point out the settings in which the job's critic differs from its policy, since here they cannot."""
    flags = draft.flags
    for flag, (policy_flag, default) in _SHARED_WITH_POLICY.items():
        of_policy = flags.get(policy_flag, default)
        # In verl, only the aggregation follows the policy's if it is not set.
        of_critic = flags.get(flag, of_policy if flag == "critic.loss_agg_mode" else default)
        if of_critic == of_policy:
            draft.drop("The critic has the policy's value, which is the same.", flag)
        else:
            draft.note_difference(flag, f"The job's critic has {of_critic}. Here it has the policy's {of_policy}.")
