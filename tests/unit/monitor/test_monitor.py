"""The metrics files, the log, the diagnosis of a step, and the trackers."""

import json
import logging
import re
import socket
import time

import numpy as np
import pytest
from support.reports import step_problems

from megatron_rl.config import Config
from megatron_rl.monitor import Monitor, trackers
from megatron_rl.monitor.console import setup_logging
from megatron_rl.monitor.diagnosis.groups import NO_ADVANTAGE
from megatron_rl.records import Group, Trajectory


def group(*rewards, **parts):
    ids, mask = np.array([1], np.int32), np.array([True])
    return Group("g", [Trajectory(ids, mask, reward=r, reward_parts=parts, response="a reply") for r in rewards])


def run(folder, done, last, reward=0.5, **logging):
    """Steps up to `last`, with an evaluation before the first and after each."""
    config = Config(model={"path": "m"}, data={"train": "t"}, output_dir=folder, logging=logging)
    with Monitor(config, 100, done) as monitor:
        monitor.log_eval(done, {"accuracy": reward})
        for step in range(done + 1, last + 1):
            monitor.log_step(step, {"reward_mean": reward, "mfu": None, "truncated_frac": 0.75}, [group(0, 1)])
            monitor.log_eval(step, {"accuracy": reward})


def column(path, key):
    return [json.loads(line)[key] for line in path.read_text().splitlines()]


@pytest.fixture(autouse=True)
def console_logging(monkeypatch):
    loggers = [logging.getLogger(name) for name in ("megatron_rl", "model_bridges")]
    for logger in loggers:
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", True)
    setup_logging(0)
    yield
    for logger in loggers:
        logger.setLevel(logging.NOTSET)


def test_a_line_is_strict_json_and_on_disk_at_once(tmp_path):
    with Monitor(Config(model={"path": "m"}, data={"train": "t"}, output_dir=tmp_path), 1, 0) as monitor:
        monitor.log_step(1, {"loss": np.float32(0.5), "grad_norm": float("inf"), "mfu": None, "tokens": 7}, [])
        line = (tmp_path / "metrics.jsonl").read_text()
    assert line == '{"step": 1, "loss": 0.5, "grad_norm": null, "mfu": null, "tokens": 7}\n'


def test_each_step_stands_once_after_a_resume(tmp_path):
    run(tmp_path, 0, 4, reward=0)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    run(tmp_path, 2, 5, reward=1)
    assert column(tmp_path / "metrics.jsonl", "step") == [1, 2, 3, 4, 5]
    assert column(tmp_path / "metrics.jsonl", "reward_mean") == [0, 0, 1, 1, 1]
    assert column(tmp_path / "eval.jsonl", "step") == [0, 1, 2, 3, 4, 5]
    assert column(tmp_path / "metrics.discarded.jsonl", "step") == [3, 4]
    run(tmp_path, 0, 1, reward=2)
    assert column(tmp_path / "eval.jsonl", "accuracy") == [2, 2]
    assert column(tmp_path / "metrics.discarded.jsonl", "step") == [3, 4, 1, 2, 3, 4, 5]


def test_a_log_file_gets_a_line_a_step_and_few_warnings(tmp_path, capsys):
    run(tmp_path, 0, 60)
    out, err = capsys.readouterr()
    assert out == ""
    assert len(re.findall(r"^step \d+/100  reward 0.5 .* ETA \d+:\d\d:\d\d$", err, re.MULTILINE)) == 59
    assert re.search(r"^step 1/100  reward 0.5 .*after \S+ s$", err, re.MULTILINE)
    assert re.findall(r"Warning: At step (\d+): .* 75% .* rollout.max_new_tokens", err) == ["1", "51"]


