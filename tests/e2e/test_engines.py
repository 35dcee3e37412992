"""The engines in their own processes: transformers, and the real vLLM on the CPU."""

import asyncio
import os
import re
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from support import formulas, models, runs
from support.ranks import ROOT, TIMEOUT, assert_no_deprecation_warning, read_lines
from support.trainers import make_config, make_router

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification.reference import Reference
from megatron_rl.engines.router import Router
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.records import Request
from megatron_rl.weight_sync import buckets
from model_bridges.errors import RunError
from model_bridges.weights import StoredWeights

PLUGIN = ROOT / "tests" / "support" / "vllm_plugin"
PROMPT = list(range(20, 90))
OTHER_FAMILY = pytest.mark.slow
"""CI has time for Qwen3.5 alone. `make test-latest` runs all."""


@pytest.fixture(autouse=True)
def vllm_on_the_cpu(monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)


class Scaled(StoredWeights):
    """The stored model after a large update."""

    def __init__(self, folder, factor):
        source = open_model(str(folder))
        read = source.tensors.read
        source.tensors.read = lambda name, box: read(name, box) * factor
        super().__init__(source, torch.float32)


def engine_for(folder, logs, settings):
    source = open_model(str(folder))
    demand = Demand(sequences=8, prompt_tokens=1000, max_length=1024)
    config = make_config(folder, f"{settings} output_dir={logs}")
    return make_router(config, source, demand)


def reference_logits(folder, factor, ids):
    model = Reference(folder, torch.float32, torch.device("cpu")).model
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= factor
        return model(torch.tensor([ids]), use_cache=False).logits[0]


def check(folder, factor, request, generation, temperature):
    """The mean error of the log-probs, and each sampled token's rank."""
    ids = request.prompt + generation.token_ids.tolist()
    every = (reference_logits(folder, factor, ids)[len(request.prompt) - 1 : -1] / temperature).log_softmax(-1)
    own = every.gather(1, torch.tensor(generation.token_ids[:, None]).long())
    return np.abs(own[:, 0].numpy() - generation.logprobs).mean(), (every > own).sum(1)


@pytest.mark.parametrize(
    ("engine", "model", "top_k", "tolerance"),
    [
        ("transformers", "moe_separate", 3, 1e-4),
        ("transformers", "sigmoid", 3, 1e-4),
        ("vllm", "moe", 0, 0.08),
        pytest.param("vllm", "next", 0, 0.08, marks=pytest.mark.slow),
        pytest.param("transformers", "next_mixed", 3, 1e-4, marks=pytest.mark.slow),
        pytest.param("transformers", "qwen3_moe_mixed", 3, 1e-4, marks=pytest.mark.slow),
        pytest.param("vllm", "sigmoid", 0, 0.05, marks=pytest.mark.slow),
        pytest.param("vllm", "qwen3_moe", 0, 0.08, marks=pytest.mark.slow),
        pytest.param("vllm", "tied", 0, 0.05, marks=pytest.mark.slow),
        pytest.param("vllm", "qwen3", 3, 0.05, marks=OTHER_FAMILY),
        pytest.param("vllm", "llama", 3, 0.05, marks=OTHER_FAMILY),
        pytest.param("vllm", "qwen2_wide", 0, 0.05, marks=OTHER_FAMILY),
    ],
)
def test_an_engine_samples_from_the_weights_of_the_last_sync(
    tmp_path, monkeypatch, model_folder, engine, model, top_k, tolerance
):
    folder = model_folder(model)
    # Smaller than a fused tensor of experts.
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 30_000)
    request = Request(PROMPT * 6, 12, temperature=0.5, top_p=1.0, top_k=top_k, stop_tokens=(), seed=0)

    async def exercise():
        settings = f"rollout.engine={engine} rollout.temperature=0.5 rollout.top_k={top_k} rollout.sampling_mask=false"
        with engine_for(folder, tmp_path, settings) as own:
            # The same long prompt both times, so that a prefix cache that outlived the sync would show.
            for factor in (1.0, -1.0):
                await own.load_weights(Scaled(folder, factor), 0)
                requests = [
                    request,
                    replace(request, prompt=PROMPT[:1], max_new_tokens=140 if model == "qwen3" else 20, seed=1),
                ]
                for asked, got in zip(
                    requests, await asyncio.gather(*(own.generate(r, 0) for r in requests)), strict=True
                ):
                    error, ranks = check(folder, factor, asked, got, 0.5)
                    assert error < tolerance
                    assert check(folder, -factor, asked, got, 0.5)[0] > 0.5
                    assert (len(got.token_ids), got.truncated) == (asked.max_new_tokens, True)
                    assert not top_k or (ranks < top_k).float().mean() > 0.9

            greedy = await own.generate(replace(request, temperature=0.0), 0)
            stopped = await own.generate(
                replace(request, temperature=0.0, stop_tokens=(130, int(greedy.token_ids[0]))), 0
            )
            assert (stopped.token_ids.tolist(), stopped.truncated) == ([greedy.token_ids[0]], False)

            if engine == "vllm":
                await a_request_goes_on_with_the_next_weights(own, folder, request, tolerance, sleeps=False)
                await a_request_goes_on_with_the_next_weights(own, folder, request, tolerance, sleeps=True)

            for name in [
                name
                for name in Scaled(folder, 1).shapes
                if name.endswith(("v_proj.weight", "up_proj.weight", "gate_up_proj"))
            ][:2]:
                await faults_are_caught(own, folder, name)

    # If the engine dies, a request waits for the replacement that a run would start.
    asyncio.run(asyncio.wait_for(exercise(), TIMEOUT))
    assert_no_deprecation_warning((tmp_path / "logs" / "engine_0_0.log").read_text())


