"""The MTP layer through whole commands: trained, resumed, exported, and drafting in the real vLLM on the CPU."""

import asyncio
import dataclasses
import itertools
import json
import random
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from benchmarks.drafts import synthetic_config
from support import decoding, formulas, models, out_of_memory, runs
from support.ranks import ROOT, TIMEOUT, cli, write_lines
from support.trainers import make_config, make_router
from transformers import AutoModelForImageTextToText

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.records import Request
from model_bridges.weights import StoredWeights

PLUGIN = ROOT / "tests" / "support" / "vllm_plugin"


def on_path():
    sys.path.insert(0, str(PLUGIN))


def as_on_a_gpu():
    on_path()
    out_of_memory.pretend_hardware(80 << 30)


def counting(start, length, jumps=None):
    """Digits that go up by one, and now and then by two."""
    steps = [2 if jumps and jumps.random() < 0.1 else 1 for _ in range(length)]
    return "".join(str(n % 10) for n in start + np.cumsum(steps))


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder, jumps = tmp_path_factory.mktemp("counter"), random.Random(0)
    rows = [{"prompt": str(n % 10), "answer": counting(n, 24, jumps)} for n in range(320)]
    settings = "model.path=builtin:tiny_mtp", "train.mtp_weight=0.1", "train.steps=40", "sft.batch_size=8"
    settings += f"data.train={write_lines(folder / 'rows.jsonl', rows)}", "data.eval=null", "optimizer.lr=3e-3"
    cli("sft", runs.QUICKSTART, f"output_dir={folder / 'sft'}", *settings).succeeded()
    return folder


def test_sft_teaches_the_layer(counter):
    first, *_, last = runs.metrics(counter / "sft")
    assert first["mtp_loss"] > 2.5 and last["mtp_loss"] < 0.8


def test_rl_samples_with_drafts_and_keeps_them_trained(counter, tmp_path):
    settings = f"model.path={counter / 'sft/hf'}", f"data.train={counter / 'rows.jsonl'}", "optimizer.lr=1e-4"
    settings += "rollout.engine=vllm", "train.mtp_weight=0.1"
    settings += "rollout.max_new_tokens=20", "rollout.temperature=0.8", "rollout.prompts_per_step=2"
    settings += ("rollout.vllm.worker_cls=support.replaying_worker.Worker", "rollout.adaptive_drafts=false")
    output = runs.quickstart(tmp_path, *settings, prepare=as_on_a_gpu).succeeded().output
    assert "up to 3 MTP draft tokens" in output and "draft tokens are accepted" not in output
    for step in runs.metrics(tmp_path):
        assert step["draft_tokens_per_pass"] > 2 and step["logprob_gap"] < 0.01 and step["mtp_loss"] < 1
        # A reply's last step may have tokens past its end.
        assert 1 + 3 * step["draft_acceptance_rate"] == pytest.approx(step["draft_tokens_per_pass"], abs=0.5)


def test_by_default_the_layer_is_trained_once_a_resumed_run_finds_it_behind(counter, tmp_path):
    """At a higher temperature, fewer draft tokens are accepted. Only the checkpoint knows how many there were."""
    settings = f"model.path={counter / 'sft/hf'}", f"data.train={counter / 'rows.jsonl'}", "optimizer.lr=1e-4"
    settings += "rollout.engine=vllm", "rollout.max_new_tokens=20", "rollout.prompts_per_step=2", "data.eval=null"
    settings += "rollout.adaptive_drafts=false", "rewards=support.rewards:noise"
    start = mtp_of(counter / "sft/hf")

    runs.quickstart(tmp_path, *settings, "train.steps=1", "rollout.temperature=0.5", prepare=as_on_a_gpu).succeeded()
    torch.testing.assert_close(mtp_of(tmp_path / "hf"), start, atol=0, rtol=0)
    runs.quickstart(tmp_path, *settings, "train.steps=3", "rollout.temperature=4", prepare=as_on_a_gpu).succeeded()
    assert [step["mtp_loss"] is not None for step in runs.metrics(tmp_path)] == [False, False, True]
    # Adam's first step moves a weight by the rate, which is capped at 3e-4.
    moves = [float((tensor - start[name]).abs().max()) for name, tensor in mtp_of(tmp_path / "hf").items()]
    assert max(moves) == pytest.approx(3e-4, rel=0.02)


