"""Runs that are asked to stop, killed, or preempted on a real Slurm."""

import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest
import torch
from support import models, runs
from support.ranks import ROOT, cli, program, start
from support.slurm import cluster, wait_for

SMALL = "rollout.prompts_per_step=4", "rollout.group_size=8", "data.eval=null"
AWKWARD = """a b$(touch sprung) 'c' "d" 100%j"""


def steps_done(run):
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def assert_as_unbroken(run, settings, ranks=1):
    cli("train", runs.QUICKSTART, f"output_dir={run.parent / 'whole'}", *settings, ranks=ranks).succeeded()
    own, expected = (models.stored_tensors(folder / "hf") for folder in (run, run.parent / "whole"))
    torch.testing.assert_close(own, expected, atol=0, rtol=0)
    assert [line["step"] for line in runs.metrics(run)] == [line["step"] for line in runs.metrics(run.parent / "whole")]


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path):
    (log := tmp_path / "log").touch()
    command = "train", runs.QUICKSTART, f"output_dir={tmp_path / 'run'}", *SMALL, "train.steps=100000"
    ranks = start(command, log, ranks=2, env={"MEGATRON_RL_REQUEUE": str(tmp_path / "requeue")})
    wait_for(lambda: steps_done(tmp_path / "run"), 200, "a step")
    os.kill(ranks[1].pid, signal.SIGUSR1)
    for rank in ranks:
        rank.join(100)
        assert rank.exitcode == 0, log.read_text()
    assert (tmp_path / "run" / "checkpoints" / f"step_{steps_done(tmp_path / 'run')}").is_dir()
    assert (tmp_path / "requeue").exists()
    assert not (tmp_path / "run" / "hf").exists()


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path, kills):
    run, settings, moments = (
        tmp_path / "run",
        (*SMALL, f"train.steps={8 * kills}", "checkpoint.every=1"),
        random.Random(0),
    )
    (log := tmp_path / "log").touch()
    for kill in range(kills):
        before, (process,) = steps_done(run), start(("train", runs.QUICKSTART, f"output_dir={run}", *settings), log)
        while process.is_alive() and steps_done(run) <= before:
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.3))
        while kill % 2 and process.is_alive() and not list(run.glob("checkpoints/*.partial")):
            time.sleep(0.001)
        assert process.is_alive(), log.read_text()
        process.kill()
        process.join()
    cli("train", runs.QUICKSTART, f"output_dir={run}", *settings).succeeded()
    assert_as_unbroken(run, settings)


def test_submit_keeps_awkward_names_as_text(tmp_path):
    """The script runs with stand-ins for Slurm's commands, which print what they were given."""
    setting = f"data.system_prompt={AWKWARD}\n`id`"
    options = "--nodes", 3, "--container", AWKWARD, "--sbatch", f"job-name={AWKWARD}", "--sft", "--dry-run"
    script = cli("submit", runs.QUICKSTART, setting, *options).succeeded().output
    assert "#SBATCH --nodes=3\n" in script
    assert len(re.findall("#SBATCH --job-name", script)) == 1
    commands = "scontrol() { echo a; }; sinfo() { echo a; }; srun() { printf '%s\\0' \"$@\"; }\n"
    given = subprocess.check_output(
        ["bash", "-c", commands + script], env={**os.environ, "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a"}, text=True
    )
    arguments = given.split("\0")[:-1]
    assert arguments[-3:] == ["sft", str(runs.QUICKSTART), setting]
    assert arguments[arguments.index("--container-image") + 1] == AWKWARD
    assert not (ROOT / "sprung").exists()
    cli("submit", runs.QUICKSTART, "--nodes", 1, "--sbatch", "comment=a\nb", "--dry-run").refused("line breaks")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes():
    program("shellcheck", *(ROOT / "launch").iterdir()).succeeded()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slurmctld") or os.getuid(), reason="needs root, slurm-wlm and munge")
def test_a_two_node_job_is_preempted_requeues_and_finishes(tmp_path, tmp_path_factory):
    run, settings = tmp_path / AWKWARD, (*SMALL, "train.steps=30", "checkpoint.every=0", "parallel.pp=2")
    with cluster(tmp_path_factory.mktemp("slurm")) as (slurm, variables):
        options = "--nodes", 2, "--gpus-per-node", 0
        job = (
            cli("submit", runs.QUICKSTART, f"output_dir={run}", *settings, *options, env=variables)
            .succeeded()
            .output.split()[-1]
        )

        def restarted(times):
            # Slurm would hold a requeued job for two minutes.
            slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
            return f"Restarts={times}" in slurm("scontrol", "show", "job", job)

        wait_for(lambda: steps_done(run), 200, "a step")
        slurm("scancel", "--signal=USR1", job)
        wait_for(lambda: restarted(1), 100, "the job to requeue itself")
        first = steps_done(run)
        wait_for(lambda: restarted(1) and steps_done(run) > first, 300, "a step after the requeue")
        slurm("sbatch", "--partition=high", "--nodes=2", "--wrap=true")
        wait_for(lambda: restarted(2), 100, "the preempted job to requeue")
        second = steps_done(run)
        wait_for(lambda: restarted(2) and "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), 400, "the end")
    log = (run / "logs" / f"slurm_{job}.log").read_text()
    assert re.findall(r"Resuming from .*step_(\d+)", log) == [str(first), str(second)]
    assert_as_unbroken(run, settings, ranks=2)
