"""What `report` reads from a run's folder, and what it concludes."""

import os
import re

import pytest
from PIL import Image
from support.ranks import write_lines
from support.reports import evaluation, line, metrics, write_run

from megatron_rl.monitor.diagnosis.groups import NO_ADVANTAGE
from megatron_rl.monitor.report import samples
from megatron_rl.monitor.report.page import write_report
from model_bridges.errors import UserError


def problems(folder):
    page = write_report(folder).read_text()
    return re.findall(r'<li class="problem">.*?<strong>(.*?)\.</strong>', page, re.DOTALL)


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({"reward_mean": lambda done: 0.3}, "The reward is not rising"),
        ({"reward_mean": lambda done: 0.2 + done if done < 0.6 else 0.25}, "The reward has fallen"),
        ({"truncated_frac": lambda done: 0.8}, "Most responses are cut off"),
        ({"truncated_frac": lambda done: 0.4 * done}, "Responses are growing into the limit"),
        ({"zero_advantage_frac": lambda done: 0.8}, "Most groups teach nothing"),
        ({"tool_error_frac": lambda done: 0.8}, "Most tool calls fail"),
        ({"entropy": lambda done: 0.6 * (1 - done) ** 3}, "Entropy has collapsed"),
        ({"entropy": lambda done: 0.6 + 4 * done**4}, "Entropy is climbing"),
        ({"logprob_gap": lambda done: 0.01 + 0.08 * done**2}, "The engine and the trainer disagree"),
        ({"grad_norm": lambda done: 50 if done == 0.5 else 0.3}, "The gradient norm has spikes"),
        ({"skipped_updates": lambda done: done == 0.5}, "Some gradients were not finite"),
        ({"lr": lambda done: 0}, "The learning rate is 0"),
    ],
)
def test_each_fault_is_diagnosed_alone(tmp_path, changes, title):
    assert problems(write_run(tmp_path, metrics(100, **changes))) == [title]


def test_held_out_scores_are_judged_by_their_interval(tmp_path):
    for last, expected in ((0.48, []), (0.4, ["Held-out accuracy has fallen"])):
        assert problems(write_run(tmp_path, metrics(100), {}, [evaluation(0, 0.5), evaluation(100, last)])) == expected
    losses = [{"step": step, "loss": loss} for step, loss in enumerate([2, 1, 1.3])]
    assert problems(write_run(tmp_path, losses[1:], {}, losses)) == ["The held-out loss is rising"]


@pytest.mark.parametrize(
    ("last_step", "accuracy", "is_problem"), [(100, 0.9, False), (45, 0.9, True), (100, 0.6, True)]
)
def test_a_spike_is_no_problem_if_a_later_evaluation_shows_no_harm(tmp_path, last_step, accuracy, is_problem):
    spiking = metrics(100, grad_norm=lambda done: 50 if done == 0.5 else 0.3)
    evaluations = [evaluation(0, 0.2), evaluation(40, 0.9), evaluation(last_step, accuracy)]
    assert ("The gradient norm has spikes" in problems(write_run(tmp_path, spiking, {}, evaluations))) == is_problem


def test_the_samples_tell_why_groups_teach_nothing(tmp_path):
    for reward, cause in ((0, "wrong"), (1, "right")):
        write_run(tmp_path, metrics(2, zero_advantage_frac=lambda done: 1), {2: [line(reward=reward)] * 2})
        assert NO_ADVANTAGE[cause].observation in write_report(tmp_path).read_text()


@pytest.mark.parametrize("name", ["pair_accuracy", "margin", "explained_variance", "draft_acceptance_rate"])
def test_a_metric_that_the_manual_says_to_watch_has_a_chart(tmp_path, name):
    def charts(**changes):
        return write_report(write_run(tmp_path, metrics(30, **changes))).read_text().count("<svg")

    assert charts(**{name: lambda done: done}) == charts() + 1


def test_a_run_that_is_still_writing(tmp_path):
    write_run(tmp_path, metrics(3), {3: [line(response="whole")], 9: [line(response="before the resume")]})
    for name in ("metrics.jsonl", "eval.jsonl", "rollouts/step_3.jsonl"):
        with (tmp_path / name).open("ab") as file:
            file.write('{"step": 4, "response": "é'.encode()[:-1])
    page = write_report(tmp_path).read_text()
    assert all(words in page for words in ("3 steps", "whole", "metrics.jsonl has a damaged or unfinished line"))
    assert "before the resume" not in page