async def a_request_goes_on_with_the_next_weights(engine, folder, request, tolerance, sleeps):
    """Each token's log-prob is that of its own version, given all of the tokens before it."""
    await engine.load_weights(Scaled(folder, 1.0), 1)
    request = replace(request, prompt=PROMPT, max_new_tokens=100, num_top=2)
    long = asyncio.create_task(engine.generate(request, 0))
    # Each part needs many tokens: in bf16 one may go to other experts, and would decide a short part's mean.
    await engine.generate(replace(request, max_new_tokens=45), 0)
    if sleeps:
        # On a CPU no placement sleeps. vLLM's core still pauses and drops its cache when it is told to.
        with mock.patch.object(engine, "placement", replace(engine.placement, sleeps=True)):
            await engine.sleep()
        assert not long.done()
    await engine.load_weights(Scaled(folder, -1.0), 2)
    got = await long
    old = int((got.versions == 1).sum())
    assert 4 < old < 90
    assert got.versions.tolist() == [1] * old + [2] * (100 - old)
    # The candidates of both parts are joined too.
    is_listed = got.candidates.top_ids == got.token_ids[:, None]
    assert is_listed[:old].any() and is_listed[old:].any()
    assert got.candidates.top_logprobs[is_listed].tolist() == got.logprobs[is_listed.any(1)].tolist()
    for factor, part in ((1.0, slice(old)), (-1.0, slice(old, None))):
        asked = replace(request, prompt=PROMPT + got.token_ids[: part.start or 0].tolist())
        own = replace(got, token_ids=got.token_ids[part], logprobs=got.logprobs[part])
        assert check(folder, factor, asked, own, 0.5)[0] < tolerance


