"""The rules of the diagnosis, in the order of their rank.

To add one, write a function that takes the `Evidence` and yields `Finding`s, and list it in `RULES`. A finding can
explain only those of later rules.
"""

from collections.abc import Callable, Iterator
from statistics import median

from megatron_rl.monitor.curves import early_mean, format_number, late_mean
from megatron_rl.monitor.diagnosis.evidence import MIN_STEPS, Evidence
from megatron_rl.monitor.diagnosis.findings import Advice, Finding
from megatron_rl.monitor.diagnosis.groups import NO_ADVANTAGE

RUINOUS_TOPICS = frozenset({"hacked", "high_rate", "entropy"})
"""The problems after which a group's responses are all alike, whatever the data and the limits."""

_NO_PROGRESS = frozenset({"flat_reward", "teacher_kl"})
"""The topics that follow from anything that keeps the model from learning."""
_NO_SIGNAL = _NO_PROGRESS | {"no_advantage"}
"""Those that follow if the rewards say nothing."""
_DEGENERATE_POLICY = _NO_SIGNAL | {"entropy", "truncated", "reward", "held_out", "gradient_spikes", "not_finite"}
"""Those that follow if training has ruined the policy."""

_LOWER_RATE = Advice("Lower optimizer.lr.", lowers="learning rate")
_RESTART_WITH_LOWER_RATE = Advice(
    "Lower optimizer.lr, to a tenth at first, and start again from weights that were still good.",
    lowers="learning rate",
)
_READ_BEST_SAMPLES = Advice("Read the samples with the highest rewards.")

_NEAR_ZERO_ACCURACY = 0.05
_DOMINANT_COEFFICIENT = 0.5
"""Advantages are about 1 in size, so a loss term of this weight competes with them."""
_PHASE_NAMES = {
    "time_rollout": "sampling",
    "time_train": "training",
    "time_critic": "the critic",
    "time_sync": "the weight sync",
}


def _zero_rate(run: Evidence) -> Iterator[Finding]:
    rates = run.while_policy_trains("lr")
    # The rate's own warm-up may start at 0.
    if len(rates) > 1 and not any(rates.values()):
        advice = (Advice("Set optimizer.lr.", raises="learning rate"),)
        yield Finding("zero_rate", "problem", "The learning rate is 0", "No weight changes.", advice, _NO_PROGRESS)


def _hacked_reward(run: Evidence) -> Iterator[Finding]:
    """Find a reward that has reached its top although the responses are wrong."""
    accuracy = run.recent_accuracy
    if accuracy is None or not run.reward_is_saturated:
        return
    if run.training_accuracy:
        stays_wrong = accuracy < _NEAR_ZERO_ACCURACY or (accuracy < 0.5 and not run.training_accuracy.rose)
    else:
        # Wrong held-out responses show a flaw of the reward only if they earn as much as those of training.
        stays_wrong = accuracy < _NEAR_ZERO_ACCURACY and (run.held_out_share_of_gain or 0) >= 0.9
    if stays_wrong:
        observation = (
            f"The reward went {run.reward}, about the most that it gives, while accuracy is {accuracy:.0%}. So it "
            "pays for something other than a right answer."
        )
        fix = Advice("Change `rewards` so that those earn less than right ones, and start again.")
        explains = _DEGENERATE_POLICY | {"saturated", "memorized"}
        yield Finding("hacked", "problem", "The reward is hacked", observation, (_READ_BEST_SAMPLES, fix), explains)


def _memorized_data(run: Evidence) -> Iterator[Finding]:
    """Find a training set that is learned without a gain on the held-out one."""
    share = run.held_out_share_of_gain
    if run.reward is None or share is None or share > 0.25 or not run.reward_is_saturated:
        return
    held_out = run.curves["eval/reward_mean"]
    first = held_out[min(held_out)]
    last = held_out[max(held_out)]
    if last - first > 0.25 * (run.reward.end - run.reward.start):  # The held-out set is only harder.
        return
    yield Finding(
        "memorized",
        "problem",
        "The gain does not carry over to held-out data",
        f"The training reward went {run.reward}, and the held-out reward from {format_number(first)} to "
        f"{format_number(last)}. The model has memorized data.train, or data.eval asks for something else.",
        (Advice("Use more rows in data.train, and rows that are like those of data.eval."),),
        frozenset({"saturated", "entropy", "no_advantage", "reward", "held_out"}),
        is_tentative=True,
    )


