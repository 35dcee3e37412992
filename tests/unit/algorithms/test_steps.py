"""Advantages over several steps, dynamic sampling, and mixed data."""

import asyncio
import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ranks
from support.agents import make_config

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.config import AlgorithmConfig, DataConfig
from megatron_rl.data import draw
from megatron_rl.data.curriculum import Curriculum, StreamPosition
from megatron_rl.monitor.report.files import RunFiles
from megatron_rl.monitor.report.rollouts import read_groups
from megatron_rl.monitor.summary import describe_groups
from megatron_rl.records import Group, Trajectory
from megatron_rl.rollout.dynamic_sampling import DynamicSampling
from megatron_rl.rollout.recording import write_rollouts
from megatron_rl.rollout.replay import Replay
from model_bridges.errors import UserError
from unit.algorithms.test_advantages import advantages, with_advantages


def group(*episodes, name="g", **fields):
    ids, mask = np.array([1, 2], np.int32), np.array([False, True])
    steps = [Trajectory(ids, mask, reward=r, episode_step=i, **fields) for own in episodes for i, r in enumerate(own)]
    return Group(name, steps)


EPISODES = ([0, 0, 4], [1, 2], [2])


def test_broadcast_compares_episodes_whatever_their_lengths():
    # The totals are 4, 3 and 2: their mean is 3 and their deviation 1.
    assert advantages(group(*EPISODES), AlgorithmConfig(), 9) == pytest.approx([1, 1, 1, 0, 0, -1], abs=1e-5)


def test_an_episode_without_a_score_is_in_no_baseline_no_loss_and_no_mean():
    mixed, blank = group([9, 9], *EPISODES), group([1], scored=False)
    mixed.trajectories[1].scored = False
    samples = with_advantages([mixed, blank], AlgorithmConfig(), 9)
    assert [sample.trajectory.reward for sample in samples] == [0, 0, 4, 1, 2, 2]
    assert [sample.advantage for sample in samples] == pytest.approx([1, 1, 1, 0, 0, -1], abs=1e-5)
    metrics = describe_groups([mixed, blank])
    assert [metrics[key] for key in ("reward_mean", "reward_max", "unscored_frac")] == pytest.approx([3, 4, 0.4])


def test_a_file_grows_with_the_turns_and_replays_whole(tmp_path, model_folder):
    def episode(turns):
        ids, said = np.arange(40 * turns, dtype=np.int32) % 50, [{"role": "user", "content": "x" * 200}] * turns
        steps = [(n, np.arange(40 * n) >= 40 * n - 20) for n in range(1, turns + 1)]
        return [
            Trajectory(ids[: 40 * n], mask, -mask.astype(np.float32), n, episode_step=n - 1, conversation=said[:n])
            for n, mask in steps
        ]

    for turns in (4, 40):
        write_rollouts(tmp_path / f"{turns}.jsonl", 1, [written := Group("g", episode(turns) + episode(2))])
    assert (tmp_path / "40.jsonl").stat().st_size < 10 * (tmp_path / "4.jsonl").stat().st_size
    (replayed,) = Replay(tmp_path / "40.jsonl", open_model(str(model_folder("text")))).groups(1)
    for own, other in zip(written.trajectories, replayed.trajectories, strict=True):
        for field in ("token_ids", "loss_mask", "logprobs", "reward"):
            np.testing.assert_array_equal(getattr(own, field), getattr(other, field))
    (shown,), _ = read_groups(RunFiles(tmp_path), "40.jsonl", 1)
    assert shown.trajectories[39].conversation == written.trajectories[39].conversation


def test_per_step_compares_discounted_returns_of_the_same_index():
    config = AlgorithmConfig(advantage="dr_grpo", step_advantage="per_step", discount=0.75)
    # The returns are (2.25, 3, 4), (2.5, 2) and (2). A step that stands alone has no advantage.
    assert advantages(group(*EPISODES), config, 9) == pytest.approx([0, 0.5, 0, 0.25, -0.5, -0.25])


def test_observations_count_towards_the_overlong_penalty_once():
    played = group([0, 1], [1])
    played.trajectories[0].observed_tokens, played.trajectories[1].observed_tokens = 7, 6
    config = AlgorithmConfig(advantage="dr_grpo", overlong_buffer=4)
    assert advantages(played, config, 10) == pytest.approx([-0.25, -0.25, 0.25])


