"""Runs whose episodes have several agents."""

import pytest
import torch
from support import models, runs
from support.ranks import ROOT, cli, read_lines

from megatron_rl.checkpoint.reader import saved_steps

SELF_PLAY = ROOT / "configs" / "quickstart_self_play.yaml"
HOSTED_GAME = """
async def play(episode):
    await episode.generate([{"role": "user", "content": "0"}], agent="<b>host", train=False)
    lengths = {}
    for agent in ("a", "b", "a"):
        lengths[agent] = len(set(await episode.generate(agent=agent)))
        episode.observe("+")
    episode.add_reward(lengths["a"] - lengths["b"], agent="a")
    episode.add_reward(lengths["b"] - lengths["a"], agent="b")
"""


@pytest.fixture
def game(tmp_path):
    (tmp_path / "game.py").write_text(HOSTED_GAME)
    sizes = "rollout.prompts_per_step=4", "rollout.group_size=4", "rollout.max_new_tokens=24", "eval.max_prompts=2"
    return SELF_PLAY, f"env.name={tmp_path}/game.py:play", "env.max_turn_tokens=3", *sizes


def both_models(run):
    newest = saved_steps(run / "checkpoints")[-1]
    return models.master_weights(newest), models.master_weights(newest / "critic")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_game_with_a_critic_is_recorded_reported_replayed_and_resumed(game, tmp_path, ranks):
    command = "train", *game, "algorithm.preset=ppo", "critic.warmup_steps=1", "algorithm.entropy_coef=0"
    # The agents' rewards cancel, which must not count as a step that teaches nothing.
    command += ("train.max_idle_steps=1",)
    sampled, replayed = tmp_path / "sampled", tmp_path / "replayed"
    cli(*command, "train.steps=3", f"output_dir={sampled}", ranks=ranks).succeeded()
    lines = read_lines(sampled / "rollouts/step_3.jsonl")
    assert [(line["agent"], any(line["loss_mask"])) for line in lines[:3]] == [("<b>host", 0), ("b", 1), ("a", 1)]
    last = runs.metrics(sampled)[-1]
    assert last["agent/a/reward_mean"] == sum(line["reward"] for line in lines if line["agent"] == "a") / 16
    assert last["agent/a/reward_mean"] == -last["agent/b/reward_mean"]
    assert last["grad_norm"] > 0
    assert last["logprob_gap"] < 1e-4
    assert read_lines(sampled / "eval.jsonl")[-1]["agent/a/turns_mean"] == 2

    cli("report", sampled).succeeded()
    page = (sampled / "report.html").read_text()
    assert "Reward by agent" in page
    assert "&lt;b&gt;host (not trained)" in page
    assert "<b>host" not in page

    replay = "rollout.engine=replay", f"rollout.replay_path={sampled / 'rollouts'}", f"output_dir={replayed}"
    cli(*command, *replay, "train.steps=2", ranks=ranks).succeeded()
    cli(*command, *replay, "train.steps=3", ranks=ranks).succeeded()
    torch.testing.assert_close(both_models(replayed), both_models(sampled))


def test_generate_writes_each_trained_agents_replies_for_sft(game, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1"}\n{"prompt": "2"}\n')
    out = tmp_path / "samples.jsonl"
    data = f"data.train={tmp_path}/rows.jsonl", f"output_dir={tmp_path / 'run'}"
    cli("generate", *game, *data, "--out", out, "--samples", "2").succeeded()
    lines = read_lines(out)
    assert [line["agent"] for line in lines] == ["b", "a"] * 4
    assert [line["reward"] for line in lines[::2]] == [-line["reward"] for line in lines[1::2]]
    replies = [message for message in lines[1]["messages"] if message["role"] == "assistant"]
    assert [reply.get("loss", True) for reply in replies] == [True, False, True]
    sft = f"data.train={out}", "data.eval=null", "train.steps=1", f"output_dir={tmp_path / 'sft'}"
    cli("sft", ROOT / "configs" / "quickstart.yaml", *sft).succeeded()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("settings", ["", "algorithm.preset=ppo critic.lr=1e-3 critic.warmup_steps=5 train.steps=50"])
def test_self_play_learns_to_beat_a_random_opponent(tmp_path, seed, settings):
    run = cli("train", SELF_PLAY, f"output_dir={tmp_path}", f"seed={seed}", *settings.split()).succeeded()
    assert "Problem:" not in run.output
    first, *_, last = read_lines(tmp_path / "eval.jsonl")
    assert first["accuracy"] < 0.75
    assert last["accuracy"] > 0.95
    assert all(line["reward_mean"] == 0 for line in runs.metrics(tmp_path))
