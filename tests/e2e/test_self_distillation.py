"""Whole runs with a teacher's prompt, sampling masks and score centering. tests/parity has their gradients."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import formulas, runs
from support.ranks import ROOT, cli, read_lines, write_lines
from transformers import AutoTokenizer

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification.reference import Reference
from megatron_rl.records import Trajectory
from megatron_rl.rollout.replay import Replay

SELF = "teacher.path=self", "algorithm.teacher_coef=1"
TWO_TURNS = """
async def play(episode):
    await episode.generate()
    episode.observe("12", role="tool")
    await episode.generate()
"""


def test_episodes_on_two_ranks_train_as_their_recording_does(tmp_path):
    (tmp_path / "env.py").write_text(TWO_TURNS)
    settings = *SELF, "teacher.prompt=support.hints:with_everything", "teacher.frozen=true", "rollout.top_p=0.8"
    settings += "algorithm.correction=score_centering", "rewards=support.hints:odd_length", "optimizer.eps=1e-3"
    settings += f"env.name={tmp_path}/env.py:play", "env.max_turn_tokens=3", "rollout.max_new_tokens=16"
    calls, run = tmp_path / "calls.jsonl", tmp_path / "run"
    runs.quickstart(run, *settings, ranks=2, env={"HINT_CALLS": str(calls)}).succeeded()
    assert all(step["logprob_gap"] < 1e-4 for step in runs.metrics(run))
    assert (run / "plugins" / "hints.py").exists()

    model, tokenizer = formulas.load(run / "initial_model"), AutoTokenizer.from_pretrained(run / "initial_model")
    rows, differences = read_lines(run / "rollouts" / "step_1.jsonl"), []
    for row in rows:
        successes = [other["response"] for other in rows if other["group"] == row["group"] and other["reward"]]
        call = {name: row[name] for name in ("prompt", "response", "reward")}
        feedback = {"odd_length/length": f"It has {len(row['response'])}."}
        assert call | {"successes": successes, "feedback": feedback} in read_lines(calls)
        assert row["observed_tokens"] and max(row["mask_sizes"]) < 16

        hint = "" if row["reward"] else f"+{row['answer']}"
        prompt = tokenizer.encode(f"<|user|>{row['prompt']}{hint}<|assistant|>")
        as_read = {"token_ids": prompt + row["token_ids"][5:], "loss_mask": [0] * len(prompt) + row["loss_mask"][5:]}
        sampled = torch.tensor(row["logprobs"])[torch.tensor(row["loss_mask"]).bool()]
        differences.append(sampled - formulas.score(model, as_read)[0].detach())
    assert {row["reward"] for row in rows} == {0, 1}
    assert runs.metrics(run)[0]["teacher_kl"] == pytest.approx(torch.cat(differences).mean().item(), abs=1e-4)

    replay = "rollout.engine=replay", f"rollout.replay_path={run / 'rollouts'}"
    runs.quickstart(tmp_path / "again", *settings, *replay).succeeded()
    for name in ("grad_norm", "teacher_kl"):
        live, replayed = ([step[name] for step in runs.metrics(each)] for each in (run, tmp_path / "again"))
        assert replayed == pytest.approx(live, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ((*SELF, "teacher.prompt=support.hints:with_answer"), "teacher_prompt"),
        (("algorithm.correction=score_centering",), "top_ids"),
    ],
)
def test_a_recording_without_what_the_loss_needs_is_refused(tmp_path, settings, words):
    row = {"group": 0, "reward": 1, "token_ids": [1, 2], "loss_mask": [0, 1], "logprobs": [0, -1]}
    cli("train", runs.replay_config(tmp_path, "builtin:tiny", [row]), *settings).refused(words)


def test_a_function_that_returns_no_messages_is_refused_before_a_model_loads(tmp_path):
    finished = runs.quickstart(tmp_path, *SELF, "teacher.prompt=support.hints:only_text")
    finished.refused("only_text", "builtin:last_digit row")
    assert "Loading the weights" not in finished.output


@pytest.mark.slow
def test_a_hint_moves_the_prompts_images(tmp_path):
    def train(function):
        small = "train.steps=1", "rollout.prompts_per_step=2", "rollout.group_size=2", "data.eval=null"
        settings = *small, *SELF, f"teacher.prompt=support.hints:{function}", f"output_dir={tmp_path / function}"
        return cli("train", ROOT / "configs" / "quickstart_vision.yaml", *settings)

    train("without_images").refused("without_images", "images")
    train("before_the_image").succeeded()
    run = tmp_path / "before_the_image"
    reference, differences = Reference(run / "initial_model", torch.float32, torch.device("cpu")), []
    for group in Replay(run / "rollouts", open_model(str(run / "initial_model"))).groups(1):
        for own in group.trajectories:
            hint = [12, *[int(group.answer)] * 3]
            images = tuple(replace(image, start=image.start + len(hint)) for image in own.images)
            read = Trajectory(np.r_[hint, own.token_ids], np.r_[[False] * len(hint), own.loss_mask], images=images)
            every = reference.logits(read)[:-1][read.loss_mask[1:]].detach().log_softmax(-1).numpy()
            differences += list(own.logprobs[own.loss_mask] - every[range(len(every)), own.token_ids[own.loss_mask]])
    assert runs.metrics(run)[0]["teacher_kl"] == pytest.approx(np.mean(differences), abs=1e-4)


@pytest.mark.slow
def test_a_model_that_can_copy_a_hint_learns_the_task_without_rewards(tmp_path):
    """SFT teaches it to repeat a digit that follows `+`, and otherwise to guess. It never sees the task's answers."""
    draw, rows = random.Random(0), []
    for index in range(2000):
        digit = str(draw.randrange(10))
        rows.append({"prompt": str(draw.randrange(100, 1000)) + f"+{digit}" * (index % 2), "answer": digit})
    settings = f"data.train={write_lines(tmp_path / 'rows.jsonl', rows)}", "data.eval=null", "train.steps=120"
    cli("sft", runs.QUICKSTART, *settings, "optimizer.lr=3e-3", f"output_dir={tmp_path / 'sft'}").succeeded()

    settings = f"model.path={tmp_path / 'sft'}", "algorithm={preset: distill, entropy_coef: 0}", "rewards=exact"
    settings += "teacher={path: self, frozen: true, prompt: 'support.hints:with_answer'}", "rollout.group_size=4"
    settings += "optimizer.lr=5e-4", "train.steps=100", f"output_dir={tmp_path / 'run'}"
    cli("train", runs.QUICKSTART, *settings).succeeded()
    accuracies = [row["accuracy"] for row in read_lines(tmp_path / "run" / "eval.jsonl")]
    print(accuracies)
    assert accuracies[0] < 0.3 and accuracies[-1] > 0.9