def _high_rate(run: Evidence) -> Iterator[Finding]:
    observation = _harm_after_raised_rate(run) or _early_collapse(run) or _diverged_loss(run)
    if observation and not any(_zero_rate(run)):
        title = "The learning rate is too high"
        explains = _DEGENERATE_POLICY | {"logprob_gap", "held_out_loss"}
        yield Finding("high_rate", "problem", title, observation, (_RESTART_WITH_LOWER_RATE,), explains)


def _harm_after_raised_rate(run: Evidence) -> str | None:
    rates = run.curves.get("lr", {})
    if run.reward is None or not run.reward.is_long or not run.reward.fell_from_peak:
        return None
    earlier_rate = rates.get(run.reward.peak_step)
    if not earlier_rate or late_mean(rates) < 3 * earlier_rate:
        return None
    return (
        f"The reward fell from {format_number(run.reward.peak)} to {format_number(run.reward.end)} when the rate went "
        f"from {format_number(earlier_rate)} to {format_number(late_mean(rates))}."
    )


def _early_collapse(run: Evidence) -> str | None:
    if run.entropy is None or not run.entropy_collapsed:
        return None
    # A policy that learns fast loses entropy fast too.
    if run.reward_progress > 0.5 or run.held_out_rose:
        return None
    entropies = list(run.curves["entropy"].values())
    low = max(run.initial_entropy / 5, min(entropies))
    steps_to_collapse = [value <= low for value in entropies].index(True)
    may_still_learn = not run.entropy.is_long and (run.reward_rose or run.reward_progress > 0.25)
    if steps_to_collapse > MIN_STEPS or may_still_learn:
        return None
    return (
        f"Entropy lost four fifths of its {format_number(run.initial_entropy)} within {steps_to_collapse} step(s), "
        f"before the task was learned. It is {format_number(run.entropy.end)} now, and the reward went {run.reward}."
    )


def _diverged_loss(run: Evidence) -> str | None:
    """Find a loss that rises, in training on fixed data. A policy-gradient loss says nothing about progress."""
    loss = run.trend("loss")
    if loss is None or not loss.is_long or "zero_advantage_frac" in run.curves or run.has_teacher:
        return None
    initial = min(loss.first, loss.start)
    # A loss that has diverged is so noisy that a fivefold rise must count by itself.
    threshold = min(5 * initial, max(1.5 * initial, initial + loss.noise))
    if "reward_mean" in run.curves or initial <= 0 or loss.end < threshold:
        return None
    return f"The training loss rose from {format_number(initial)} to {format_number(loss.end)}."


def _failing_episodes(run: Evidence) -> Iterator[Finding]:
    crashed = run.latest("crashed_frac")
    if crashed > 0.5:
        advice = NO_ADVANTAGE["crashed"].advice
        observation = f"{crashed:.0%} of the episodes crashed."
        yield Finding("crashed", "problem", "Most episodes crash", observation, advice, _NO_SIGNAL | {"unscored"})

    unscored = run.latest("unscored_frac")
    if unscored > 0.2 and not run.is_pure_distillation:
        observation = (
            f"{unscored:.0%} of the responses have no score, since a reward returned None or their agent crashed "
            "before any reply, and are not trained on."
        )
        advice = NO_ADVANTAGE["unscored"].advice
        explains = _NO_SIGNAL if unscored > 0.5 else frozenset()
        yield Finding("unscored", "problem", "Many responses have no score", observation, advice, explains)

    tool_errors = run.latest("tool_error_frac")
    if tool_errors > 0.5:
        observation = f"{tool_errors:.0%} of the tool calls were malformed, failed or ran out of time."
        advice = (
            Advice("Read their results in rollouts/: the tool may be broken."),
            Advice("If it is not, the model may need `sft` on examples of calls."),
        )
        yield Finding("tool_errors", "problem", "Most tool calls fail", observation, advice, _NO_SIGNAL)


