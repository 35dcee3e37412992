"""The launch scripts restart a run that has lost a rank, and no other."""

import os
import shutil
import subprocess
import threading
import time

import pytest
from support import runs
from support.ranks import ROOT, TIMEOUT, cli, program
from support.servers import assert_each_group_once
from support.slurm import cluster, wait_for

from faults.test_interruptions import assert_as_unbroken
from megatron_rl.checkpoint import writer

SMALL = "rollout.prompts_per_step=3", "rollout.group_size=4", "data.eval=null", "train.steps=4", "checkpoint.every=1"
DYING = """
import os, pathlib

async def reward(response, step):
    if step == 3 and os.environ["RANK"] == "1" and (mark := pathlib.Path(__file__).with_name("alive")).exists():
        mark.unlink()
        os.kill(os.getpid(), 9)
    return len(response) / 10
"""


def dying_once(folder):
    (folder / "dying.py").write_text(DYING)
    (folder / "alive").touch()
    return *SMALL, f"rewards={folder / 'dying.py'}:reward"


@pytest.mark.parametrize(
    ("states", "restarts", "launches"),
    [("started", "", 4), ("started", "1", 2), ("started", "0", 1), ("", "", 1), ("started gave up", "", 1)],
)
@pytest.mark.parametrize("script", ["one_node.sh", "multi_node.sh", "train.sbatch"])
def test_restarts_are_bounded_and_only_for_a_run_that_had_started(tmp_path, script, states, restarts, launches):
    """The launchers are stand-ins that fail."""
    for name, body in {"torchrun": None, "srun": None, "scontrol": "echo a", "sinfo": "echo a"}.items():
        failing = f'echo LAUNCHED; echo {states} >> "$MEGATRON_RL_STATE"; exit 7'
        (tmp_path / name).write_text(f"#!/bin/sh\n{body or failing}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RESTARTS": restarts, "MASTER_ADDR": "127.0.0.1"}
    variables |= {"NODES": "1", "NODE_RANK": "0", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a"}
    finished = program("env", "-C", tmp_path, "bash", ROOT / "launch" / script, "config.yaml", env=variables)
    assert (finished.status, finished.output.count("LAUNCHED")) == (7, launches), finished.output
    assert not list(tmp_path.glob(".state*"))


def test_a_run_says_whether_a_restart_could_help(tmp_path):
    (tmp_path / "bad.py").write_text("def reward(response, step):\n    return 1 / (2 - step)\n")
    variables = {"MEGATRON_RL_STATE": str(state := tmp_path / "state")}
    assert runs.quickstart(tmp_path / "a", f"rewards={tmp_path / 'bad.py'}:reward", env=variables).status
    assert state.read_text() == "started\ngave up\n"
    state.unlink()
    finished = cli(
        "train", runs.QUICKSTART, f"output_dir={tmp_path / 'b'}", *dying_once(tmp_path), ranks=2, env=variables
    )
    assert finished.status and state.read_text() == "started\n" * 2


def test_steps_are_also_saved_by_the_clock(tmp_path):
    for name, minutes, saved in (("often", 1e-6, [1, 2, 3]), ("seldom", 60, [3])):
        runs.quickstart(tmp_path / name, "train.steps=3", f"checkpoint.every_minutes={minutes}", ranks=2).succeeded()
        assert sorted(int(path.name[5:]) for path in (tmp_path / name).glob("checkpoints/step_*")) == saved


def test_a_resume_is_exact_where_the_ranks_do_not_divide_the_prompts(tmp_path):
    """Which rank samples a group decides how it is packed, and so how its sums are rounded."""
    settings = dying_once(tmp_path)
    (tmp_path / "alive").unlink()
    runs.quickstart(tmp_path / "whole", *settings, ranks=2).succeeded()
    shutil.copytree(tmp_path / "whole", tmp_path / "run", ignore=shutil.ignore_patterns("step_4*", "hf"))
    assert "Resuming" in runs.quickstart(tmp_path / "run", *settings, ranks=2).succeeded().output
    assert_as_unbroken(tmp_path / "run", settings, ranks=2)


def slow_the_disk():
    resolve = writer._CountingPlanner.resolve_data
    pieces = iter(range(16 if os.environ["RANK"] == "1" else 0))
    disk = threading.Lock()

    def slowly(planner, item):
        with disk:
            time.sleep(next(pieces, None) is not None)
        return resolve(planner, item)

    writer._CountingPlanner.resolve_data = slowly


def test_a_slow_save_is_not_taken_for_a_stuck_rank(tmp_path):
    runs.quickstart(tmp_path, "parallel.timeout=8", ranks=2, prepare=slow_the_disk).succeeded()
    assert (tmp_path / "checkpoints" / "step_2").is_dir()


@pytest.mark.slow
def test_torchrun_goes_on_after_a_rank_has_died(tmp_path):
    run, settings = tmp_path / "run", dying_once(tmp_path)
    finished = program("launch/one_node.sh", runs.QUICKSTART, f"output_dir={run}", *settings, env={"RANKS": "2"})
    assert finished.succeeded().output.count("A rank was lost") == 1
    assert_as_unbroken(run, settings, ranks=2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slurmctld") or os.getuid(), reason="needs root, slurm-wlm and munge")
def test_a_slurm_job_goes_on_after_a_rank_has_died(tmp_path, tmp_path_factory):
    run, settings = tmp_path / "run", dying_once(tmp_path)
    with cluster(tmp_path_factory.mktemp("slurm")) as (slurm, variables):
        options = "--nodes", 2, "--gpus-per-node", 0, "--time", 20, "--cpus", 1, "--memory", "12G"
        submitted = cli("submit", runs.QUICKSTART, f"output_dir={run}", *settings, *options, env=variables)
        job = submitted.succeeded().output.split()[-1]
        wait_for(lambda: not slurm("squeue", "--noheader"), TIMEOUT, "the end")
        state = slurm("scontrol", "show", "job", job)
    assert all(word in state for word in ("JobState=COMPLETED", "Restarts=0", "TimeLimit=00:20:00", "mem=24G")), state
    assert (run / "logs" / f"slurm_{job}.log").read_text().count("A rank was lost") == 1
    assert_as_unbroken(run, settings, ranks=2)


TWO_HOSTS = """
set -e
on_second() { nsenter --net --uts --target "$second" "$@"; }
unshare --net --uts sleep 1000 & second=$!
trap 'kill $(jobs -p)' EXIT
until [ "$(readlink /proc/$second/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add wire0 type veth peer name wire1 netns "$second"
hostname first; ip link set lo up; ip address add 10.9.0.1/24 dev wire0; ip link set wire0 up
on_second sh -c 'hostname second; ip link set lo up; ip address add 10.9.0.2/24 dev wire1; ip link set wire1 up'
export NODES=2 RANKS=1 MASTER_ADDR=10.9.0.1
nsenter --net --uts --target "$second" python -m megatron_rl serve --host 10.9.0.2 "$@" &
on_second env NODE_RANK=1 launch/multi_node.sh "$@" rollout.engine=remote & trainer=$!
NODE_RANK=0 launch/multi_node.sh "$@" rollout.engine=remote
wait "$trainer"
"""


@pytest.mark.slow
def test_two_hosts_with_a_server_go_on_after_a_rank_has_died(tmp_path):
    """The hosts are network namespaces, joined only to each other."""
    isolated = "unshare", "--user", "--map-root-user", "--net", "--uts"
    if not shutil.which("ip") or subprocess.call([*isolated, "ip", "link", "add", "type", "veth"]):
        pytest.skip("needs iproute2 and network namespaces")
    run = tmp_path / "run"
    arguments = runs.QUICKSTART, f"output_dir={run}", *dying_once(tmp_path), "rollout.transport=broadcast"
    output = program(*isolated, "bash", "-c", TWO_HOSTS, "hosts", *arguments).succeeded().output
    assert (output.count("A rank was lost"), output.count("is ready, as process")) == (2, 1), output
    assert_each_group_once(run, 4)
