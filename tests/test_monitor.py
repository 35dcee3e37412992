import json
import logging
import os
import pty
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest

from megatron_rl.config import Config
from megatron_rl.monitor import Monitor, trackers
from megatron_rl.monitor.console import setup_logging
from megatron_rl.monitor.diagnosis import diagnose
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
    assert re.findall(r"Warning: At step (\d+), 75% .* rollout.max_new_tokens", err) == ["1", "51"]


def test_a_terminal_gets_a_bar_with_messages_above_it(tmp_path):
    script = f"""
import logging, sys, time
from megatron_rl.utils import progress
from megatron_rl.monitor.console import setup_logging
assert not {{"numpy", "pydantic", "wandb", "tensorboard"}} & set(sys.modules)
from megatron_rl.config.schema import Config
from megatron_rl.monitor import Monitor
setup_logging(0)
with Monitor(Config(model={{"path": "m"}}, data={{"train": "t"}}, output_dir="{tmp_path}"), 3, 0) as monitor:
    monitor.log_step(1, {{"reward_mean": 0.5}}, [])
    monitor.log_step(2, {{"reward_mean": 0.25}}, [])
    with progress.watching(), progress.phase("Sampling", announce=False, detail=lambda: "[/3]"):
        time.sleep(2.5)
    logging.getLogger("megatron_rl.x").info("word " * 40)
"""
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", script], stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen += chunk
    assert process.returncode == 0, screen
    assert re.search(r"step 2/3 .*━.* reward 0.25 .* ETA.* Sampling \(\d s\): \[/3\]", screen.decode())
    assert "\x1b[2K" + "word " * 40 in screen.decode()  # The bar is erased first, and the line is not wrapped.


def test_messages_are_verbatim_and_other_ranks_show_only_errors(capsys):
    message = "[/red] :smile: [bold]" + " long" * 50
    logging.getLogger("model_bridges.x").info(message)
    setup_logging(3)
    logging.getLogger("megatron_rl.x").warning("hidden")
    logging.getLogger("megatron_rl.x").error("shown")
    assert capsys.readouterr().err == f"{message}\nError: rank 3: shown\n"


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([group(0, 0), group(-1, -1), group(1, 1), group(0, 1)], "every response is wrong"),
        ([group(1, 1), group(1, 1), group(0, 0)], "every response is right"),
        ([group(1, 1, math=0, format=1)], "every response is wrong"),
        ([group(1), group(0)], "one response"),
    ],
)
def test_no_advantage_is_explained_by_its_cause(groups, words):
    (message,) = diagnose({"zero_advantage_frac": 0.75}, groups).values()
    assert words in message
    assert diagnose({"zero_advantage_frac": 0.5, "truncated_frac": 0.5}, groups) == {}


def test_tensorboard_reads_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(tmp_path, 0, 3, reward=0, tensorboard=True)
    run(tmp_path, 2, 4, reward=1, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("reward_mean")] == [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert set(events.Tags()["scalars"]) == {"reward_mean", "truncated_frac", "eval/accuracy"}


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    import wandb

    yield wandb
    wandb.teardown()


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


def test_wandb_shows_an_episode_as_one_sample(tmp_path, wandb):
    episode = group(0.25, 1)
    episode.trajectories[1].episode_step, episode.trajectories[1].response = 1, "the last reply"
    config = Config(model={"path": "m"}, data={"train": "t"}, output_dir=tmp_path, logging={"wandb_project": "p"})
    with Monitor(config, 1, 0) as monitor:
        monitor.log_step(1, {"reward_mean": 1.25}, [episode])
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/samples*")
    assert json.loads(table.read_text())["data"] == [["g", "", "the last reply", 1.25]]


def test_a_wandb_server_that_never_answers_stops_nothing(tmp_path, wandb, capsys, monkeypatch):
    monkeypatch.setattr(trackers, "_WANDB_PATIENCE_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        start = time.monotonic()
        run(tmp_path, 0, 3, wandb_project="p")
        assert time.monotonic() - start < 30
    assert capsys.readouterr().err.count("wandb failed") == 1
    assert column(tmp_path / "metrics.jsonl", "step") == [1, 2, 3]


OUTAGE = """
import json, os, sys, threading, psutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from megatron_rl.config.schema import Config
from megatron_rl.monitor import Monitor
from megatron_rl.monitor import trackers

down = threading.Event()
class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        query = self.rfile.read(int(self.headers["Content-Length"]))
        if down.is_set():
            threading.Event().wait()
        run = {"id": "1", "name": "r", "displayName": "r", "project": {"name": "p", "entity": {"name": "e"}}}
        data = {"upsertBucket": {"bucket": run}} if b"upsertBucket" in query else {"viewer": {"entity": "e"}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())
    def log_message(self, *_): pass
server = ThreadingHTTPServer(("127.0.0.1", 0), Server)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=f"http://127.0.0.1:{server.server_port}", WANDB_API_KEY="0" * 40)

trackers._WANDB_PATIENCE_SECONDS = 5
config = Config(model={"path": "m"}, data={"train": "t"}, output_dir=sys.argv[1], logging={"wandb_project": "p"})
with Monitor(config, 40, 0) as monitor:
    print("started", file=sys.stderr)
    down.set()
    if sys.argv[2] == "its process":
        for child in psutil.Process().children():
            child.kill()
    for step in range(1, 41):
        monitor.log_step(step, {"reward_mean": 0.5}, [])
"""


@pytest.mark.parametrize("lost", ["its server", "its process"])
def test_losing_wandb_in_the_middle_neither_stops_a_run_nor_keeps_it_from_ending(tmp_path, wandb, lost):
    done = subprocess.run([sys.executable, "-c", OUTAGE, tmp_path, lost], capture_output=True, text=True, timeout=45)
    assert done.returncode == 0, done.stderr
    assert done.stderr.partition("started")[2].count("wandb failed") == 1, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert len(column(tmp_path / "metrics.jsonl", "step")) == 40