def _non_finite_gradients(run: Evidence) -> Iterator[Finding]:
    """Find a run that is still skipping most of its updates."""
    if run.latest("skipped_updates") > 0.5:
        yield from _skipped_updates(run, explains=_NO_PROGRESS | {"gradient_spikes"})


def _earlier_non_finite_gradients(run: Evidence) -> Iterator[Finding]:
    if run.latest("skipped_updates") <= 0.5:
        yield from _skipped_updates(run, explains=frozenset())


def _skipped_updates(run: Evidence, *, explains: frozenset[str]) -> Iterator[Finding]:
    steps = [step for step, count in run.curves.get("skipped_updates", {}).items() if count]
    if steps:
        observation = f"Updates were skipped in {len(steps)} step(s), from step {steps[0]} on."
        advice = (Advice("Run `doctor`."), _LOWER_RATE)
        title = "Some gradients were not finite"
        # The trainer has warned of each one, so the console need not do so during the run.
        yield Finding("not_finite", "problem", title, observation, advice, explains, is_tentative=True)


def _logprob_gap(run: Evidence) -> Iterator[Finding]:
    gap = run.curves.get("logprob_gap")
    if not gap:
        return
    start = early_mean(gap)
    end = late_mean(gap)
    is_large = end > 0.1
    has_grown = end > max(0.04, 3 * start)
    if is_large or has_grown:
        yield Finding(
            "logprob_gap",
            "problem",
            "The engine and the trainer disagree",
            f"Their log-probs differ by {format_number(end)} on average, against {format_number(start)} at first.",
            (
                Advice("Set algorithm.correction=truncate, or lower rollout.max_staleness."),
                Advice("For a MoE model, set train.replay_routes=true."),
            ),
            _NO_PROGRESS | {"reward"} if not run.reward_rose else frozenset(),
            is_tentative=True,  # The mismatch check has its own warnings during a run.
        )


def _dominant_loss_term(run: Evidence) -> Iterator[Finding]:
    """Find an entropy bonus or a KL loss that outweighs the rewards."""
    entropy_coef = run.coefficient("entropy_coef")
    keeps_random = run.reward_is_flat and entropy_coef >= _DOMINANT_COEFFICIENT and not run.entropy_collapsed
    if keeps_random or (entropy_coef and run.entropy_climbs):
        observation = f"algorithm.entropy_coef is {format_number(entropy_coef)}, and the reward went {run.reward}."
        if run.entropy:
            observation += f" Entropy went {run.entropy}."
        advice = (Advice("Lower algorithm.entropy_coef.", lowers="exploration"),)
        explains = _NO_SIGNAL | {"entropy", "truncated"} | (set() if run.reward_rose else {"reward"})
        yield Finding("entropy_bonus", "problem", "The entropy bonus is too strong", observation, advice, explains)

    kl_coef = run.coefficient("kl_coef")
    if run.reward_is_flat and kl_coef >= _DOMINANT_COEFFICIENT:
        yield Finding(
            "kl_loss",
            "problem",
            "The KL loss is too strong",
            f"algorithm.kl_coef is {format_number(kl_coef)}, which holds the model at the reference. The reward went "
            f"{run.reward}.",
            (Advice("Lower algorithm.kl_coef.", lowers="KL loss"),),
            _NO_PROGRESS,
            is_tentative=True,
        )


def _saturated_reward(run: Evidence) -> Iterator[Finding]:
    """Find a run that has learned what its reward can teach. Its groups and its entropy then look like a collapse."""
    if not run.reward_is_saturated or not (run.entropy_collapsed or run.latest("zero_advantage_frac") > 0.5):
        return
    if (run.recent_accuracy or 0) >= 0.5:
        advice = Advice("To learn more, use harder data.train.", raises="difficulty")
    else:
        advice = Advice("No recent accuracy confirms that the responses are right, so read some in rollouts/.")
    observation = f"The reward went {run.reward}, about the most that it gives."
    explains = frozenset({"entropy", "no_advantage"})
    yield Finding("saturated", "note", "The reward has little left to teach", observation, (advice,), explains)


