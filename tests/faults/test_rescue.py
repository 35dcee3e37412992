"""Whatever ends a run, its finished steps are kept, and its record stays true."""

import os
import shutil
import signal

import pytest
import torch
from support import models, runs
from support.ranks import ROOT, TIMEOUT, cli, read_lines, start, write_lines
from support.slurm import wait_for

REWARD = f"rewards={ROOT / 'tests/support/rewards.py'}:fails_in_step_3"
SETTINGS = REWARD, "train.steps=4", "rollout.prompts_per_step=4", "rollout.group_size=4", "eval.max_prompts=2"
SETTINGS += "eval.every=3", "eval.before_training=false"


def command(run, *settings):
    return "train", runs.QUICKSTART, f"output_dir={run}", *SETTINGS, *settings


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").glob("step_*"))


def files(run):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in run.rglob("*") if path.is_file()}


def assert_same_model(run, other):
    torch.testing.assert_close(models.stored_tensors(run / "hf"), models.stored_tensors(other / "hf"), atol=0, rtol=0)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    cli(*command(run, "checkpoint.every=2")).succeeded()
    return run


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def test_a_run_that_fails_twice_ends_as_an_unbroken_one(whole, tmp_path):
    cli(*command(run := tmp_path / "run"), env={"FAULT": "raise"}).refused("HTTP 500", "Step 2 is saved", "resumes")
    cli(*command(run), env={"FAULT": "eval"}).refused("HTTP 500", "Step 3 is saved")
    assert saved(run) == ["step_2", "step_3"]
    cli(*command(run)).succeeded()
    assert_same_model(run, whole)
    assert [line["step"] for line in runs.metrics(run)] == [1, 2, 3, 4]
    assert read_lines(run / "eval.jsonl") == read_lines(whole / "eval.jsonl")


def test_a_failure_on_one_rank_saves_on_all(tmp_path):
    failed = cli(*command(tmp_path, "rollout.max_staleness=1", "parallel.pp=2"), ranks=2, env={"FAULT": "raise"})
    failed.refused("HTTP 500", "Step 2 is saved")
    assert saved(tmp_path) == ["step_2"]


def test_the_watchdog_of_one_rank_names_the_place_and_saves(tmp_path):
    failed = cli(*command(tmp_path, "parallel.timeout=8"), env={"FAULT": "block"})
    failed.refused("is stuck", "rewards.py", "Step 2 is saved", status=1)


def test_a_signal_ends_a_step_that_stands_still(tmp_path):
    (log := tmp_path / "log").touch()
    (process,) = start(command(run := tmp_path / "run"), log, env={"FAULT": "hang", "HUNG": str(tmp_path / "hung")})
    wait_for((tmp_path / "hung").exists, 200, "step 3")
    os.kill(process.pid, signal.SIGUSR1)
    process.join(TIMEOUT)
    assert (process.exitcode, saved(run)) == (0, ["step_2"]), log.read_text()
    assert "Stopped after step 2" in log.read_text()


def test_a_checkpoint_with_zeros_in_it_is_set_aside(whole, copy):
    with next((copy / "checkpoints/step_4").glob("*.distcp")).open("r+b") as file:
        file.seek(200_000)
        file.write(bytes(4096))
    output = cli(*command(copy, "checkpoint.every=2")).succeeded().output
    assert "set aside as step_4.damaged" in output and "changed config" not in output
    assert_same_model(copy, whole)


def test_a_finished_run_says_so_and_changes_no_file(copy):
    before = files(copy)
    output = cli(*command(copy, "optimizer.lr=0.5")).succeeded().output
    assert "already finished at step 4" in output and "optimizer.lr: 0.002 -> 0.5" in output
    assert files(copy) == before


def test_a_resume_lists_its_changes_and_keeps_its_reference(tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": str(n), "answer": "1"} for n in range(8)])
    first = *command(run := tmp_path / "run"), "algorithm.kl_coef=0.1", f"data.train={data}"
    cli(*first, "train.steps=1").succeeded()
    config = (run / "config.yaml").read_text()
    cli(*first, f"model.path={run / 'hf'}").refused("KL reference", "builtin:tiny")
    assert (run / "config.yaml").read_text() == config
    data.write_text(data.read_text().replace("7", "9"))
    moved = shutil.copytree(run / "initial_model", tmp_path / "moved")
    output = cli(*first, "train.steps=2", "seed=5", f"model.path={moved}").succeeded().output
    assert [w for w in ("seed: 0 -> 5", "train.steps: 1 -> 2", "contents of data.train") if w not in output] == []
    assert "seed: 5" in (run / "config.yaml").read_text()


def test_the_records_explain_each_sample(whole):
    lines, metrics = read_lines(whole / "rollouts/step_2.jsonl"), runs.metrics(whole)[1]
    assert {line["notes"]["fails_in_step_3/why"] for line in lines} == {"step 2"}
    assert all(line["answer"] == line["prompt"][-1] and line["row"] in line["group"] for line in lines)
    for group in {line["group"] for line in lines}:
        scored = [line for line in lines if line["group"] == group and line["reward"] is not None]
        rewards = torch.tensor([line["reward"] for line in scored], dtype=torch.float64)
        expected = ((rewards - rewards.mean()) / (rewards.std() + 1e-6)).nan_to_num()
        assert [line["advantage"] for line in scored] == pytest.approx(expected.tolist())
    rewards = [line["reward"] for line in lines if line["reward"] is not None]
    assert metrics["reward_mean"] == pytest.approx(sum(rewards) / len(rewards)) and metrics["time_reward"] > 0
    assert sorted(path.name for path in (whole / "evals").iterdir()) == ["step_3.jsonl", "step_4.jsonl"]
