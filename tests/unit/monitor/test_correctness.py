"""What counts as correct, from the user's rewards and environments to an evaluation's figures."""

import asyncio
import dataclasses

import pytest
from support.agents import TASK, Stage, make_config, write_tokenizer
from support.reports import step_problems

from megatron_rl.algorithms.advantages import Advantages
from megatron_rl.config import AlgorithmConfig, RolloutConfig
from megatron_rl.monitor import Monitor
from megatron_rl.monitor.diagnosis import Evidence, diagnose, summarize
from megatron_rl.monitor.report.files import RunFiles
from megatron_rl.records import Group
from megatron_rl.rollout.dynamic_sampling import DynamicSampling
from megatron_rl.rollout.held_out import scores, wilson_interval
from megatron_rl.utils import preemption
from model_bridges.errors import UserError

PLUGINS = """
import json

async def correctness(response): return 0
async def format_mark(response): return 1
async def number(response): return None if response == "none" else float(response)
async def named(response): return {"score": 2, "acc": float(response)}
async def named_in_words(response): return {"score": 1, "acc": "yes"}
async def logs_more(response): return {"score": float(response), "length": 17}
async def trl(completions): return [None if text == "9" else -float(text) for text in completions]

async def pays_nothing(episode):
    await episode.generate()

async def pays_zero(episode):
    await episode.generate()
    return 0

async def parses(episode):
    reply = await episode.generate()
    episode.add_reward(5)
    return json.loads(reply) - 5
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("correctness"))
    (folder / "own.py").write_text(PLUGINS)
    return folder


@pytest.fixture
def play(folder):
    """Return a group for each list of replies, scored by these rewards."""

    def play(rewards, *replies, env=None, weight=1):
        own = [name if name in ("math", "format") else f"{folder}/own.py:{name}" for name in rewards]
        stage = Stage(
            folder,
            rewards=[{"name": name, "weight": weight} for name in own],
            env={"name": f"{folder}/own.py:{env}" if env else "single_turn"},
        )
        return [Group(str(n), stage.play(*([text] for text in texts))) for n, texts in enumerate(replies)]

    return play


@pytest.mark.parametrize(
    ("rewards", "options", "replies", "accuracy"),
    [
        (["correctness", "format_mark"], {}, ["a"], None),
        (["format_mark"], {"env": "pays_zero"}, ["a"], None),
        (["format"], {}, [r"\boxed{1}"], None),
        (["number"], {}, ["0.9", "1"], None),
        (["number"], {}, ["1.3", "0"], None),
        (["number"], {"weight": -1}, ["1", "0"], None),
        (["named"], {}, ["9", "1"], None),
        (["number"], {}, ["1", "0"], 0.5),
        (["number"], {"weight": 0.5}, ["1", "0"], 0.5),
        (["number"], {"env": "pays_nothing"}, ["1", "0"], 0.5),
        (["logs_more"], {}, ["1", "0"], 0.5),
        (["format_mark", "named"], {}, ["1", "0", "0.5", "0"], 0.25),
        (["format", "math"], {}, [r"\boxed{42}", r"\boxed{1}"], 0.5),
        (["number"], {}, ["1", *["none"] * 19], 0.05),
        ([], {"env": "parses"}, ["1", "{", "{", "{"], 0.25),
        ([], {"env": "parses"}, ["{", "{"], 0),
    ],
)
def test_accuracy(play, rewards, options, replies, accuracy):
    figures = scores(play(rewards, *([reply] for reply in replies), **options))
    assert figures.get("accuracy") == accuracy
    assert figures["prompts"] == len(replies)
    assert ("pass@1" in figures) == (accuracy is not None)


def test_no_figure_of_an_evaluation_is_over_the_survivors(play):
    figures = scores(play(["number"], ["1", "none"], ["none", "none"]))
    names = "accuracy", "pass@2", "reward_mean", "reward/number", "unscored_frac"
    assert [figures[name] for name in names] == [0.25, 0.5, 0.25, 0.25, 0.75]


def test_a_mix_has_an_overall_accuracy_only_if_each_set_has_one(play):
    (exact,), (graded,) = play(["number"], ["1"]), play(["number"], ["0.9"])
    figures = scores([dataclasses.replace(exact, data_set="a"), dataclasses.replace(graded, data_set="b")])
    assert figures["a/accuracy"] == 1 and "b/accuracy" not in figures and "accuracy" not in figures


def test_repeated_rows_do_not_narrow_the_interval(play):
    groups = [dataclasses.replace(group, task=TASK, answer="42") for group in play(["number"], *[["1"]] * 8)]
    assert scores(groups)["accuracy_low"] == wilson_interval(1, 1)[0]


@pytest.mark.parametrize(
    ("reward", "reply", "options", "message"),
    [
        ("named", "nan", {}, "`acc` is not a finite number"),
        ("named_in_words", "a", {}, "`acc` is not a finite number"),
        ("number", "1e308", {}, "`number` is 1e\\+308"),
        ("number", "1e99", {"weight": 1e300}, "the weighted sum of the rewards is inf"),
    ],
)
def test_scores_that_mean_nothing_are_refused(play, reward, reply, options, message):
    with pytest.raises(UserError, match=f"a.jsonl line 7, .*{message}"):
        play([reward], [reply], **options)


@pytest.mark.parametrize(("reward", "kept"), [("named", ["1"]), ("number", ["0", "1"])])
def test_dynamic_sampling_compares_correctness_or_else_rewards(play, reward, kept):
    first = ["0", "0"] if reward == "named" else ["0.2", "0.9"]
    groups = play([reward], first, ["0", "1"], ["1", "1"])

    async def sample(count, first):
        return groups

    # The scripted replies are from before the first step.
    used, _ = asyncio.run(DynamicSampling(RolloutConfig(prompts_per_step=3), rounds=1).collect(0, sample))
    assert [group.name for group in used] == kept


@pytest.mark.parametrize(("replies", "rewards"), [(["3", "2", "{"], [3, 2, 0]), (["3", "-2", "{"], [3, -2, -2])])
def test_a_crash_after_a_reply_gets_the_lower_of_zero_and_the_lowest_reward(play, replies, rewards):
    (group,) = play([], replies, env="parses")
    assert [episode.reward for episode in group.scored_attempts] == rewards
    for advantage in ("grpo", "gdpo"):
        samples, _ = Advantages(AlgorithmConfig(advantage=advantage), 100).samples([group])
        assert samples[-1].advantage == min(sample.advantage for sample in samples) < 0


def test_a_crash_during_a_shutdown_is_dropped(play, monkeypatch):
    monkeypatch.setattr(preemption, "stop_requested", lambda: True)
    (group,) = play([], ["3", "{"], env="parses")
    assert [episode.scored for episode in group.attempts] == [True, False]


def test_gdpo_leaves_a_none_out_of_that_rewards_statistics(play):
    (group,) = play(["trl", "format_mark"], ["1", "3", "9"])
    weights = {"": {"trl": 1.0, "format_mark": 1.0}}
    (estimates,) = Advantages(AlgorithmConfig(advantage="gdpo"), 100, weights).estimate([group])
    assert estimates == pytest.approx([0.5**0.5, -(0.5**0.5), 0], abs=1e-5)


def test_an_episode_that_no_trl_reward_applies_to_has_no_score(play):
    (group,) = play(["trl"], ["1", "9"])
    assert [episode.scored for episode in group.attempts] == [True, False]


def test_unscored_responses_are_no_problem_where_rewards_only_measure():
    distilling = {"teacher_kl": 0.5, "unscored_frac": 1.0}
    assert step_problems(distilling, []) == {}
    assert "unscored" in step_problems(distilling | {"zero_advantage_frac": 1.0}, [])


def curves_after(folder, *evaluations):
    """Record the evaluations of a greedy run, and read them as the report does."""
    with Monitor(make_config("model", output_dir=str(folder)), 9, 0) as monitor:
        for step, figures in enumerate(evaluations):
            monitor.log_eval(step, figures)
    return RunFiles(folder).curves()[0]


def test_greedy_samples_of_a_resumed_run_are_not_reported_as_several_tries(tmp_path):
    curves = curves_after(tmp_path, {"accuracy": 0.5, "pass@1": 0.5, "pass@4": 0.5, "a/pass@16": 0.5})
    assert [name for name in curves if "pass@" in name] == ["eval/pass@1"]


def test_the_report_drops_the_accuracy_of_a_reward_that_turned_out_graded(tmp_path):
    assert "eval/accuracy" not in curves_after(tmp_path, {"accuracy": 0, "reward_mean": 0}, {"reward_mean": 0.4})


@pytest.mark.parametrize(("prompts", "titles"), [(50, ["Held-out accuracy rises"]), (20, [])])
def test_the_report_compares_only_evaluations_of_one_size(tmp_path, prompts, titles):
    curves = curves_after(tmp_path, {"accuracy": 0.1, "prompts": 50}, {"accuracy": 0.9, "prompts": prompts})
    assert [finding.title for finding in diagnose(Evidence(curves, summarize([])))] == titles
