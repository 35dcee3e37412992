"""Runs that are asked to stop, killed, or preempted on a real Slurm."""

import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import models, runs
from support.ranks import ROOT, TIMEOUT, cli, program, start
from support.slurm import cluster, wait_for

from megatron_rl.checkpoint import state
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.training.optim.optimizer import STATES
from megatron_rl.training.update import Update
from model_bridges import slices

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


def break_a_rank():
    prepare, fault = Update.prepare, os.environ["FAULT"]

    def breaking(update, *arguments):
        if os.environ["RANK"] == os.environ["VICTIM"] and update._trainer.optimizer.updates:
            wait_for(Path(os.environ["GO"]).exists, 60, "the test to list the engines")
            while fault == "stuck":
                time.sleep(1)
            os.kill(os.getpid(), getattr(signal, fault))
        return prepare(update, *arguments)

    Update.prepare = breaking


@pytest.mark.parametrize(
    ("fault", "victim", "words"),
    [
        ("SIGKILL", 1, "has ended"),
        ("stuck", 1, "is stuck, or furthest behind, at .*test_interruptions.py"),
        ("SIGSTOP", 0, "dead or frozen"),
        pytest.param("SIGSTOP", 1, "dead or frozen", marks=pytest.mark.slow),
        pytest.param("SIGKILL", 0, "has ended", marks=pytest.mark.slow),
    ],
)
def test_a_dead_or_stuck_rank_ends_the_job_by_name(tmp_path, fault, victim, words):
    (log := tmp_path / "log").touch()
    command = "train", runs.QUICKSTART, f"output_dir={tmp_path / 'run'}", *SMALL, "parallel.timeout=8", "parallel.pp=2"
    variables = {"FAULT": fault, "VICTIM": str(victim), "GO": str(tmp_path / "go")}
    ranks = start(command, log, ranks=2, env=variables, prepare=break_a_rank)
    wait_for(lambda: steps_done(tmp_path / "run"), 100, "a step")
    children = [child for rank in ranks for child in psutil.Process(rank.pid).children(recursive=True)]
    (tmp_path / "go").touch()
    ranks[1 - victim].join(TIMEOUT)
    # As a launcher does.
    ranks[victim].kill()
    assert ranks[1 - victim].exitcode == 1
    assert re.search(rf"Rank {victim} \(process {ranks[victim].pid} on .*{words}", log.read_text()), log.read_text()
    assert len(children) >= 2
    assert not [own for own in psutil.wait_procs(children, timeout=10)[1] if own.status() != psutil.STATUS_ZOMBIE]


def hold_saves_until_two_steps_later():
    write = state.write_checkpoint

    def held(folder, source, parts, progress, *others):
        if progress.step == 3:
            wait_for(lambda: steps_done(folder.parents[1]) >= 5, 60, "training to go on during a save")
        write(folder, source, parts, progress, *others)

    state.write_checkpoint = held


def test_a_checkpoint_is_written_in_the_background_from_its_own_step(tmp_path):
    settings = "optimizer.lr=1e-2", "algorithm.entropy_coef=0.1", "checkpoint.every=3"
    runs.quickstart(
        tmp_path / "a", *settings, "train.steps=6", ranks=2, prepare=hold_saves_until_two_steps_later
    ).succeeded()
    runs.quickstart(tmp_path / "b", *settings, "train.steps=3", ranks=2).succeeded()
    own, expected = (Checkpoint(tmp_path / name / "checkpoints" / "step_3") for name in "ab")
    assert own.progress == expected.progress
    for (name, spec), kind in itertools.product(expected.specs.items(), STATES):
        assert torch.equal(*(saved.read(name, slices.whole(spec.shape), kind) for saved in (own, expected))), name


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
    cli("submit", runs.QUICKSTART, "--nodes", 1, "--sbatch", "ntasks-per-node=x", "--dry-run").refused("ntasks")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes():
    program("shellcheck", "-x", *(ROOT / "launch").iterdir()).succeeded()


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
        assert "mem=40000M" in slurm("scontrol", "show", "job", job), "the site's default is 100 MB a node"
        slurm("scancel", "--batch", "--signal=USR1", job)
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


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slurmctld") or os.getuid(), reason="needs root, slurm-wlm and munge")
def test_a_job_with_a_rollout_node_requeues_and_a_conversion_runs(tmp_path, tmp_path_factory):
    run, settings = tmp_path / AWKWARD, (*SMALL, "train.steps=60", "rollout.max_staleness=1")
    with cluster(tmp_path_factory.mktemp("slurm")) as (slurm, variables):
        options, variables = (
            ("--nodes", 2, "--rollout-nodes", 1, "--gpus-per-node", 0),
            variables | {"SERVE_HOST": "127.0.0.1"},
        )
        submitted = cli("submit", runs.QUICKSTART, f"output_dir={run}", *settings, *options, env=variables)
        job = submitted.succeeded().output.split()[-1]

        def has(job, *words):
            slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
            return all(word in slurm("scontrol", "show", "job", job) for word in words)

        wait_for(lambda: steps_done(run), 200, "a step")
        slurm("scancel", "--signal=USR1", job)
        wait_for(lambda: has(job, "Restarts=1", "JobState=COMPLETED"), 400, "the end")
        command = ROOT / "launch" / "convert.sbatch", "export", run, tmp_path / "converted"
        converting = slurm("sbatch", f"--export=ALL,PYTHON={sys.executable}", f"--chdir={tmp_path}", *map(str, command))
        wait_for(lambda: has(converting.split()[-1], "JobState=COMPLETED"), 200, "the conversion")
    log = (run / "logs" / f"slurm_{job}.log").read_text()
    assert (log.count("Training on 1 cpu"), log.count("Sampling on transformers"), log.count("Resuming")) == (2, 2, 1)
    assert [line["step"] for line in runs.metrics(run)] == list(range(1, 61))
    torch.testing.assert_close(*map(models.stored_tensors, (run / "hf", tmp_path / "converted")), atol=0, rtol=0)
