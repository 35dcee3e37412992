"""Translate the flags that decide what is learned: the batch sizes, the advantage, the loss and the optimizer.

The defaults in this module are verl's.
"""

import math
from typing import Any

from megatron_rl.cli.from_verl.critic_flags import has_critic
from megatron_rl.cli.from_verl.draft import Draft
from model_bridges.errors import UserError

# These three tables map verl's names to ours.
_ADVANTAGES = {
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
    "gdpo": "gdpo",
    "gae": "gae",
}
_LOSSES = {
    "vanilla": "clip",
    "gspo": "gspo",
    "cispo": "cispo",
    "dppo_tv": "dppo_tv",
    "dppo_kl": "dppo_kl",
    "sapo": "sapo",
    "geo_mean": "gmpo",
}
_KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "low_var_kl", "k3": "k3"}

_LOSS_MODE = "actor.policy_loss.loss_mode"
_NORMALIZE_BY_STD = "algorithm.norm_adv_by_std_in_grpo"
_UNLIMITED_ROUNDS = 100
"""The rounds of dynamic sampling that stand in for verl's "no limit"."""


def translate_batches(draft: Draft) -> None:
    """Translate the sizes of a step, of a group and of a mini-batch."""
    flags = draft.flags
    prompts = draft.copy("rollout.prompts_per_step", "data.train_batch_size", default=1024)
    group_size = draft.copy("rollout.group_size", "rollout.n", default=1)
    if group_size == 1 and not has_critic(draft):
        draft.note_difference(
            "rollout.n", "In a group of one, the advantage is 0 here, and the reward in verl. Raise the group size."
        )

    size_flag = "actor.ppo_mini_batch_size"
    mini_batch_prompts = flags.get(size_flag, 256)
    if mini_batch_prompts < 1:
        raise UserError(f"{flags.show(size_flag)}: the value should be at least 1.")
    updates = math.ceil(prompts / mini_batch_prompts)
    draft.set("train.updates_per_step", updates, size_flag)
    if prompts % mini_batch_prompts:
        draft.note_difference(
            size_flag,
            f"{mini_batch_prompts} does not divide the {prompts} prompts of a step, so they are divided evenly into "
            f"{updates} mini-batch(es).",
        )
    if flags.get("actor.ppo_epochs", 1) != 1:
        draft.note_difference("actor.ppo_epochs", "Each sample is trained on once.")


def translate_advantage(draft: Draft) -> None:
    """Translate the advantage estimator."""
    estimator_flag = "algorithm.adv_estimator"
    if estimator_flag not in draft.flags:
        draft.note_difference(
            estimator_flag, "It is not set, so this is verl's default, `gae`. Set it if a config file of the job does."
        )
    advantage = draft.choose(estimator_flag, _ADVANTAGES, default="gae")
    if advantage == "grpo" and not draft.flags.get(_NORMALIZE_BY_STD, True):
        advantage = "dr_grpo"
    draft.set("algorithm.advantage", advantage, estimator_flag, _NORMALIZE_BY_STD)
    if advantage == "gdpo":
        _translate_gdpo(draft)


def _translate_gdpo(draft: Draft) -> None:
    flags = draft.flags
    names_flag = "algorithm.gdpo_reward_keys"
    weights_flag = "algorithm.gdpo_reward_weights"
    names: list[Any] = flags.get(names_flag, [])
    weights = flags.get(weights_flag, [1.0] * len(names))
    if not names or len(weights) != len(names):
        raise UserError(f"GDPO needs {names_flag}, and either as many {weights_flag} or none.")
    parts = {str(name): weight for name, weight in zip(names, weights, strict=True)}
    draft.update("algorithm.options", {"parts": parts}, names_flag, weights_flag)
    if not flags.get(_NORMALIZE_BY_STD, True):
        draft.note_difference(_NORMALIZE_BY_STD, "GDPO always divides each reward by its standard deviation here.")


def translate_policy_loss(draft: Draft) -> None:
    """Translate the policy loss, with its clipping, its aggregation and the entropy bonus."""
    flags = draft.flags
    loss = draft.choose(_LOSS_MODE, _LOSSES, default="vanilla")
    draft.set("algorithm.loss", loss, _LOSS_MODE)
    _translate_clipping(draft, loss)
    if loss == "sapo":
        taus = {"tau_pos": flags.get("actor.tau_pos", 1.0), "tau_neg": flags.get("actor.tau_neg", 1.05)}
        draft.update("algorithm.options", taus, "actor.tau_pos", "actor.tau_neg")

    token_level_flag = "actor.use_token_level_loss"  # The first DAPO scripts have this in place of loss_agg_mode.
    if loss in ("gspo", "sapo", "gmpo"):
        draft.set("algorithm.aggregation", "seq-mean-token-mean", _LOSS_MODE)
        draft.drop(f"{loss.upper()} is aggregated as seq-mean-token-mean.", "actor.loss_agg_mode")
    elif token_level_flag in flags:
        aggregation = "token-mean" if flags.get(token_level_flag, True) else "seq-mean-token-mean"
        draft.set("algorithm.aggregation", aggregation, token_level_flag)
    else:
        draft.copy("algorithm.aggregation", "actor.loss_agg_mode", default="token-mean")
    draft.copy_if_set("algorithm.norm_length", "actor.loss_scale_factor", int)
    draft.copy("algorithm.entropy_coef", "actor.entropy_coeff", default=0.0)


