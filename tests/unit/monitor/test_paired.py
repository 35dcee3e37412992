"""Paired differences between two models, against their formulas."""

import math

import numpy as np
import pytest
from scipy import stats

from megatron_rl.monitor import paired
from megatron_rl.records import Group, Task, Trajectory


def groups(rewards_by_row, *, data_set="", part="math", prompt=str):
    """A row's value is its episodes' rewards, or one reward. None is an episode without a score."""
    result = []
    for row, rewards in dict(rewards_by_row).items():
        episodes = [
            Trajectory(
                np.zeros(1, np.int32),
                np.ones(1, bool),
                reward=reward or 0,
                reward_parts={} if reward is None else {part: reward},
                scored=reward is not None,
            )
            for reward in (rewards if isinstance(rewards, list) else [rewards])
        ]
        task = Task(f"line {row}", [{"role": "user", "content": prompt(row)}], "answer")
        result.append(Group(f"{len(result)}: line {row}", episodes, data_set, task.origin, task.answer, task))
    return result


@pytest.mark.parametrize(("won", "lost", "same"), [(12, 2, 86), (0, 0, 10), (3, 9, 0)])
def test_accuracy_has_the_interval_of_bonett_and_price(won, lost, same):
    first = groups(enumerate([0] * won + [1] * lost + [1] * same))
    other = groups(enumerate([1] * won + [0] * lost + [1] * same))
    difference = paired.differences(first, other)["accuracy"]
    count = won + lost + same
    up, down = (won + 1) / (count + 2), (lost + 1) / (count + 2)
    margin = 1.96 * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    assert (difference.low, difference.high) == pytest.approx((up - down - margin, up - down + margin))
    assert (difference.mean, difference.better, difference.worse) == pytest.approx(((won - lost) / count, won, lost))
    assert difference.verdict == ("better" if won == 12 else "not clear")


def test_a_graded_reward_has_the_interval_of_a_paired_t_test():
    random = np.random.default_rng(0)
    before = random.normal(size=(9, 3))
    after = before + random.normal(-0.5, 0.3, size=(9, 3))
    first, other = (groups(enumerate(rewards.tolist()), part="judge") for rewards in (before, after))
    (name, difference), *others = paired.differences(first, other).items()
    assert (name, others, difference.verdict) == ("reward_mean", [], "worse")
    expected = stats.ttest_rel(after.mean(1), before.mean(1)).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(tuple(expected))
    assert paired.changed_prompts(first, other)[0].row == f"line {abs(after.mean(1) - before.mean(1)).argmax()}"
    assert paired.differences(first[:1], other[:1])["reward_mean"].low is None


def test_repeating_a_problem_does_not_narrow_the_interval():
    def difference(rows):
        first = groups(dict.fromkeys(range(rows), 0), prompt=lambda row: str(row % 6))
        other = groups({row: row % 2 for row in range(rows)}, prompt=lambda row: str(row % 6))
        return paired.differences(first, other)["accuracy"]

    assert (difference(60).low, difference(60).high) == pytest.approx((difference(6).low, difference(6).high))


def test_prompts_are_paired_by_their_set_and_row():
    first = groups({1: 0, 2: 1, 3: 1}, data_set="a") + groups({1: [1, 1]}, data_set="b")
    other = groups({2: 1, 3: 0, 4: 1}, data_set="a") + groups({1: [1, None]}, data_set="b")
    differences = paired.differences(first, other)
    means = {name: (each.mean, each.prompts) for name, each in differences.items() if name.endswith("accuracy")}
    assert means == {"accuracy": (-0.5, 3), "a/accuracy": (-0.5, 2), "b/accuracy": (-0.5, 1)}
    changed = [(each.set, each.first_group, each.group) for each in paired.changed_prompts(first, other)]
    assert changed == [("a", "2: line 3", "1: line 3"), ("b", "0: line 1", "0: line 1")]