def test_steps_survive_a_recording(tmp_path, model_folder):
    played = group(*EPISODES, observed_tokens=5, turns=2, tool_calls=4, tool_errors=1)
    path = tmp_path / "step_1.jsonl"
    write_rollouts(path, 1, [played])
    (replayed,) = Replay(path, open_model(str(model_folder("qwen3")))).groups(1)
    assert [[(s.reward, s.observed_tokens) for s in a.steps] for a in replayed.attempts] == [
        [(reward, 5) for reward in own] for own in EPISODES
    ]
    metrics = describe_groups([replayed])
    # The three episodes have six sequences.
    assert (metrics["turns_mean"], metrics["tool_calls_mean"], metrics["tool_error_frac"]) == (4, 8, 0.25)
    ranks.write_lines(path, ranks.read_lines(path)[1:])
    with pytest.raises(UserError, match="line 1 has episode_step 1"):
        Replay(path, open_model(str(model_folder("qwen3"))))


def sample_dynamically(informative, steps, staleness=0, rounds=10):
    """Prompt n has unequal outcomes if `informative(n)`. Returns each step's prompts and metrics."""
    algorithm = {"dynamic_sampling": True, "max_sampling_rounds": rounds}
    config = make_config("m", algorithm=algorithm, rollout={"prompts_per_step": 4, "max_staleness": staleness})
    sampling, prompts = DynamicSampling(config.rollout, config.algorithm.max_sampling_rounds), itertools.count()

    async def sample(count, first):
        return [group([0], [informative(n)], name=str(n)) for n in itertools.islice(prompts, count)]

    results = [asyncio.run(sampling.collect(step, sample)) for step in range(1, steps + 1)]
    return [[int(g.name.split()[0]) for g in groups] for groups, _ in results], [metrics for _, metrics in results]


def test_dynamic_sampling_fills_a_step_and_reports_all_that_it_sampled():
    used, metrics = sample_dynamically(lambda n: n != 1, steps=2)
    assert used == [[0, 2, 3, 4], [6, 7, 8, 9]]
    rewards = {"reward_mean": 5 / 12, "reward_std": pytest.approx(35**0.5 / 12), "reward_min": 0, "reward_max": 1}
    assert metrics[0] == {"groups_sampled": 6, "groups_kept": 4, "staleness_max": 0} | rewards


def test_surplus_groups_are_used_where_staleness_allows():
    used, metrics = sample_dynamically(lambda n: n != 1, steps=3, staleness=1)
    assert used == [[0, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]
    assert [own["staleness_max"] for own in metrics] == [0, 1, 1]


@given(st.sets(st.integers(0, 80)), st.integers(0, 2))
def test_no_group_is_used_twice_or_too_late(flat, staleness):
    used, metrics = sample_dynamically(lambda n: n not in flat, steps=6, staleness=staleness, rounds=99)
    everything = [n for step in used for n in step]
    assert len(set(everything) - flat) == len(everything) == 24
    assert max(own["staleness_max"] for own in metrics) <= staleness


def test_dynamic_sampling_gives_up_at_its_limit():
    used, metrics = sample_dynamically(lambda n: n == 5, steps=2, rounds=3)
    assert used == [[5], [20, 21, 22, 23]]
    assert [(own["groups_sampled"], own["groups_kept"]) for own in metrics] == [(12, 1), (12, 0)]


def test_a_group_of_wrong_answers_is_flat_whatever_else_they_earned():
    config = make_config("m", algorithm={"dynamic_sampling": True})
    sampling = DynamicSampling(config.rollout, config.algorithm.max_sampling_rounds)

    async def sample(count, first):
        return [group([-1], [-0.6], reward_parts={"acc": 0})]

    assert asyncio.run(sampling.collect(1, sample))[1]["groups_kept"] == 0


def draw_mixed(sizes, weights, position, seed, shuffle):
    """From a place as the first release's checkpoints have it."""
    mix = {str(index): {"train": "t", "weight": weight} for index, weight in enumerate(weights)}
    config = DataConfig(mix=mix, shuffle=shuffle)
    curriculum = Curriculum(dict(zip(mix, sizes, strict=True)), config, seed, StreamPosition(position, {}))
    return ((int(name), row) for name, row in map(curriculum.draw, itertools.repeat(1)))


def test_sets_are_drawn_by_weight_and_resume_anywhere():
    def stream(position, count):
        return list(itertools.islice(draw_mixed([5, 100, 7], [3, 1, 0.5], position, 0, True), count))

    whole = stream(0, 90)
    assert all(Counter(index for index, _ in whole[n : n + 9]) == {0: 6, 1: 2, 2: 1} for n in range(80))
    assert Counter(row for index, row in whole if index == 0) == dict.fromkeys(range(5), 12)
    assert all(stream(position, 90 - position) == whole[position:] for position in (1, 17, 44))
    alone = itertools.islice(draw_mixed([9], [1], 4, 3, True), 20)
    assert [row for _, row in alone] == list(itertools.islice(draw(9, 4, 3, True), 20))
