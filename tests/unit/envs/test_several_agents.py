"""Several agents in an episode, with a scripted model: what is trained, who is paid, and who is compared with whom."""

import asyncio
import json
import logging

import numpy as np
import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI, BadRequestError
from support.agents import TASK, Stage, write_tokenizer
from support.ranks import ROOT

from megatron_rl.algorithms.advantages import Advantages
from megatron_rl.config import AlgorithmConfig, RolloutConfig
from megatron_rl.generation.selection import SampledRow, Selection, Selector
from megatron_rl.generation.training_rows import _sampled_episode
from megatron_rl.monitor import correctness
from megatron_rl.monitor.diagnosis.groups import no_advantage_cause
from megatron_rl.monitor.summary import describe_groups
from megatron_rl.records import Group
from megatron_rl.rollout.dynamic_sampling import DynamicSampling
from megatron_rl.rollout.metadata import metadata_of
from model_bridges.errors import UserError


async def hosted(episode, play):
    return await play(episode)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("model"))

    def stage(play, rewards=(), env=None, **sections):
        env = {"name": f"{__name__}:hosted", "options": {"play": play}} | (env or {})
        return Stage(folder, env=env, rewards=list(rewards), **sections)

    return stage


def ask(text):
    return [{"role": "user", "content": text}]


def trained_text(stage, trajectory):
    return stage.tokenizer.decode(trajectory.token_ids[trajectory.loss_mask]).replace("<|im_end|>", "|")


async def duel(episode):
    """A simulated host opens, and then `a` earns what it says, which `b` loses, besides a tenth of what it says."""
    await episode.generate(ask("Open."), agent="host", train=False)
    first = float(await episode.generate(ask("A?"), agent="a"))
    second = float(await episode.generate(ask("B?"), agent="b"))
    episode.add_reward(first, agent="a")
    episode.add_reward(second / 10 - first, agent="b")


DUELS = ["go", "1", "0"], ["go", "2", "30"], ["go", "6", "0"]
EARNED = {"a": np.array([1.0, 2, 6]), "b": np.array([-1.0, 1, -6])}


def advantages_by_agent(group, **algorithm):
    samples, _ = Advantages(AlgorithmConfig(**algorithm), 100).samples([group])
    assert all(sample.trajectory.agent != "host" for sample in samples)
    return {agent: [s.advantage for s in samples if s.trajectory.agent == agent] for agent in EARNED}


def standardized(rewards):
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("grpo", standardized),
        ("dr_grpo", lambda rewards: rewards - rewards.mean()),
        ("rloo", lambda rewards: rewards - (rewards.sum() - rewards) / 2),
        ("none", np.zeros_like),
        (f"{__name__}:above_the_batch", lambda rewards: rewards - rewards.min()),
    ],
)
@pytest.mark.parametrize("step_advantage", ["broadcast", "per_step"])
def test_an_agent_is_compared_with_itself_in_the_other_episodes(stage, name, formula, step_advantage):
    trajectories = stage(duel, algorithm={"step_advantage": step_advantage}).play(*DUELS)
    for known in (trajectories, [metadata_of(trajectory) for trajectory in trajectories]):
        found = advantages_by_agent(Group("g", known), advantage=name, step_advantage=step_advantage)
        for agent, rewards in EARNED.items():
            np.testing.assert_allclose(found[agent], formula(rewards), atol=1e-12)


def above_the_batch(rewards, batch_rewards):
    return [reward - min(map(min, batch_rewards)) for reward in rewards]


@pytest.mark.parametrize(
    ("name", "formula"), [("gdpo", standardized), ("reinforce_pp_baseline", lambda rewards: rewards - rewards.mean())]
)
def test_whitening_follows_the_agents_own_baselines(stage, name, formula):
    group = Group("g", stage(duel).play(*DUELS))
    found = advantages_by_agent(group, advantage=name)
    before = np.concatenate([formula(rewards) for rewards in EARNED.values()])
    tokens = np.repeat(before, [2, 2, 2, 2, 3, 2])
    expected = (before - tokens.mean()) / np.sqrt(tokens.var(ddof=1) + 1e-8)
    np.testing.assert_allclose(found["a"] + found["b"], expected, atol=1e-9)


def test_maxrl_divides_by_the_agents_own_mean(stage):
    group = Group("g", stage(duel).play(["go", "1", "20"], ["go", "3", "80"]))
    assert advantages_by_agent(group, advantage="maxrl") == {"a": [-0.5, 0.5], "b": pytest.approx([-2 / 3, 2 / 3])}


async def one_table(episode):
    """Two agents and an untrained one take turns in the same conversation."""
    for agent, train, reward in (("a", True, 1), ("b", True, 2), ("host", False, 0), ("a", True, 4), ("b", True, 0)):
        await episode.generate(agent=agent, train=train)
        episode.add_reward(reward, agent=agent)
        episode.observe("Next.")
    return 8


