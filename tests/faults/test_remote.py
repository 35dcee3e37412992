"""`serve` and a trainer in separate processes, on loopback."""

import asyncio
import os
import pickle
import re
import signal
import socket

import httpx
import psutil
import pytest
import torch
from msgspec import msgpack
from support import models, runs
from support.ranks import ROOT, cli
from support.servers import MOMENTS, assert_each_group_once, lose_one_of_two, losing, reply, serving

from megatron_rl.engines import messages
from megatron_rl.engines.registry import Registry
from megatron_rl.engines.router import Router
from megatron_rl.engines.rpc import network
from megatron_rl.training.update import Update
from megatron_rl.utils.sockets import listen
from model_bridges.errors import UserError

REMOTE = "rollout.engine=remote"


def test_a_run_on_two_vllm_servers_outlives_one_of_them(tmp_path):
    run, settings = tmp_path / "run", ("rollout.max_new_tokens=12", "rollout.ignore_eos=true")
    with serving(run, "rollout.engine=vllm", *settings) as ready:
        address, victim = next(iter(ready().items()))
        settings += REMOTE, "rollout.transport=broadcast", "train.steps=3", "optimizer.lr=1e-2", "parallel.pp=2"
        settings += ("algorithm.entropy_coef=0.1",)
        output = runs.quickstart(run, *settings, ranks=2, **losing(victim, "sampling")).succeeded().output
    assert output.count("Sampling on vllm") >= 2
    assert f"That is the server at {address}. Its requests go to another engine" in output
    assert_each_group_once(run, 3)
    assert all(step["logprob_gap"] < 0.03 for step in runs.metrics(run))


@pytest.mark.parametrize("moment", [m if m == "update" else pytest.param(m, marks=pytest.mark.slow) for m in MOMENTS])
def test_a_broadcast_outlives_one_of_two_servers(tmp_path, moment):
    lose_one_of_two(tmp_path / "run", moment, "optimizer.lr=1e-2", "algorithm.entropy_coef=0.1")


@pytest.mark.slow
def test_servers_that_die_come_back_with_the_current_weights(tmp_path):
    run = tmp_path / "run"
    settings = "train.steps=3", "optimizer.lr=1e-2", "algorithm.entropy_coef=0.1"
    runs.quickstart(tmp_path / "colocated", *settings).succeeded()
    with serving(run, count=1) as ready:
        ((address, first),) = ready().items()
        output = runs.quickstart(run, REMOTE, *settings, **losing(first, "sampling")).succeeded().output
        assert "by folder" in output
        assert ready()[address] != first
        assert not (run / "servers" / "weights").exists()

        # Another folder has no list of servers and no token.
        other, named = tmp_path / "other", (REMOTE, f"rollout.servers=['{address}']", *settings)
        runs.quickstart(other, *named).refused(address, "another token")
        token = {"MEGATRON_RL_TOKEN": Registry(run).token()}
        runs.quickstart(other, *named, "rollout.temperature=0.5", env=token).refused(address, "temperature=1.0")
        options = losing(ready()[address], "later-bucket")
        options["env"] |= token
        output = runs.quickstart(other, *named, "rollout.transport=broadcast", **options).succeeded().output
        assert "Its requests go to another engine" in output
    for folder in (run, other):
        assert_each_group_once(folder, 3)
        for own, expected in zip(runs.metrics(folder), runs.metrics(tmp_path / "colocated"), strict=True):
            assert own["logprob_gap"] < 1e-4
            assert (own["reward_mean"], own["grad_norm"]) == (expected["reward_mean"], expected["grad_norm"])


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_server_answers_only_those_with_the_token_and_runs_no_code(tmp_path):
    run, sprung = tmp_path / "run", tmp_path / "sprung"
    with serving(run, count=1) as ready:
        ((address, pid),) = ready().items()
        token, describe = Registry(run).token, messages.Call(0, messages.Describe())
        assert (run / "servers" / "token").stat().st_mode & 0o077 == 0
        listening = [own.laddr for own in psutil.Process(pid).net_connections() if own.status == "LISTEN"]
        assert listening == [("127.0.0.1", network.split_address(address)[1])]

        with socket.create_connection(network.split_address(address)) as silent:
            with pytest.raises(httpx.TransportError):
                httpx.post(f"http://{address}/collective_rpc", json={}, trust_env=False)
            with pytest.raises(UserError, match="another token"):
                network.connect(address, lambda: "wrong", 10)
            skipping = network.Channel(silent)
            skipping.send_bytes(pickle.dumps(Touch(sprung)))
            with pytest.raises((EOFError, OSError)):
                reply(skipping, describe)

        unknown = {"type": "Call", "key": 0, "command": {"type": "__init__"}}
        parents_only = messages.Introduce("vllm", {})
        frames = [(messages.VERSION, unknown), (messages.VERSION, parents_only), (messages.VERSION + 1, describe)]
        for frame in (pickle.dumps(Touch(sprung)), *map(msgpack.encode, frames)):
            channel = network.connect(address, token, 10)
            channel.send_bytes(frame)
            with pytest.raises((EOFError, OSError)):
                reply(channel, describe)
        assert not sprung.exists()

        first, second = (network.connect(address, token, 10) for _ in range(2))
        assert reply(first, messages.Call(0, messages.Begin("one job"))) == messages.Answer(0, None)
        assert "in use by another job" in reply(second, messages.Call(0, messages.Begin("another"))).text
        assert ready()[address] == pid


