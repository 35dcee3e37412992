"""GAE over the turns of real episodes, against the recursion as the papers write it."""

import numpy as np
import pytest
from support.formulas import gae

from megatron_rl.algorithms.advantages import Advantages
from megatron_rl.algorithms.returns import explained_variance
from megatron_rl.config import AlgorithmConfig
from megatron_rl.records import Group, TrainedTurn, Trajectory
from megatron_rl.rollout.metadata import metadata_of
from model_bridges.errors import UserError


def trajectory(turns, score=0.0, **fields):
    """Each turn is its number, its tokens and its reward. Two tokens of a prompt or a tool result come before it."""
    mask = np.concatenate([[False] * 2 + [True] * tokens for _, tokens, _ in turns])
    turns = tuple(TrainedTurn(*turn) for turn in turns)
    reward = score + sum(turn.reward for turn in turns)
    return Trajectory(np.ones(len(mask), np.int32), mask, reward=reward, trained_turns=turns, **fields)


def branching():
    """The main conversation has the turns 0 and 2, and asks a helper in between. The helper's branch ends first."""
    return [trajectory([(1, 2, 0.25)]), trajectory([(0, 3, 0.5), (2, 40, 0.0)], score=1.0, episode_step=1)]


@pytest.mark.parametrize("only_metadata", [False, True])
@pytest.mark.parametrize(
    ("settings", "gae_lambda"),
    [
        ({}, 0.95),
        ({"gae_lambda": 0}, 0),
        ({"gae_lambda": "adaptive"}, 5 / 9),
        ({"gae_lambda": "adaptive", "gae_alpha": 0.01}, 0),
    ],
)
def test_gae_follows_the_replies_in_time(settings, gae_lambda, only_metadata):
    config = AlgorithmConfig(preset="ppo", discount=0.9, overlong_buffer=20, **settings)
    trajectories = [metadata_of(each) if only_metadata else each for each in branching()]
    values = np.random.default_rng(0).normal(size=45)  # In time: 3 of the main branch, 2 of the helper's, and 40.
    rewards = np.zeros(45)
    rewards[[2, 4, 44]] = 0.5, 0.25, 1.0 - (43 - 30) / 20

    def by_branch(array):
        return [array[3:5], np.concatenate([array[:3], array[5:]])]

    estimator = Advantages(config, max_new_tokens=50, target_lambda=0.7)
    samples, _ = estimator.samples([Group("g", trajectories)], values=[by_branch(values)])
    advantages = gae(rewards, values, 0.9, gae_lambda)
    advantages = (advantages - advantages.mean()) / advantages.std(ddof=1)
    returns = values + gae(rewards, values, 0.9, 0.7)
    for sample, its_advantages, its_returns in zip(samples, by_branch(advantages), by_branch(returns), strict=True):
        np.testing.assert_allclose(sample.advantage, its_advantages, atol=1e-6)
        np.testing.assert_allclose(sample.returns, its_returns, atol=1e-12)


def test_a_masked_branch_passes_its_reward_on_and_an_unscored_episode_is_left_out():
    helper, main = branching()
    main.truncated = True
    group = Group("g", [helper, main, trajectory([(0, 2, 0.0)], scored=False)])
    estimator = Advantages(AlgorithmConfig(preset="ppo", mask_truncated=True), 50)
    (sample,), _ = estimator.samples([group], values=[[np.zeros(2), np.zeros(43), np.zeros(2)]])
    assert sample.trajectory is helper
    assert sample.returns.tolist() == [1.25, 1.25]


def test_a_users_advantage_gets_values_and_undiscounted_rewards():
    def advantage(rewards, values):
        return [reward - its_values for reward, its_values in zip(rewards, values, strict=True)]

    estimator = Advantages(AlgorithmConfig(discount=0.5), 50, function=advantage)
    estimator.try_out(group_size=2)
    groups = [Group("g", branching())]
    samples, _ = estimator.samples(groups, values=[[np.full(2, 1.0), np.full(43, 2.0)]])
    assert [set(sample.advantage) for sample in samples] == [{0.75}, {-0.25}]
    with pytest.raises(UserError, match=r"run\.values"):
        estimator.samples(groups)
    with pytest.raises(UserError, match="`values`"):
        estimator.samples(groups, values=[[np.zeros(2)]])
    with pytest.raises(UserError, match="step_advantage"):
        Advantages(AlgorithmConfig(step_advantage="per_step"), 50, function=advantage)


def test_explained_variance():
    returns = np.array([0.0, 1.0, 0.0, 1.0])
    assert explained_variance(returns + 3, returns) == 1
    assert explained_variance(returns / 2, returns) == 0.75
    assert explained_variance(returns, np.ones(4)) is None