def test_agents_in_one_conversation_train_only_their_own_replies(stage):
    played = stage(one_table)
    host, a, b = played.play(["p", "q", "r", "s", "t"])
    assert [trained_text(played, each) for each in (host, a, b)] == ["", "p|s|", "q|t|"]
    assert [(each.agent, each.trained, each.reward) for each in (host, a, b)] == [
        ("host", False, 0),
        ("a", True, 13),
        ("b", True, 10),
    ]
    assert b.token_ids.tolist() == played.requests[-1] + played.replies[-1]
    np.testing.assert_array_equal(b.logprobs, np.where(b.loss_mask, -b.token_ids, 0))
    assert [message["content"] for message in b.conversation if message.get("loss") is False] == ["p", "r", "s"]


def test_gae_runs_over_each_agents_own_tokens(stage):
    group = Group("g", stage(one_table).play(["p", "q", "r", "s", "t"]))
    values = [np.zeros(0), np.array([0.5, 1, 2, 3]), np.array([-1.0, 4, 0, 2])]
    rewards = [[0, 1, 0, 4 + 8], [0, 2, 0, 8]]
    config = AlgorithmConfig(advantage="gae", discount=0.9, gae_lambda=0.8)
    (found,) = Advantages(config, 100).estimate([group], values=[values])
    samples, _ = Advantages(config, 100).samples([group], values=[values])
    for advantages, sample, own_values, own_rewards in zip(found, samples, values[1:], rewards, strict=True):
        advantage = to_come = next_value = 0
        for token in reversed(range(4)):
            advantage = own_rewards[token] + 0.9 * next_value - own_values[token] + 0.9 * 0.8 * advantage
            to_come = own_rewards[token] + 0.9 * to_come
            next_value = own_values[token]
            assert (advantages[token], sample.returns[token]) == pytest.approx((advantage, to_come))


async def own_scores(response):
    return {"score": 100, "agent_scores": {"b": 1000}, "acc": response == "42"}


def test_a_reward_without_an_agent_goes_to_every_trained_agent(stage):
    async def play(episode):
        await episode.generate(ask("A?"), agent="a")
        episode.add_reward(1)  # Before `b` has replied.
        await episode.generate(ask("B?"), agent="b")
        await episode.generate(ask("Close."), agent="host", train=False)
        return {"score": 10, "agent_scores": {"a": 20}}

    rewards = ["exact", {"name": f"{__name__}:own_scores", "weight": 2}]
    trajectories = stage(play, rewards).play(["no", "42", "bye"])
    assert {each.agent: each.reward for each in trajectories} == {"host": 0, "a": 232, "b": 2212}
    metrics = describe_groups([Group("g", trajectories)])
    expected = {"reward_mean": 1222, "agent/a/reward_mean": 232, "agent/b/reward_mean": 2212, "reward/env": 21}
    expected |= {"reward/acc": 1, "agent/host/turns_mean": 1, "agent/b/response_tokens_mean": 3, "sequences_mean": 2}
    assert {name: metrics[name] for name in expected} == expected
    assert "agent/host/reward_mean" not in metrics


def test_agents_that_say_the_same_keep_their_own_contexts(stage):
    async def play(episode):
        for messages in (ask("Go."), [*ask("Go."), {"role": "assistant", "content": "x"}, *ask("Again.")]):
            for agent in "ab":
                await episode.generate(messages, agent=agent)

    played = stage(play)
    trajectories = played.play(["x", "x", "1", "2"])
    assert [(trained_text(played, each), each.share) for each in trajectories] == [("x|1|", 1), ("x|2|", 1)]


def test_a_zero_sum_group_is_kept_by_dynamic_sampling_and_has_no_accuracy(stage):
    groups = [Group("g", stage(duel).play(["go", first, "0"], ["go", "1", "0"])) for first in "10"]
    assert [episode.reward for episode in groups[1].attempts] == [0, 0]
    assert correctness.by_data_set(groups) == {"": None}
    assert no_advantage_cause(groups) == "decided"

    async def sample(count, first):
        return groups

    # The scripted model's tokens have no version, which makes them those of step 0.
    kept, _ = asyncio.run(DynamicSampling(RolloutConfig(prompts_per_step=1), rounds=1).collect(0, sample))
    assert kept[0] is groups[1]


def test_a_crash_costs_each_agent_its_own_lowest_reward(stage):
    async def play(episode):
        await duel(episode)
        json.loads(await episode.generate(ask("JSON?"), agent="a"))

    crashed = Group("g", stage(play).play(["go", "3", "0", "{}"], ["go", "-2", "0", "{}"], ["go", "9", "0", "{"]))
    last = crashed.scored_attempts[2]
    assert last.crashed
    assert {agent: part.reward for agent, part in last.by_agent.items()} == {"a": -2, "b": -3}