def _costly_truncation(run: Evidence) -> Iterator[Finding]:
    """Find truncated responses that earn nothing."""
    if not run.groups.truncated_are_ranked:
        yield from _mostly_truncated(run, explains=_NO_SIGNAL)


def _rewarded_truncation(run: Evidence) -> Iterator[Finding]:
    """Find truncated responses that still teach something, and so are no reason for a flat reward."""
    truncated = run.trend("truncated_frac")
    is_learning_to_stop = run.reward_rose and truncated is not None and truncated.fell
    if run.groups.truncated_are_ranked and not is_learning_to_stop:
        yield from _mostly_truncated(run, explains=frozenset())


def _mostly_truncated(run: Evidence, *, explains: frozenset[str]) -> Iterator[Finding]:
    truncated = run.latest("truncated_frac")
    # A teacher gives every token something to learn, wherever a response ends.
    only_imitates = run.has_teacher and "reward_mean" not in run.curves
    if truncated > 0.5 and not only_imitates:
        limit, advice = run.groups.truncation
        observation = f"{truncated:.0%} of the responses were truncated. {limit}"
        yield Finding("truncated", "problem", "Most responses are cut off", observation, advice, explains)


def _growing_truncation(run: Evidence) -> Iterator[Finding]:
    truncated = run.trend("truncated_frac")
    if truncated and truncated.rose and max(0.15, 2 * truncated.start) < truncated.end:
        if run.latest("truncated_frac") > 0.5:  # `_mostly_truncated` reports that.
            return
        observation = f"Truncation went from {truncated.start:.0%} to {truncated.end:.0%}."
        advice = Advice("Raise rollout.max_new_tokens, or penalize length with algorithm.overlong_buffer.")
        title = "Responses are growing into the limit"
        yield Finding("truncated", "problem", title, observation, (advice,), is_tentative=True)


def _entropy(run: Evidence) -> Iterator[Finding]:
    if run.entropy is None or not run.entropy.is_long:
        return
    follows = _NO_SIGNAL | {"truncated"} | (set() if run.reward_rose else {"reward"})
    if run.entropy_collapsed:
        explore = Advice("You can also raise algorithm.clip_high or algorithm.entropy_coef.", raises="exploration")
        observation = f"It went {run.entropy}, so a group's responses hardly differ."
        yield Finding("entropy", "problem", "Entropy has collapsed", observation, (_LOWER_RATE, explore), follows)
    elif run.entropy_climbs:
        observation = f"It went {run.entropy}, which often ends in gibberish."
        yield Finding("entropy", "problem", "Entropy is climbing", observation, (_LOWER_RATE,), follows)


def _no_advantage(run: Evidence) -> Iterator[Finding]:
    share = run.latest("zero_advantage_frac")
    if share <= 0.5 or run.has_teacher:
        return
    reason = run.groups.no_advantage_cause
    why, advice = NO_ADVANTAGE[reason]
    if reason == "truncated":
        advice = run.groups.truncation.advice
    observation = f"{share:.0%} of the groups have no advantage: their responses got the same reward. {why}"
    if (reason == "right" and run.reward_rose) or (reason in ("right", "decided") and run.held_out_rose):
        # This is where a run that has learned its tasks ends up.
        yield Finding("no_advantage", "note", "Most tasks are learned", observation, advice)
    else:
        yield Finding("no_advantage", "problem", "Most groups teach nothing", observation, advice, _NO_PROGRESS)


def _reward_without_accuracy(run: Evidence) -> Iterator[Finding]:
    """Find a reward that rises for another reason than correctness. It may yet lead there, as partial credit does."""
    if run.reward is None or not run.reward.is_long or not run.reward_rose:
        return
    accuracy = run.recent_accuracy
    if accuracy is None or run.held_out_rose:
        return
    if run.training_accuracy and not run.training_accuracy.rose and accuracy < 0.9:
        observation = f"The reward went {run.reward}, and the training episodes' accuracy {run.training_accuracy}."
    elif accuracy < _NEAR_ZERO_ACCURACY and not run.training_accuracy:
        observation = f"The reward went {run.reward}, while held-out accuracy is {accuracy:.0%}."
    else:
        return
    advice = (_READ_BEST_SAMPLES, Advice("If they are no closer to a right answer, change `rewards`."))
    title = "The reward rises, but accuracy does not"
    yield Finding("reward", "problem", title, observation, advice, frozenset({"reward"}), is_tentative=True)