def _translate_clipping(draft: Draft, loss: str) -> None:
    flags = draft.flags
    for side in ("low", "high"):
        side_flag = f"actor.clip_ratio_{side}"
        is_null = side_flag in flags.written and side_flag not in flags
        draft.copy(f"algorithm.clip_{side}", "actor.clip_ratio" if is_null else side_flag, default=0.2)
    if "actor.clip_ratio" in draft.remaining_flags():
        draft.drop("verl reads it only if clip_ratio_low or clip_ratio_high is null.", "actor.clip_ratio")

    cap_flag = "actor.clip_ratio_c"
    if loss == "clip":
        draft.copy("algorithm.dual_clip", cap_flag, default=3.0)
    elif loss.startswith("dppo"):
        draft.update("algorithm.options", {"max_ratio": flags.get(cap_flag, 3.0)}, cap_flag)
    else:
        draft.set("algorithm.dual_clip", None, _LOSS_MODE)
        draft.drop(f"verl's {loss} has no dual clip.", cap_flag)


def translate_kl(draft: Draft) -> None:
    """Translate the KL loss, and point out a KL penalty in the reward, which has no equivalent."""
    flags = draft.flags
    enable_flag = "actor.use_kl_loss"
    coef_flag = "actor.kl_loss_coef"
    type_flag = "actor.kl_loss_type"
    if flags.get(enable_flag, False):
        draft.set("algorithm.kl_coef", flags.get(coef_flag, 0.001), enable_flag, coef_flag)
        draft.set("algorithm.kl_estimator", draft.choose(type_flag, _KL_ESTIMATORS, default="low_var_kl"), type_flag)
        draft.copy_if_set("train.offload_reference", "ref.param_offload", bool)
    else:
        draft.set("algorithm.kl_coef", 0.0, enable_flag)
        draft.drop(
            "verl applies a KL loss only with actor.use_kl_loss=True, so this job has none.", coef_flag, type_flag
        )
        draft.drop("Without a KL loss there is no reference model.", *flags.with_prefix("ref."))

    penalty_flags = ["algorithm.use_kl_in_reward", "algorithm.kl_penalty", *flags.with_prefix("algorithm.kl_ctrl.")]
    if flags.get("algorithm.use_kl_in_reward", False) and flags.get("algorithm.kl_ctrl.kl_coef", 0.001):
        for flag in penalty_flags:
            if flag in flags:
                draft.note_difference(
                    flag, "No KL penalty is subtracted from the reward. The closest is the KL loss, algorithm.kl_coef."
                )
    else:
        draft.drop("verl penalises the reward only with algorithm.use_kl_in_reward=True and a kl_coef.", *penalty_flags)


def translate_correction(draft: Draft) -> None:
    """Translate the importance sampling that corrects for the mismatch between the engine and the trainer."""
    flags = draft.flags
    bypass_flag = "algorithm.rollout_correction.bypass_mode"
    loss_type_flag = "algorithm.rollout_correction.loss_type"
    level_flag = "algorithm.rollout_correction.rollout_is"
    threshold_flag = "algorithm.rollout_correction.rollout_is_threshold"
    rejection_flag = "algorithm.rollout_correction.rollout_rs"
    cap_flag = "actor.tis_imp_ratio_cap"  # Older releases of verl have only this.

    bypasses = flags.get(bypass_flag, False)
    if bypasses:
        draft.set("algorithm.old_policy", "rollout", bypass_flag, loss_type_flag)
        draft.drop(
            "With the engine as the old policy, the ratio is the correction.", level_flag, threshold_flag, cap_flag
        )
        if flags.get(loss_type_flag, "ppo_clip") != "ppo_clip":
            draft.note_difference(loss_type_flag, "The loss is algorithm.loss. `cispo` is the closest to this one.")
        if flags.get(_LOSS_MODE, "vanilla") != "vanilla":
            draft.note_difference(_LOSS_MODE, "It is kept here, while verl's bypass_mode may replace it by loss_type.")
    elif level_flag in flags:
        draft.set("algorithm.correction", "truncate", level_flag)
        draft.copy("algorithm.correction_level", level_flag, default="token")
        draft.copy("algorithm.correction_high", threshold_flag, default=2.0)
    elif flags.get(cap_flag, -1.0) > 0:
        draft.set("algorithm.correction", "truncate", cap_flag)
        draft.copy("algorithm.correction_high", cap_flag, default=2.0)
    else:
        draft.drop(
            "The job does not correct for the mismatch between engine and trainer.",
            level_flag,
            threshold_flag,
            cap_flag,
        )

    if not bypasses:
        draft.drop("The old log-probs come from the trainer here too.", bypass_flag, loss_type_flag)
    if level_flag in flags and flags.get(_LOSS_MODE, "") == "geo_mean":
        draft.note_difference(
            level_flag, "Each token has its own weight here. verl's GMPO uses the geometric mean over the sequence."
        )
    if rejection_flag in flags:
        draft.note_difference(rejection_flag, "No sample is rejected. The closest is algorithm.correction=mask.")