def drafting(folder, logs, monkeypatch, exercise, settings="rollout.adaptive_drafts=false"):
    monkeypatch.syspath_prepend(PLUGIN)
    source = open_model(str(folder)).with_parts(mtp=True)
    config = make_config(folder, f"rollout.engine=vllm rollout.speculative_tokens=2 output_dir={logs} {settings}")

    async def run():
        with make_router(config, source, Demand(sequences=8, prompt_tokens=100, max_length=256)) as router:
            await router.load_weights(StoredWeights(source, torch.float32), 0)
            await exercise(router, source)

    asyncio.run(asyncio.wait_for(run(), TIMEOUT))


def test_greedy_output_is_the_policys_and_a_stale_drafter_stops_the_run(counter, tmp_path, monkeypatch):
    async def exercise(router, source):
        request, policy = Request([12, 4, 13], 18, 0.0, 1.0, 0, (), seed=0), formulas.load(counter / "sft/hf")
        got = await router.generate(request, 0)
        logits = policy(torch.tensor([[*request.prompt, *got.token_ids]]), use_cache=False).logits[0, 2:-1]
        assert got.token_ids.tolist() == logits.argmax(-1).tolist() and got.passes <= 7
        stopped = await router.generate(dataclasses.replace(request, stop_tokens=(int(got.token_ids[5]),)), 0)
        assert (stopped.token_ids.tolist(), stopped.truncated) == (got.token_ids[:6].tolist(), False)
        truncated = dataclasses.replace(request, max_new_tokens=12, temperature=1.0, top_p=0.95, top_k=6)
        assert await decoding.reports_candidates(router, policy, truncated, 0.03) > 1.3
        await decoding.stops_without(router, source, "mtp.layers.0.self_attn.v_proj.weight")

    drafting(counter / "sft/hf", tmp_path, monkeypatch, exercise)


@pytest.mark.slow
def test_the_policy_is_sampled_across_every_change_of_the_draft_length(counter, tmp_path, monkeypatch):
    """Two of the requests start from a copy of the first one's cache."""
    policy = formulas.load(counter / "sft/hf")

    async def exercise(router, _):
        start = await router.generate(Request([12, 4, 13], 6, 0.0, 1.0, 0, (), seed=0), 0)
        prompt = [12, 4, 13, *start.token_ids.tolist()]
        requests = [Request(prompt, 17, temperature, 1.0, 0, (), seed=0) for temperature in (0.0, 0.0, 1.0)]
        accepted = 0
        for _ in range(6):
            replies = await asyncio.gather(*(router.generate(request, 0) for request in requests))
            accepted += replies[0].accepted
            for request, reply in zip(requests, replies, strict=True):
                expected = decoding.reference_logprobs(policy, prompt, reply, 1.0)
                assert request.temperature or reply.token_ids.tolist() == expected.argmax(-1).tolist()
                assert request.temperature or not reply.drafted or reply.accepted > reply.drafted / 2
                assert decoding.error(policy, request, reply, 1.0).mean() < 0.01
        assert accepted > 20

    settings = "rollout.speculative_tokens=3 rollout.vllm.worker_cls=support.changing_drafts.CpuWorker"
    drafting(counter / "sft/hf", tmp_path, monkeypatch, exercise, settings)
    log = (tmp_path / "logs" / "engine_0_0.log").read_text()
    assert log.count("STARTS at 8 of 9") == 12
    changes = set(itertools.pairwise(re.findall(r"DRAFTS (\d)", log)))
    assert len(changes) == 16


@pytest.mark.parametrize("model", ["tied_mtp", "moe_mtp"])
def test_states_and_routes_are_those_of_the_accepted_tokens(model_folder, tmp_path, monkeypatch, model):
    """Unlike the model that counts, a random one depends on its whole context. vLLM is told to accept some drafts."""
    monkeypatch.syspath_prepend(PLUGIN)
    folder, has_experts = model_folder(model), model == "moe_mtp"
    policy = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    requests = [Request(list(range(20, 20 + length)), 40, 1.0, 1.0, 0, (), seed=0) for length in (12, 12, 19)]

    async def exercise(router, _):
        replies = await asyncio.gather(*(router.generate(request, 0) for request in requests))
        for request, reply in zip(requests, replies, strict=True):
            assert 0 < reply.accepted < reply.drafted
            assert reply.draft_steps > reply.passes
            if has_experts:
                expected = decoding.chosen_experts(policy, [*request.prompt, *reply.token_ids.tolist()])
                assert reply.routes.shape == expected.shape
                # In bf16, a close call goes the other way.
                assert (np.sort(reply.routes[:-1]) == expected[:-1]).all(-1).mean() > 0.9
            else:
                assert decoding.error(policy, request, reply, 1.0).mean() < 0.05

    accepting = json.dumps(synthetic_config(3), separators=(",", ":"))
    settings = f"rollout.engine=vllm rollout.speculative_tokens=3 rollout.vllm.speculative_config={accepting}"
    settings += " rollout.vllm.worker_cls=support.changing_drafts.CpuWorker"
    settings += f" train.replay_routes={has_experts}"
    decoding.with_engine(tmp_path, folder, settings, exercise, Demand(4, 20, 64))


