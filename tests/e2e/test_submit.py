"""`submit` refuses, before the queue, what cannot work."""

import re

import pytest
from support import runs
from support.ranks import cli


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("parallel.tp=3", ["parallel.tp", "16 training rank"]),
        ("parallel.pp=16 --rollout-nodes 1", ["pp", "8 training rank"]),
        ("parallel.tp=8", ["parallel.tp"]),
        ("rollout.tp=3 rollout.engine=vllm", ["rollout.tp"]),
        ("data.train=missing/rows.jsonl", ["data.train", "missing/rows.jsonl"]),
        ("data.eval=missing.parquet", ["data.eval", "missing.parquet"]),
        ("rewards=missing.py:score", ["missing.py", "reward"]),
        ("env.name=missing.py:play", ["missing.py", "environment"]),
        ("model.path=./missing", ["model", "missing"]),
        ("rollout.engine=replay rollout.replay_path=missing", ["rollout.replay_path"]),
        ("--gpu-memory 2 rollout.engine=vllm", ["does not fit"]),
    ],
)
def test_a_job_that_cannot_work_is_refused(tmp_path, arguments, words):
    command = "submit", runs.QUICKSTART, f"output_dir={tmp_path / 'run'}", "--nodes", 2, *arguments.split()
    cli(*command, env={"PATH": "/no/sbatch/here"}).refused(*words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ["mem=0"]),
        (
            "--time 1-00:00:00 --cpus 12 --memory 900G --gpu-memory 80",
            ["cpus-per-task=12", "mem=900G", "time=1-00:00:00"],
        ),
        ("--sbatch mem-per-gpu=100G", ["mem-per-gpu=100G"]),
    ],
)
def test_limits_reach_the_script(options, expected):
    script = cli("submit", runs.QUICKSTART, "--nodes", 2, "--dry-run", *options.split()).succeeded().output
    assert sorted(re.findall(r"^#SBATCH --((?:mem|time|cpus).*)", script, re.MULTILINE)) == expected


@pytest.mark.parametrize(("options", "expected"), [("", "B:USR1@600"), ("--sbatch signal=USR1@900", "B:USR1@900")])
def test_the_warning_goes_to_the_script_alone(options, expected):
    script = cli("submit", runs.QUICKSTART, "--dry-run", *options.split()).succeeded().output
    assert re.findall(r"^#SBATCH --signal=(.*)", script, re.MULTILINE) == [expected]


@pytest.mark.parametrize("command", ["sft", "dpo", "reward-model"])
def test_a_supervised_job_runs_its_command_and_needs_no_reward(command):
    arguments = "submit", runs.QUICKSTART, "rewards=missing.py:score", f"--{command}", "--dry-run"
    too_long_for_rl = "rollout.max_new_tokens=16000000"
    assert f"COMMAND={command}\n" in cli(*arguments, too_long_for_rl, "--gpu-memory", 80).succeeded().output
    if command == "dpo":
        cli(*arguments, "preference.loss=missing.py:hinge").refused("missing.py", "loss")
        cli(*arguments, "--sft").refused("--sft", "--dpo")


def test_a_dry_run_downloads_no_adapter():
    command = "submit", runs.QUICKSTART, "model.adapter=someone/an-adapter", "--nodes", 2, "--dry-run"
    assert "#SBATCH" in cli(*command, env={"HF_HUB_OFFLINE": "1"}).succeeded().output