def _fallen_reward(run: Evidence) -> Iterator[Finding]:
    reward = run.reward
    if reward and reward.is_long and reward.fell_from_peak:
        yield Finding(
            "reward",
            "problem",
            "The reward has fallen",
            f"It was {format_number(reward.peak)} around step {reward.peak_step}, and is "
            f"{format_number(reward.end)} now.",
            (
                Advice("Read the latest samples."),
                Advice("Continue from an earlier checkpoint with a lower optimizer.lr.", lowers="learning rate"),
                Advice("To hold the model closer to its start, raise algorithm.kl_coef.", raises="KL loss"),
            ),
            frozenset({"held_out"}),
        )


def _held_out_accuracy(run: Evidence) -> Iterator[Finding]:
    accuracy = run.held_out_accuracy
    if len(accuracy) < 2:
        return
    first_step = min(accuracy)
    last_step = max(accuracy)

    def change_since(step: int) -> str:
        return f"It went from {accuracy[step]:.1%} at step {step} to {accuracy[last_step]:.1%} at step {last_step}"

    if run.held_out_fell:
        observation = f"{change_since(run.held_out_best_step)}."
        if run.reward_rose:
            observation += " The reward rose, so the model has learned the training set or a flaw of the reward."
        advice = (_READ_BEST_SAMPLES, Advice("Train for fewer steps, or set checkpoint.keep_best.", lowers="steps"))
        explains = frozenset({"reward"})
        yield Finding("held_out", "problem", "Held-out accuracy has fallen", observation, advice, explains)
    elif run.held_out_rose:
        observation = f"{change_since(first_step)}, beyond the 95% interval."
        yield Finding("held_out", "good", "Held-out accuracy rises", observation)
    else:
        observation = f"{change_since(first_step)}, within the 95% interval."
        yield Finding("held_out", "note", "Held-out accuracy shows no clear change", observation)


def _held_out_loss(run: Evidence) -> Iterator[Finding]:
    losses = run.curves.get("eval/loss", {})
    if len(losses) < 2:
        return
    best_step = min(losses, key=lambda step: losses[step])
    if losses[max(losses)] > losses[best_step] + 0.05 * abs(losses[best_step]):
        advice = (Advice("Train for fewer epochs.", lowers="steps"),)
        observation = f"It was lowest at step {best_step}."
        yield Finding("held_out_loss", "problem", "The held-out loss is rising", observation, advice, is_tentative=True)


def _flat_reward(run: Evidence) -> Iterator[Finding]:
    if not run.reward_is_flat:
        return
    observation = f"The reward went {run.reward}, which is within the steps' noise."
    check_rewards = Advice("Check in the samples that better responses get higher rewards.")
    train_longer = Advice("If they do, train longer, or raise rollout.prompts_per_step.", raises="steps")
    entropy = run.entropy
    has_moved = entropy is not None and abs(entropy.end - run.initial_entropy) > max(entropy.noise, 0.01 * entropy.end)
    # Gradients that overflow or spike are no sign of a rate that is too low.
    is_unstable = any(_skipped_updates(run, explains=frozenset())) or any(_gradient_spikes(run))
    if entropy and not has_moved and not is_unstable:
        title = "The learning rate is probably too low"
        observation += f" Entropy went {entropy}, so the model hardly changes."
        raise_rate = Advice("Raise optimizer.lr, threefold at first.", raises="learning rate")
        advice = (raise_rate, check_rewards, train_longer)
        yield Finding("flat_reward", "problem", title, observation, advice, is_tentative=True)
    else:
        if has_moved:
            observation += f" Entropy went {entropy}, so the model changes, but not towards a higher reward."
        title = "The reward is not rising"
        yield Finding("flat_reward", "problem", title, observation, (check_rewards, train_longer), is_tentative=True)