async def faults_are_caught(engine, folder, name):
    """`name` is a part of a fused parameter, where vLLM's own report of what it loaded would hide the fault."""
    layer = name.partition("layers")[2].rsplit(".", 2)[0]
    await engine.load_weights(Scaled(folder, 1.0), 0)
    deliver = engine.pool.deliver

    async def skipping(buffer, entries):
        if kept := [entry for entry in entries if entry.name != name]:
            await deliver(buffer, kept)

    async def corrupting(buffer, entries):
        for entry in (entry for entry in entries if entry.name == name):
            entry.view(buffer).flatten()[35] *= 1.01
        await deliver(buffer, entries)

    def rearranging(change):
        """The values are all there, in other places. The halves of a bucket of experts are experts."""

        async def fault(buffer, entries):
            for entry in (entry for entry in entries if entry.name == name):
                entry.view(buffer).copy_(change(entry.view(buffer).clone()))
            await deliver(buffer, entries)

        return fault

    swapped_halves = rearranging(lambda x: x.roll(len(x) // 2, 0))
    for fault in (skipping, corrupting, swapped_halves, rearranging(lambda x: x.flip(-1))):
        with (
            mock.patch.object(engine.pool, "deliver", fault),
            pytest.raises(RunError, match=f"1 of the engine's.*{layer}"),
        ):
            await engine.load_weights(Scaled(folder, 0.5), 0)


def read_logs(run):
    return "".join(log.read_text() for log in (run / "logs").iterdir())


def on_path():
    sys.path.insert(0, str(PLUGIN))
    buckets.BUCKET_BYTES = 1


def skip_a_tensor_after_the_first_step():
    sys.path.insert(0, str(PLUGIN))
    load = Router.load_weights

    async def faulty(engine, weights, version):
        if version:
            engine.syncer._rounds[0].bucket.pop(3)
        await load(engine, weights, version)

    Router.load_weights = faulty


def sync_only_once():
    load = Router.load_weights
    Router.load_weights = lambda engine, weights, version: load(engine, weights, 0) if not version else asyncio.sleep(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, "parallel.pp=2 rollout.tp=2"), (2, "parallel.tp=2"), (4, "parallel.tp=2 rollout.tp=4")]
)
def test_grpo_against_vllm_follows_the_trainer(tmp_path, ranks, layout):
    settings = "rollout.engine=vllm", "train.steps=4", "optimizer.lr=1e-2", *layout.split()
    settings += ("rollout.vllm.worker_cls=support.reporting_worker.Worker",)
    assert "Engine: vLLM" in runs.quickstart(tmp_path, *settings, ranks=ranks, prepare=on_path).succeeded().output
    # Each worker is prepared as the engine's own process is, and reads the buffer of another rank.
    reports = re.findall(r"WORKER hides fla: (\w+), tunes in parallel: (\w+), reads (\S+)", read_logs(tmp_path))
    assert [report[:2] for report in reports] == [("True", "True")] * ranks
    assert len({report[2] for report in reports}) == ranks
    assert all(step["logprob_gap"] < 0.03 for step in runs.metrics(tmp_path))
    whole = sum(tensor.nbytes for tensor in models.stored_tensors(tmp_path / "hf").values())
    workers = int(dict(setting.split("=") for setting in layout.split()).get("rollout.tp", 1))
    assert 1 <= runs.metrics(tmp_path)[0]["sync_bytes"] * workers / whole < 1.2
    # What vLLM sampled last, it did not sample from the first weights.
    first = formulas.load(tmp_path / "initial_model")
    drift = [
        formulas.score(first, row)[0].detach() - torch.tensor(row["logprobs"])[torch.tensor(row["loss_mask"]).bool()]
        for row in read_lines(tmp_path / "rollouts" / "step_4.jsonl")
    ]
    assert torch.cat(drift).abs().mean() > 0.2


