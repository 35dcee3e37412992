"""Measure what the rules of the diagnosis ask about: which metrics moved, and by more than their noise."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from megatron_rl.monitor.curves import AGENT_REWARD, Curves, Series, format_number, late_mean, window_size
from megatron_rl.monitor.diagnosis.groups import GroupSummary

MIN_STEPS = 20
"""With fewer steps, only a drastic change can be told from noise."""
_MIN_WINDOW = 3
"""A trend compares means over at least this many steps."""
_SATURATED_PROGRESS = 0.8


class Trend:
    """How a metric moved from the first eighth of its steps to the last."""

    def __init__(self, series: Series) -> None:
        steps = list(series)
        values = list(series.values())
        size = max(_MIN_WINDOW, window_size(series))
        self.is_long = len(values) >= MIN_STEPS
        self.first = values[0]
        self.start = fmean(values[:size])
        self.end = fmean(values[-size:])

        # The windows start a quarter of their size apart, and go by the step in their middle.
        starts = range(0, len(values) - size + 1, math.ceil(size / 4))
        means = {steps[start + size // 2]: fmean(values[start : start + size]) for start in starts}
        self.peak_step = max(means, key=lambda step: means[step])
        self.peak = means[self.peak_step]
        self._range = self.peak - min(means.values())

        # Three standard errors of the difference between two windows' means. It is estimated from neighboring steps,
        # so that the trend itself does not count as noise.
        changes = [after - before for before, after in itertools.pairwise(values)]
        mean_change = fmean(changes)
        variance = math.fsum((change - mean_change) ** 2 for change in changes) / (len(changes) - 1)
        self.noise = max(3 * math.sqrt(variance / size), 1e-9)

    @property
    def rose(self) -> bool:
        return self.end - self.start > self.noise

    @property
    def fell(self) -> bool:
        return self.start - self.end > self.noise

    @property
    def fell_from_peak(self) -> bool:
        """Whether it lost a third of its range. The peak is the highest of many windows, so the bar is higher."""
        return self.peak - self.end > max(1.5 * self.noise, self._range / 3)

    def __str__(self) -> str:
        return f"from {format_number(self.start)} to {format_number(self.end)}"


@dataclass(frozen=True)
class Evidence:
    """What is known about a run.

    Attributes:
        curves: Its metrics so far.
        groups: What the samples of its latest step show.
        config: Its config as nested dicts. Another release may have written it, so any key may be missing.
        step_metrics: The metrics of the step that just ended, during a run. They then count as the latest ones.
    """

    curves: Curves
    groups: GroupSummary
    config: Mapping[str, Any] = field(default_factory=dict)
    step_metrics: Mapping[str, float | None] | None = None

    def trend(self, name: str) -> Trend | None:
        """Return a metric's trend, or None if it has too few steps for two windows."""
        series = self.while_policy_trains(name)
        return Trend(series) if len(series) >= 2 * _MIN_WINDOW else None

    def while_policy_trains(self, name: str) -> Series:
        """Return a metric's values without those of a critic's warm-up, in which the policy is not meant to change."""
        series = self.curves.get(name, {})
        warmup_steps = self._setting("critic", "warmup_steps")
        if "critic_loss" not in self.curves or not isinstance(warmup_steps, int):
            return series
        return {step: value for step, value in series.items() if step > warmup_steps}

    def latest(self, name: str) -> float:
        """Return a metric's value in the latest steps. A step that does not log it counts as 0."""
        if self.step_metrics is not None:
            return self.step_metrics.get(name) or 0
        series = self.curves.get(name)
        if not series:
            return 0
        return late_mean({step: series.get(step, 0) for step in self.steps or series})

    def coefficient(self, name: str) -> float:
        """Return a weight in the config's `algorithm` section, or 0 if it has none."""
        value = self._setting("algorithm", name)
        return value if isinstance(value, (int, float)) and 0 < value < 1e100 else 0

    def _setting(self, section_name: str, key: str) -> object:
        section = self.config.get(section_name)
        return section.get(key) if isinstance(section, Mapping) else None

    @cached_property
    def steps(self) -> list[int]:
        """The training steps that have metrics."""
        return sorted({step for name, series in self.curves.items() if not name.startswith("eval/") for step in series})

    @property
    def has_teacher(self) -> bool:
        return "teacher_kl" in self.curves

    @property
    def is_pure_distillation(self) -> bool:
        """Whether the run learns only from a teacher, and computes no advantages from rewards."""
        return self.has_teacher and "zero_advantage_frac" not in self.curves

    @cached_property
    def reward(self) -> Trend | None:
        """The reward's trend. Replayed rewards have none, since training cannot change them."""
        if self._setting("rollout", "engine") == "replay" or self.agents_have_own_rewards:
            return None
        return self.trend("reward_mean")

    @cached_property
    def agents_have_own_rewards(self) -> bool:
        """Whether the agents' rewards differ. They may then be opponents, whose mean reward shows no progress."""
        of_agents = [series for name, series in self.curves.items() if AGENT_REWARD.fullmatch(name)]
        return any(series != of_agents[0] for series in of_agents)

    @cached_property
    def entropy(self) -> Trend | None:
        """The entropy's trend, in a run that learns from rewards. In distillation it follows the teacher's."""
        return self.trend("entropy") if self.reward and not self.is_pure_distillation else None

    @property
    def reward_rose(self) -> bool:
        """Whether the reward rose, and has kept most of its gain."""
        return self.reward is not None and self.reward.rose and not self.reward.fell_from_peak

    @property
    def reward_is_flat(self) -> bool:
        """Whether a reward that is trained on has had the time to move, and has not."""
        # Dynamic sampling and curricula keep the reward level while the model improves.
        if self.reward is None or self.is_pure_distillation or self.held_out_rose:
            return False
        return self.reward.is_long and not self.reward.rose and not self.reward.fell_from_peak

    @cached_property
    def reward_progress(self) -> float:
        """How far the mean reward has come from its start (0) to what a step's best responses ever earned (1)."""
        best = self.trend("reward_max")
        if best is None or self.reward is None or best.peak <= self.reward.start:
            return 0
        return (self.reward.end - self.reward.start) / (best.peak - self.reward.start)

    @property
    def reward_is_saturated(self) -> bool:
        """Whether the reward rose until the usual response earns about as much as the best ones."""
        return self.reward_rose and self.reward_progress >= _SATURATED_PROGRESS

    @property
    def entropy_collapsed(self) -> bool:
        """Whether the entropy lost four fifths. While the reward rises, that counts only below 0.1 nats."""
        if self.entropy is None or self.initial_entropy < 0.01:  # There was nothing to lose.
            return False
        return self.entropy.end < self.initial_entropy / 5 and (self.entropy.end < 0.1 or not self.reward_rose)

    @property
    def initial_entropy(self) -> float:
        """The entropy before training. A fast collapse already lowers the mean of the first steps."""
        return max(self.entropy.first, self.entropy.start) if self.entropy else 0

    @property
    def entropy_climbs(self) -> bool:
        if self.entropy is None:
            return False
        return self.entropy.is_long and self.entropy.end > max(2 * self.entropy.start, self.entropy.start + 1)

    @cached_property
    def training_accuracy(self) -> Trend | None:
        """The trend of the reward part that says whether a training episode is correct."""
        from megatron_rl.records import CORRECTNESS  # It loads NumPy, and every command imports this module.

        for name in CORRECTNESS:
            series = self.curves.get(f"reward/{name}")
            if series and max(series.values()) <= 1:
                return self.trend(f"reward/{name}")
        return None

    @cached_property
    def held_out_accuracy(self) -> Series:
        """The comparable evaluations. One on another number of prompts, before a resume, measured something else."""
        accuracy = self.curves.get("eval/accuracy", {})
        num_prompts = self.curves.get("eval/prompts", {})
        latest_num_prompts = num_prompts.get(max(accuracy, default=0))
        return {step: value for step, value in accuracy.items() if num_prompts.get(step) == latest_num_prompts}

    def recent_held_out(self, name: str) -> float | None:
        """Return a score of the latest evaluation, if that was in the last eighth of the run."""
        scores = self.curves.get(f"eval/{name}", {})
        step = max(scores, default=0)
        last_step = max(self.curves.get("reward_mean", {}), default=0)
        return scores[step] if step > 0 and step >= 7 / 8 * last_step else None

    @property
    def recent_accuracy(self) -> float | None:
        """The accuracy of late. That of training counts first, since it is on the episodes that were rewarded."""
        return self.training_accuracy.end if self.training_accuracy else self.recent_held_out("accuracy")

    @property
    def held_out_share_of_gain(self) -> float | None:
        """Where the held-out reward is, between the training reward at the start (0) and of late (1)."""
        held_out = self.recent_held_out("reward_mean")
        if held_out is None or self.reward is None or not self.reward_rose:
            return None
        return (held_out - self.reward.start) / (self.reward.end - self.reward.start)

    @property
    def held_out_rose(self) -> bool:
        steps = self.held_out_accuracy
        return len(steps) > 1 and self.held_out_is_above(max(steps), min(steps))

    @property
    def held_out_best_step(self) -> int:
        """The step of the highest held-out accuracy. There must be an evaluation."""
        accuracy = self.held_out_accuracy
        return max(accuracy, key=lambda step: accuracy[step])

    @property
    def held_out_fell(self) -> bool:
        """Whether the last held-out accuracy is clearly below the highest one."""
        steps = self.held_out_accuracy
        return len(steps) > 1 and self.held_out_is_above(self.held_out_best_step, max(steps))

    def held_out_kept_its_gain(self, *, after_step: int) -> bool:
        """Return whether held-out accuracy rose, and an evaluation since that step finds it about at its best."""
        return self.held_out_rose and not self.held_out_fell and max(self.held_out_accuracy) >= after_step

    def held_out_is_above(self, step: int, other_step: int) -> bool:
        """Return whether the first accuracy is the higher one, and each lies outside the other's 95% interval."""
        accuracy = self.held_out_accuracy
        lower_bound = self.curves.get("eval/accuracy_low", {}).get(step, accuracy[step])
        upper_bound = self.curves.get("eval/accuracy_high", {}).get(other_step, accuracy[other_step])
        return accuracy[step] > upper_bound and accuracy[other_step] < lower_bound
