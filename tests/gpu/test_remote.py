"""Rollout servers that share the trainer's GPU, synced over real NCCL. tests/support/gpu.py says what they need."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import runs
from support.gpu import ONE_CARD, ONLY_ON_GPU, SMALL, random_model, with_tiny_tokenizer
from support.ranks import cli, program
from support.servers import MOMENTS, greedy, lose_one_of_two, serving

pytestmark = ONLY_ON_GPU
EAGER = {"enforce_eager": True, "gdn_prefill_backend": "triton"}
"""Compiled kernels are tuned by timing, so two starts need not round alike."""
PROMPT = list(range(100, 400))
COLD_START = """
import json, sys, vllm
from model_bridges.kernels import patches
import vllm.model_executor.models.qwen3_5
if patches.is_hopper():
    patches.fix_settings()
engine = vllm.LLM(sys.argv[1], language_model_only=True, max_model_len=1024, max_num_seqs=8, skip_tokenizer_init=True,
                  gpu_memory_utilization=0.01, kv_cache_memory_bytes=1 << 30, **json.loads(sys.argv[2]))
greedy = vllm.SamplingParams(max_tokens=32, temperature=0, logprobs=0, ignore_eos=True, detokenize=False)
(own,) = engine.generate({"prompt_token_ids": json.loads(sys.argv[3])}, greedy)[0].outputs
print("\\nRESULT", json.dumps([list(own.token_ids), [p[t].logprob for t, p in zip(own.token_ids, own.logprobs)]]))
"""


@pytest.fixture(autouse=True)
def nccl_on_loopback(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")


@pytest.fixture
def settings(tmp_path):
    """Four layers of the 2B, with the tiny model's tokenizer."""
    model = with_tiny_tokenizer(random_model(tmp_path / "model", **SMALL))
    # As in the releases. An export would otherwise round what the sync sends whole.
    stored = load_file(model / "model.safetensors")
    save_file({n: x.float() if "A_log" in n else x for n, x in stored.items()}, model / "model.safetensors")
    engine = "rollout.engine=remote", "rollout.max_new_tokens=64"
    return f"model.path={model}", "model.dtype=bfloat16", "optimizer.lr=1e-4", *engine


def test_servers_synced_by_nccl_give_the_logprobs_of_a_cold_start(tmp_path, settings):
    """The servers run without our optimizations, as the cold start does. ReplaySSM rounds differently."""
    run = tmp_path / "run"
    settings += "rollout.vllm_optimizations=false", "rollout.max_staleness=1", f"rollout.vllm={json.dumps(EAGER)}"
    # Random weights earn no other reward, and a sync of weights that have not changed would show nothing.
    settings += ("rewards=support.rewards:noise",)
    with serving(run, *settings) as ready:
        output = runs.quickstart(run, *settings, "train.steps=4").succeeded().output
        served = [greedy(address, run, PROMPT) for address in ready()]
    print(output, *runs.metrics(run), sep="\n")
    assert "Weights go to 2 server(s) by broadcast" in output
    assert all(step["grad_norm"] > 0 for step in runs.metrics(run))
    command = sys.executable, "-c", COLD_START, run / "hf", json.dumps(EAGER), json.dumps(PROMPT)
    stock = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    output = program(*command, env=stock).succeeded().output
    tokens, logprobs = json.loads(output.partition("\nRESULT")[2].splitlines()[0])
    for own in served:
        print(f"differences from a cold start: {np.abs(own.logprobs - logprobs)}")
        assert own.versions.tolist() == [4] * 32
        assert own.token_ids.tolist() == tokens
        np.testing.assert_allclose(own.logprobs, logprobs, atol=1e-3)


def whatever_the_gpus():
    """`serve` then starts one server of `rollout.tp` workers, as it does on a CPU."""
    from megatron_rl.cli import serve

    serve.torch = SimpleNamespace(cuda=SimpleNamespace(device_count=int))


def test_a_servers_workers_get_their_own_slices_from_two_ranks(tmp_path, settings):
    run, vllm = tmp_path / "run", json.dumps(EAGER | ONE_CARD)
    settings += "rollout.tp=2", f"rollout.vllm={vllm}", "rollout.max_new_tokens=16", "rewards=support.rewards:noise"
    with serving(run, *settings, count=1, prepare=whatever_the_gpus):
        output = runs.quickstart(run, *settings, "parallel.pp=2", "train.steps=3", ranks=2).succeeded().output
    print(output, *runs.metrics(run), sep="\n")
    assert "by broadcast: each worker's slices, from 2 ranks" in output
    assert all(step["logprob_gap"] < 0.05 and step["grad_norm"] > 0 for step in runs.metrics(run))
    assert runs.metrics(run)[-1]["sync_bytes"] < 0.55 * (tmp_path / "model" / "model.safetensors").stat().st_size


@pytest.mark.parametrize("moment", MOMENTS)
def test_nccl_outlives_one_of_two_servers(tmp_path, settings, moment):
    lose_one_of_two(tmp_path / "run", moment, *settings)


@pytest.mark.parametrize("fault", ["dead", "silent"])
def test_a_broken_broadcast_leaves_the_trainer_alive(fault):
    soon = {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "10"}
    output = program(sys.executable, "-m", "support.broken_broadcast", fault, env=soon).succeeded().output
    print(output)
    assert "It broke off" in output


def test_the_quickstart_learns_asynchronously_on_the_gpu(tmp_path):
    cli("train", runs.QUICKSTART, f"output_dir={tmp_path}", "rollout.max_staleness=2").succeeded()
    rewards = [line["reward_mean"] for line in runs.metrics(tmp_path)]
    print(np.round(rewards, 2))
    assert np.mean(rewards[:3]) < 0.2
    assert np.mean(rewards[-5:]) > 0.9