def test_messages_are_verbatim_and_other_ranks_show_only_errors(capsys):
    message = "[/red] :smile: [bold]" + " long" * 50
    logging.getLogger("model_bridges.x").info(message)
    setup_logging(3)
    logging.getLogger("megatron_rl.x").warning("hidden")
    logging.getLogger("megatron_rl.x").error("shown")
    assert capsys.readouterr().err == f"{message}\nError: rank 3: shown\n"


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ([group(0, 0), group(0, 0), group(1, 1), group(0, 1)], "wrong"),
        ([group(0.9, 0.9), group(0.9, 0.9)], "unknown"),
        ([group(1, 1), group(1, 1), group(0, 0)], "right"),
        ([group(1, 1, math=0, format=1)], "wrong"),
        ([group(1), group(0)], "alone"),
    ],
)
def test_no_advantage_is_explained_by_its_cause(groups, cause):
    problems = step_problems({"zero_advantage_frac": 0.75}, groups)
    assert list(problems) == ["no_advantage"]
    assert NO_ADVANTAGE[cause].observation in problems["no_advantage"]
    assert step_problems({"zero_advantage_frac": 0.5, "truncated_frac": 0.5}, groups) == {}


def test_tensorboard_reads_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(tmp_path, 0, 3, reward=0, tensorboard=True)
    run(tmp_path, 2, 4, reward=1, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("reward_mean")] == [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert set(events.Tags()["scalars"]) == {"reward_mean", "truncated_frac", "eval/accuracy"}


def test_wandb_gets_metrics_and_samples_under_one_id(tmp_path, wandb, capsys):
    run(tmp_path, 0, 1, wandb_project="p")
    run(tmp_path, 1, 2, wandb_project="p")
    assert "wandb failed" not in capsys.readouterr().err
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'wandb_run_id').read_text()}.wandb"}
    assert all(b"eval/accuracy" in log.read_bytes() and b"reward_mean" in log.read_bytes() for log in logs)
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/samples*")
    assert json.loads(table.read_text())["data"] == [["g", "", "a reply", 0], ["g", "", "a reply", 1]]


@pytest.mark.parametrize("broken", ["init", "Table"])
def test_a_wandb_failure_warns_once_and_stops_nothing(tmp_path, wandb, capsys, monkeypatch, broken):
    def fail(*args, **kwargs):
        raise ConnectionError("outage")

    monkeypatch.setattr(wandb, broken, fail)
    run(tmp_path, 0, 20, wandb_project="p")
    assert len(re.findall("wandb failed.*outage", capsys.readouterr().err)) == 1
    assert len(column(tmp_path / "metrics.jsonl", "step")) == 20


def test_wandb_gets_the_entity_name_group_and_tags(tmp_path, wandb):
    names = {"wandb_entity": "team", "wandb_name": "mine", "wandb_group": "seeds", "wandb_tags": ["a", "b"]}
    config = Config(
        model={"path": "m"}, data={"train": "t"}, output_dir=tmp_path, logging={"wandb_project": "p"} | names
    )
    with Monitor(config, 1, 0):
        assert [wandb.run.entity, wandb.run.name, wandb.run.group, list(wandb.run.tags)] == list(names.values())


def test_wandb_shows_an_episode_as_one_sample(tmp_path, wandb):
    episode = group(0.25, 1)
    episode.trajectories[1].episode_step, episode.trajectories[1].response = 1, "the last reply"
    config = Config(model={"path": "m"}, data={"train": "t"}, output_dir=tmp_path, logging={"wandb_project": "p"})
    with Monitor(config, 1, 0) as monitor:
        monitor.log_step(1, {"reward_mean": 1.25}, [episode])
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/samples*")
    assert json.loads(table.read_text())["data"] == [["g", "", "the last reply", 1.25]]


def test_a_wandb_server_that_never_answers_stops_nothing(tmp_path, wandb, capsys, monkeypatch):
    monkeypatch.setattr(trackers, "_WANDB_TIMEOUT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        start = time.monotonic()
        run(tmp_path, 0, 3, wandb_project="p")
        assert time.monotonic() - start < 30
    assert capsys.readouterr().err.count("wandb failed") == 1
    assert column(tmp_path / "metrics.jsonl", "step") == [1, 2, 3]