def test_the_engine_tries_each_draft_length_by_default(counter, tmp_path, monkeypatch):
    """The first trial has about seven steps of each length, however few requests the engine takes at once."""

    async def exercise(router, _):
        request = Request([12, 4, 13], 12, 0.0, 1.0, 0, (), seed=0)
        replies = [await router.generate(request, 0) for _ in range(4)]
        assert len({tuple(reply.token_ids) for reply in replies}) == 1
        per_step = [reply.drafted / reply.passes for reply in replies]
        assert per_step[0] == 2
        assert min(per_step) < 1

    drafting(counter / "sft/hf", tmp_path, monkeypatch, exercise, settings="rollout.vllm.max_num_seqs=1")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["moe_mtp", "next_mtp"])
def test_a_drafters_experts_are_sent_and_checked(model_folder, tmp_path, monkeypatch, model):
    async def exercise(router, source):
        got = await router.generate(Request(list(range(20, 40)), 6, 1.0, 1.0, 0, (), seed=0), 0)
        assert len(got.token_ids) == len(got.logprobs) == 6
        await decoding.stops_without(router, source, "mtp.layers.0.mlp.experts.down_proj")

    drafting(model_folder(model), tmp_path, monkeypatch, exercise)


def mtp_of(folder):
    return {name: tensor for name, tensor in models.stored_tensors(folder).items() if name.startswith("mtp.")}


@pytest.mark.parametrize(("model", "settings"), [("moe_mtp", ()), ("tied_mtp", ("model.lora_rank=4",))])
def test_the_layer_is_saved_resumed_and_exported(model_folder, tmp_path, model, settings):
    config, start = runs.replay_config(tmp_path, model_folder(model)), mtp_of(model_folder(model))

    def train(run, steps, weight):
        more = f"output_dir={tmp_path / run}", f"train.steps={steps}", f"train.mtp_weight={weight}"
        cli("train", config, *settings, *more).succeeded()
        return mtp_of(tmp_path / run / "hf")

    torch.testing.assert_close(train("whole", 1, 0), start, atol=0, rtol=0)
    shutil.copytree(tmp_path / "whole", tmp_path / "parts")
    whole = train("whole", 3, 1)
    assert whole.keys() == start.keys()
    assert not any(torch.equal(whole[k], start[k]) for k in start if "experts" not in k)
    assert any(not torch.equal(whole[name], start[name]) for name in start if "mlp" in name and "shared" not in name)
    train("parts", 2, 1)
    torch.testing.assert_close(train("parts", 3, 1), whole, atol=0, rtol=0)
    torch.testing.assert_close(train("parts", 4, 0), whole, atol=0, rtol=0)


def test_the_layer_may_have_a_rate_of_its_own(model_folder, tmp_path):
    """Adam's first step moves a weight by the rate."""
    config, start = (
        runs.replay_config(tmp_path, model_folder("tied_mtp")),
        models.stored_tensors(model_folder("tied_mtp")),
    )
    rates = "optimizer.lr=1e-3", "optimizer.mtp_lr=1e-2", "optimizer.eps=1e-8"
    cli("train", config, f"output_dir={tmp_path / 'run'}", "train.steps=1", "train.mtp_weight=1", *rates).succeeded()
    moves = {k: float((x - start[k]).abs().max()) for k, x in models.stored_tensors(tmp_path / "run" / "hf").items()}
    assert max(move for name, move in moves.items() if name.startswith("mtp.")) == pytest.approx(1e-2, rel=0.01)
    assert max(move for name, move in moves.items() if not name.startswith("mtp.")) == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["train.mtp_weight=0.1"], "has no MTP layer"),
        (["rollout.speculative_tokens=2", "rollout.engine=vllm"], "has no MTP layer"),
        (["rollout.speculative_tokens=2", "model.path=builtin:tiny_mtp"], "are for vLLM"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, cause):
    runs.quickstart(tmp_path, *settings).refused(cause)