def test_nothing_outside_the_folder_and_no_secret_gets_in(tmp_path):
    run = tmp_path / "run"
    names = ["../../outside.png", str(tmp_path / "outside.png"), "images/link.png", "images/text.png", "images/no.png"]
    lines = [line(images=[{"file": name} for name in names])]
    secrets = {"env": {"options": {"api_key": "hunter2"}}, "sandbox": {"url": "http://me:hunter2@localhost"}}
    write_run(run, metrics(2), {1: lines}, rollout={"max_new_tokens": 4321}, **secrets)
    Image.new("RGB", (8, 8)).save(tmp_path / "outside.png")
    (run / "rollouts/images/link.png").symlink_to(tmp_path / "outside.png")
    (run / "rollouts/images/text.png").write_text("<svg/>")
    write_run(tmp_path / "other", [], {2: [line(response="private")]})
    (run / "rollouts/step_2.jsonl").symlink_to(tmp_path / "other/rollouts/step_2.jsonl")
    page = write_report(run).read_text()
    assert not [words for words in ("<img", "private", "hunter2") if words in page]
    assert page.count("lies outside the run") == 3  # An absolute name is looked for inside it.
    assert all(words in page for words in ("text.png cannot be read", "no.png is not in", "4321"))


def test_a_long_run_gives_a_bounded_page_that_says_what_it_left_out(tmp_path):
    lines = [line(group, n % 2, response="<" * 20_000) for group in range(2) for n in range(20)]
    rows = metrics(20_000, grad_norm=lambda done: 77 if done == 0.5 else 0.3)
    write_run(tmp_path, rows, dict.fromkeys(range(500, 20001, 500), lines))
    page = write_report(tmp_path).read_text()
    assert len(page) < 1.1 * samples.MAX_STEPS * samples.MAX_STEP_BYTES
    left_out = ["16 of the 40 recorded steps", "8,000 characters are left out", "4 of its 20 responses are left out"]
    assert all(words in page for words in left_out)
    assert 'text-anchor="end">80<' in page  # One step's spike still sets the axis.
    assert re.findall(r'data-step="(\d+)"', write_report(tmp_path, [1000]).read_text()) == ["1000"]
    with pytest.raises(UserError, match="steps 500 to 20000"):
        write_report(tmp_path, [7])


def test_images_count_towards_the_bound(tmp_path):
    write_run(tmp_path, metrics(1), {1: [line(n, images=[{"file": "images/a.png"}] * 9) for n in range(12)]})
    Image.frombytes("RGB", (512, 512), os.urandom(3 << 18)).save(tmp_path / "rollouts/images/a.png")
    page = write_report(tmp_path).read_text()
    assert "data:image/jpeg" in page
    assert "the rest are left out" in page
    assert len(page) < 1.3 * samples.MAX_STEP_BYTES


def test_no_text_in_options_is_shown_unless_asked_for(tmp_path):
    names = ("aws_secret_access_key", "openai_key", "accessToken", "odd")
    options = dict.fromkeys(names, "hunter2") | {"url": "https://judge.test/v1?api_key=hunter2", "tries": 4321}
    lines = [line(notes={"judge/error": "No reply from https://judge.test/v1?key=hunter2"})]
    write_run(tmp_path, metrics(2), {1: lines}, env={"options": options}, rewards=[{"options": {"h": ["hunter2"]}}])
    assert "hunter2" not in (page := write_report(tmp_path).read_text()) and "4321" in page
    assert write_report(tmp_path, show_options=True).read_text().count("hunter2") == 2


def test_a_sample_is_shown_with_what_explains_its_reward(tmp_path):
    about = {"answer": "the reference", "set": "sums", "advantage": -0.125, "notes": {"judge/why": "too curt"}}
    write_run(tmp_path, metrics(2), {1: [line(**about), line(reward=None, unfinished_reasoning=True)]})
    (tmp_path / "evals").mkdir()
    write_lines(tmp_path / "evals/step_0.jsonl", [line(response="held out", reward=None)])
    page = write_report(tmp_path).read_text()
    shown = ("the reference", "set sums", "0.125", "too curt", "no score", "reasoning never ends", "eval 0", "held out")
    assert [words for words in shown if words not in page] == []