def _rising_reward(run: Evidence) -> Iterator[Finding]:
    if run.agents_have_own_rewards:
        observation = "The agents' rewards differ, and one's gain may be another's loss. Go by an evaluation."
        yield Finding("reward", "note", "The reward's trend is not judged", observation)
    elif "reward_mean" in run.curves and len(run.while_policy_trains("reward_mean")) < MIN_STEPS:
        yield Finding("reward", "note", "Too early to see a trend", f"The reward is judged from {MIN_STEPS} steps on.")
    elif run.reward_rose:
        yield Finding(
            "reward", "good", "The reward rises", f"It went {run.reward}, which is more than the steps' noise."
        )


def _teacher_kl(run: Evidence) -> Iterator[Finding]:
    kl = run.trend("teacher_kl")
    if kl is None or not kl.is_long:
        return
    observation = f"It went {kl}."
    if kl.end < 0.9 * kl.start:
        yield Finding("falling_teacher_kl", "good", "The KL to the teacher falls", observation)
    elif run.is_pure_distillation:  # Otherwise the rewards may rightly pull the other way.
        train_longer = Advice("Train longer.", raises="steps")
        advice = (_LOWER_RATE,) if kl.rose else (train_longer, Advice("Raise optimizer.lr.", raises="learning rate"))
        title = "The KL to the teacher is not falling"
        yield Finding("teacher_kl", "problem", title, observation, advice, is_tentative=True)


def _gradient_spikes(run: Evidence) -> Iterator[Finding]:
    norms = {step: norm for step, norm in run.curves.get("grad_norm", {}).items() if norm != 0}
    if len(norms) < MIN_STEPS:
        return
    worst_step = max(norms, key=lambda step: norms[step])
    # Gradients shrink as a task is learned, so a step is compared with its neighbors and not with the whole run.
    position = list(norms).index(worst_step)
    usual_norm = median(list(norms.values())[max(0, position - MIN_STEPS // 2) : position + MIN_STEPS // 2 + 1])
    if norms[worst_step] > 20 * usual_norm:
        # Once a task is learned, one hard batch or one rare mistake makes a spike.
        loss = run.trend("loss")
        has_learned_fixed_data = "reward_mean" not in run.curves and loss is not None and loss.fell
        is_harmless = has_learned_fixed_data or run.held_out_kept_its_gain(after_step=worst_step)
        yield Finding(
            "gradient_spikes",
            "note" if is_harmless else "problem",
            "The gradient norm has spikes",
            f"It was {format_number(norms[worst_step])} at step {worst_step}, and about {format_number(usual_norm)} "
            "in the steps around it.",
            (Advice("Keep optimizer.clip_grad on, and read that step's samples."),),
            is_tentative=True,
        )


def _step_time(run: Evidence) -> Iterator[Finding]:
    curves = run.curves
    seconds = {phase: median(curves[metric].values()) for metric, phase in _PHASE_NAMES.items() if metric in curves}
    total = sum(seconds.values())
    if len(seconds) > 1 and total > 0:
        shares = ", ".join(f"{phase} {spent / total:.0%}" for phase, spent in seconds.items())
        longest = max(seconds, key=lambda phase: seconds[phase])
        observation = f"A usual step takes {format_number(total)} s: {shares}."
        yield Finding("step_time", "note", f"A step's longest phase is {longest}", observation)


RULES: tuple[Callable[[Evidence], Iterator[Finding]], ...] = (
    # Causes that the curves point to directly.
    _zero_rate,
    _hacked_reward,
    _memorized_data,
    _high_rate,
    _failing_episodes,
    _non_finite_gradients,
    _logprob_gap,
    _dominant_loss_term,
    _saturated_reward,
    # States of the policy and of its samples, which may have one of those causes.
    _entropy,
    _costly_truncation,
    _no_advantage,
    # Outcomes, which may have any cause.
    _reward_without_accuracy,
    _fallen_reward,
    _held_out_accuracy,
    _held_out_loss,
    _flat_reward,
    _rising_reward,
    _teacher_kl,
    # What a run can have and still learn.
    _rewarded_truncation,
    _growing_truncation,
    _earlier_non_finite_gradients,
    _gradient_spikes,
    _step_time,
)