def test_a_trainer_without_servers_says_so(tmp_path):
    finished = runs.quickstart(tmp_path, REMOTE, "rollout.engine_timeout=1")
    finished.refused("megatron-rl serve", "No rollout server came up", tmp_path / "servers", status=1)
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        cli("serve", runs.QUICKSTART, f"output_dir={tmp_path}", "--port", port).refused("Cannot listen", port)


def stop_the_engine():
    generate, done = Router.generate, []

    async def stopping(engine, request, slot):
        if engine.version == 0:
            # Only now, as starting takes longer.
            engine.pool.processes[0]._timeout = 10
            await asyncio.sleep(1.5)
        if engine.version == 1 and not done and os.environ["RANK"] == "1":
            done.append(os.kill(engine.pool.processes[0].process.pid, signal.SIGSTOP))
        return await generate(engine, request, slot)

    Router.generate = stopping


@pytest.mark.slow
def test_a_colocated_engine_that_hangs_is_replaced(tmp_path):
    output = runs.quickstart(tmp_path, "optimizer.lr=1e-2", ranks=2, prepare=stop_the_engine).succeeded().output
    assert re.search(r"silent for rollout.engine_timeout.*engine_1_0.log", output)
    assert_each_group_once(tmp_path, 2)
    assert all(step["logprob_gap"] < 1e-4 for step in runs.metrics(tmp_path))


def test_finished_groups_are_trained_on_while_the_servers_sample_the_rest(tmp_path):
    """The update is that of the ordinary loop, which replays the same samples."""
    run, settings = tmp_path / "run", ("parallel.pp=2", "algorithm.kl_coef=0.1", "optimizer.eps=1e-3")
    settings += "model.path=builtin:tiny_mtp", "train.mtp_weight=0.5", "rollout.prompts_per_step=8"
    with serving(run, "model.path=builtin:tiny_mtp", count=1):
        slow = f"rewards={ROOT / 'tests/support/rewards.py'}:some_are_slow"
        output = runs.quickstart(run, REMOTE, slow, *settings, ranks=2, prepare=report_parts).succeeded().output
    parts = [int(count) for count in re.findall(r"PART of (\d+)", output)]
    assert len(parts) >= 4 and sum(parts) == 2 * 32
    replay = "rollout.engine=replay", f"rollout.replay_path={run / 'rollouts'}"
    runs.quickstart(tmp_path / "replayed", *settings, *replay, "parallel.pp=1").succeeded()
    for streamed, whole in zip(runs.metrics(run), runs.metrics(tmp_path / "replayed"), strict=True):
        for name in ("loss", "grad_norm", "kl", "mtp_loss"):
            assert streamed[name] == pytest.approx(whole[name], rel=1e-3, abs=1e-6)
    weights = (models.stored_tensors(folder / "hf") for folder in (run, tmp_path / "replayed"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def report_parts():
    forward_backward = Update.forward_backward

    def reporting(update, mini, is_last):
        if os.environ["RANK"] == "0":
            print(f"PART of {mini.normaliser.sequences}", flush=True)
        forward_backward(update, mini, is_last)

    Update.forward_backward = reporting