def translate_dynamic_sampling(draft: Draft) -> None:
    """Translate DAPO's dynamic sampling, which verl calls `filter_groups`."""
    flags = draft.flags
    enable_flag = "algorithm.filter_groups.enable"
    if not flags.get(enable_flag, False):
        draft.drop("The job does not filter groups.", *flags.with_prefix("algorithm.filter_groups."))
        return
    draft.set("algorithm.dynamic_sampling", True, enable_flag)

    rounds_flag = "algorithm.filter_groups.max_num_gen_batches"
    verl_rounds = flags.get(rounds_flag, 0)
    # One of our rounds samples at most one step's prompts, and one of verl's may sample several times as many.
    step_prompts = max(1, flags.get("data.train_batch_size", 1024))
    round_prompts = flags.get("data.gen_batch_size", 0) or step_prompts
    if verl_rounds > 0:
        rounds = math.ceil(verl_rounds * (round_prompts / step_prompts))
    else:
        rounds = _UNLIMITED_ROUNDS
        draft.note_difference(
            rounds_flag, f"verl samples without a limit. Here a step trains on what it has after {rounds} rounds."
        )
    draft.set("algorithm.max_sampling_rounds", rounds, rounds_flag, "data.gen_batch_size")

    metric_flag = "algorithm.filter_groups.metric"
    if flags.get(metric_flag, "acc") == "acc":
        draft.drop("Groups are compared by `acc` here too.", metric_flag)
    else:
        draft.note_difference(
            metric_flag, "Groups are compared by `acc` if the reward reports it, and otherwise by the reward."
        )


def translate_overlong_penalty(draft: Draft) -> None:
    """Translate DAPO's length penalty."""
    flags = draft.flags
    enable_flag = "overlong_buffer.enable"
    length_flag = "overlong_buffer.len"
    if flags.get(enable_flag, False) and flags.get("reward_manager", "dapo") == "dapo":
        draft.set("algorithm.overlong_buffer", flags.get(length_flag, 0), enable_flag, length_flag)
        draft.copy("algorithm.overlong_factor", "overlong_buffer.penalty_factor", default=0.0)
    else:
        draft.drop(
            "verl applies it only with `enable` and the `dapo` reward manager.", *flags.with_prefix("overlong_buffer.")
        )


def translate_optimizer(draft: Draft) -> None:
    """Translate AdamW's settings and the learning rate schedule."""
    flags = draft.flags
    lr = draft.copy("optimizer.lr", "actor.optim.lr", default=1e-6)
    draft.copy("optimizer.betas", "actor.optim.betas", default=[0.9, 0.999])
    draft.copy("optimizer.weight_decay", "actor.optim.weight_decay", default=0.01)
    draft.copy("optimizer.clip_grad", "actor.grad_clip", default=1.0)
    offload_flags = [flag for flag in ("actor.optimizer_offload", "actor.optimizer_cpu_offload") if flag in flags]
    if offload_flags:
        draft.set("optimizer.offload", any(flags.get(flag, False) for flag in offload_flags), *offload_flags)

    draft.copy("optimizer.schedule", "actor.optim.lr_scheduler_type", default="constant")
    min_ratio_flag = "actor.optim.min_lr_ratio"
    if min_ratio_flag in flags:
        draft.set("optimizer.min_lr", lr * flags.get(min_ratio_flag, 0.0), min_ratio_flag)
    draft.copy_if_set("optimizer.min_lr", "actor.optim.min_lr", float)
    _translate_warmup(draft)


def _translate_warmup(draft: Draft) -> None:
    flags = draft.flags
    steps_flag = "actor.optim.lr_warmup_steps"
    ratio_flag = "actor.optim.lr_warmup_steps_ratio"
    total_flag = "trainer.total_training_steps"
    if flags.get(steps_flag, -1) > 0:
        draft.copy("optimizer.warmup_steps", steps_flag, default=0)
        draft.drop("lr_warmup_steps overrides it.", ratio_flag)
        return
    ratio = flags.get(ratio_flag, 0.0)
    if ratio and total_flag not in flags:
        draft.note_difference(
            ratio_flag, f"The number of steps depends on the data. Set optimizer.warmup_steps to {ratio:g} of it."
        )
    else:
        draft.set("optimizer.warmup_steps", int(ratio * flags.get(total_flag, 0)), steps_flag, ratio_flag)