def test_a_limit_truncates_every_trained_agent_and_an_untrained_reply_none(stage):
    async def play(episode):
        await episode.generate(ask("Open."), agent="host", train=False, max_tokens=1)
        while await episode.generate(ask("A?"), agent="a") != "stop":
            await episode.generate(ask("B?"), agent="b")

    stopped, endless = Group("g", stage(play, env={"max_turns": 3}).play(["long", "stop"], ["x", "y", "z"])).attempts
    assert not stopped.truncated
    assert [(last.truncated, last.notes) for last in endless.last_steps] == [(True, {"env/limit": "env.max_turns"})] * 2


def test_an_episode_without_a_trained_reply_has_no_score(stage):
    async def play(episode):
        await episode.generate(train=False)
        return 1

    group = Group("g", stage(play, ["exact"]).play(["42"]))
    assert describe_groups([group])["unscored_frac"] == 1
    assert "env/untrained" in group.trajectories[0].notes
    assert Advantages(AlgorithmConfig(advantage="none"), 100).samples([group])[0] == []


def test_a_reward_for_an_agent_that_never_replied_is_dropped_with_one_warning(stage, caplog, monkeypatch):
    async def play(episode):
        await episode.generate(agent="solver")
        episode.add_reward(1, agent="solvr")

    monkeypatch.setattr(logging.getLogger("megatron_rl"), "propagate", True)
    assert [each.reward for each in stage(play).play(["x"], ["y"])] == [0, 0]
    (warning,) = [message for message in caplog.messages if "solvr" in message]
    assert "solver" in warning


@pytest.mark.parametrize(
    ("arguments", "returned", "words"),
    [
        ({"agent": ""}, None, "`agent`"),
        ({"agent": "a/b"}, None, "`agent`"),
        ({"agent": "a\x1b[0m"}, None, "`agent`"),
        ({"agent": 0}, None, "`agent`"),
        ({"train": "no"}, None, "`train`"),
        ({}, {"score": 1, "agent_scores": {"policy": float("nan")}}, "`agent_scores`"),
        ({}, {"agent_scores": [1]}, "`agent_scores`"),
    ],
)
def test_mistakes_are_refused(stage, arguments, returned, words):
    async def play(episode):
        await episode.generate(**arguments)
        return returned

    with pytest.raises(UserError, match=words):
        stage(play).play(["x"])


def test_the_gateway_tells_agents_apart_by_their_key_or_their_model(stage):
    async def play(episode):
        user = await episode.endpoint(agent="user", train=False)
        plain = await episode.endpoint()
        async with (
            AsyncAnthropic(base_url=user.anthropic_base_url, api_key=user.api_key) as as_user,
            AsyncOpenAI(base_url=plain.base_url, api_key=plain.api_key) as client,
        ):
            await as_user.messages.create(model="any", messages=ask("Open."), max_tokens=9)
            await client.responses.create(model="untrained:judge", input="Judge.")
            for messages in (ask("Go."), [*ask("Go."), {"role": "assistant", "content": "x"}, *ask("Again.")]):
                for model in ("agent:a", "qwen3:8b"):
                    await client.chat.completions.create(model=model, messages=messages)
            with pytest.raises(BadRequestError, match="agent:NAME"):
                await client.chat.completions.create(model="agent:", messages=ask("Go."))
        episode.add_reward(1, agent="a")

    played = stage(play)
    trajectories = played.play(["u", "j", "x", "x", "1", "2"])
    assert [(each.agent, trained_text(played, each), each.reward) for each in trajectories] == [
        ("user", "", 0),
        ("judge", "", 0),
        ("a", "x|1|", 1),
        ("policy", "x|2|", 0),
    ]
    assert played.environment._gateway._callers_by_key == {}


def test_generate_keeps_the_best_episode_of_each_agent(stage):
    played = stage(duel)
    played.environment._with_sft_rows = True
    episodes = [_sampled_episode(episode) for episode in Group("g", played.play(*DUELS)).attempts]
    selector = Selector(Selection.read(samples=3, keep="best", pass_rate=None), evidence={}, counts={})
    row = SampledRow(number=0, data_set="", origin="row 1", columns={}, episodes=episodes)
    lines = [json.loads(line) for line in selector.lines(row)]
    assert [(line["agent"], line["reward"], line["messages"][-1]["content"]) for line in lines] == [
        ("b", 1, "30"),
        ("a", 6, "6"),
    ]


def test_the_simulated_user_hides_the_task_and_is_not_trained(stage):
    played = stage(None, ["exact"], env={"name": f"{ROOT}/examples/simulated_user.py:simulated_user", "options": {}})
    script = ["Multiply 6.", "By what?", "By 7.", "42"]
    user, assistant = played.play(script)
    assert TASK.prompt in played.tokenizer.decode(user.token_ids)
    assert [message["content"] for message in assistant.conversation] == script
    assert [(trained_text(played, each), each.reward) for each in (user, assistant)] == [("", 0), ("By what?|42|", 1)]