@pytest.mark.parametrize(
    "model", ["moe_text", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_moe", "next_mixed"))]
)
def test_the_trainer_replays_the_routes_that_vllm_took(tmp_path, model_folder, model):
    """In bf16 vLLM sends some tokens to other experts than a float32 trainer would."""
    settings = f"model.path={model_folder(model)}", "rollout.engine=vllm", "rollout.max_new_tokens=40"
    # Router replay is on by default.
    settings += "parallel.ep=2", "parallel.tp=2", "rollout.group_size=8", "optimizer.lr=0"
    settings += "algorithm.entropy_coef=0.1", "train.steps=1"
    runs.quickstart(tmp_path / "replayed", *settings, ranks=2, prepare=on_path).succeeded()
    own = "rollout.engine=replay", f"rollout.replay_path={tmp_path / 'replayed' / 'rollouts'}"
    runs.quickstart(tmp_path / "own", *settings, *own, "train.replay_routes=false", ranks=2).succeeded()
    replayed, unreplayed = (runs.metrics(tmp_path / name)[0]["logprob_gap"] for name in ("replayed", "own"))
    print(f"gap with the engine's routes {replayed:.4f}, with the trainer's {unreplayed:.4f}")
    assert replayed < 0.8 * unreplayed


def test_a_tensor_that_vllm_never_gets_stops_the_run(tmp_path):
    finished = runs.quickstart(tmp_path, "rollout.engine=vllm", prepare=skip_a_tensor_after_the_first_step)
    finished.refused("After the weight sync", "1 of the engine", "layers.", status=1)


def test_an_engine_that_falls_behind_stops_the_run(tmp_path):
    finished = runs.quickstart(tmp_path, "optimizer.lr=3e-2", "train.steps=5", prepare=sync_only_once)
    finished.refused("log-probs differ", "Likely causes", status=1)


def test_a_first_start_is_tried_twice_and_then_reported_with_its_log(tmp_path, model_folder, caplog):
    async def exercise(deaths):
        with engine_for(model_folder("qwen3"), tmp_path, "") as engine:
            starting, killed = asyncio.create_task(engine.started()), set()
            while len(killed) < deaths:
                if (pid := engine.pool.processes[0].process.pid) not in killed:
                    killed.add(pid)
                    os.kill(pid, 9)
                await asyncio.sleep(0.05)
            await starting
            return engine.pool.processes[0].failure

    assert asyncio.run(exercise(1)) is None
    assert "It is started once more" in caplog.text
    with pytest.raises(RunError, match=r"process ended.*engine_0_0\.log"):
        asyncio.run(exercise(2))


@pytest.mark.slow
def test_a_start_ends_when_a_later_worker_fails(tmp_path):
    settings = "rollout.engine=vllm", "rollout.tp=2", "rollout.vllm.worker_cls=support.failing_worker.Worker"
    finished = runs.quickstart(tmp_path, *settings, ranks=2, prepare=on_path)
    finished.refused("engine_0_0.log", status=1)
    assert "this worker is out of memory" in read_logs(tmp_path)


def test_an_engine_that_computes_nan_stops_the_run(tmp_path, model_folder):
    async def exercise():
        with engine_for(model_folder("qwen3"), tmp_path, "rollout.engine=vllm") as engine:
            await engine.load_weights(Scaled(model_folder("qwen3"), np.nan), 0)
            await engine.generate(Request(PROMPT, 2, 1.0, 1.0, 0, (), seed=0), 0)

    with pytest.raises(RunError, match="not numbers"):
        asyncio.run(exercise())


def test_tokens_that_are_not_text_do_no_harm(tmp_path, model_folder):
    """The embedding has 131 rows, four of them image placeholders, and the tokenizer has 16 tokens."""
    settings = f"model.path={model_folder('released')}", "rollout.max_new_tokens=60"
    runs.quickstart(tmp_path, *settings).succeeded()
    sampled = {
        t
        for step in (1, 2)
        for row in read_lines(tmp_path / "rollouts" / f"step_{step}.jsonl")
        for t in row["token_ids"]
    }
    assert models.PLACEHOLDERS["image_token_id"] in sampled
    assert all(step["logprob_gap"] < 1e-4 for step in runs.metrics(tmp_path))


def kill_the_engine_in_step_4():
    generate = Router.generate

    async def killing(engine, request, slot):
        if engine.version == 3 and not vars(engine).setdefault("killed", []):
            engine.killed.append(os.kill(engine.pool.processes[0].process.pid, 9))
        return await generate(engine, request, slot)

    Router.generate = killing


def test_an_engine_restarts_after_the_checkpoint_that_it_came_from_is_deleted(tmp_path):
    settings = "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.background=false"
    runs.quickstart(tmp_path, *settings).succeeded()
    output = runs.quickstart(tmp_path, *settings, "train.steps=4", prepare=kill_the_engine_in_step_4).succeeded().output
    assert "Its requests go to another engine" in output
    assert [step["logprob_gap"] < 1e-4 for step in runs.metrics(tmp_path)] == [True] * 4
