"""Multi-step decoding with draft tokens, in the real vLLM on the CPU. Random weights are made to accept some drafts."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from benchmarks.drafts import synthetic_config
from support import decoding
from support.ranks import ROOT
from transformers import AutoModelForImageTextToText

from megatron_rl.planning.engine_memory import Demand
from megatron_rl.records import Request

SYNTHETIC = json.dumps(synthetic_config(3), separators=(",", ":"))
DRAFTING = (
    "rollout.engine=vllm rollout.vllm.worker_cls=support.replaying_worker.Worker "
    f"rollout.speculative_tokens=3 rollout.adaptive_drafts=false rollout.vllm.speculative_config={SYNTHETIC}"
)


@pytest.fixture
def folder(model_folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "support" / "vllm_plugin")
    return model_folder("tied_mtp")


def request(prompt_tokens, new_tokens, stop_tokens=()):
    prompt = np.random.default_rng(prompt_tokens).integers(2, 40, prompt_tokens).tolist()
    return Request(prompt, new_tokens, 1.0, 1.0, 0, stop_tokens, 0)


def sample_and_compare(folder, logs, settings, requests, demand):
    """Every reply's log-probs must be transformers'. Without multi-step decoding, a step gives at most four tokens."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    async def exercise(router, _):
        error, tokens_per_scheduler_step = await decoding.replies_of_all_lengths(router, model, requests, 1.0)
        assert error < 0.05
        assert tokens_per_scheduler_step > 4

    decoding.with_engine(logs, folder, f"{DRAFTING} {settings}", exercise, demand)
    return (logs / "logs" / "engine_0_0.log").read_text()


def test_replies_cross_a_block_of_the_prefix_cache_and_end_at_every_kind_of_limit(folder, tmp_path):
    """A block has 128 tokens. The second reply reaches the longest sequence, and the third may end at a stop token."""
    requests = [request(70, 110), request(140, 60), request(9, 50, stop_tokens=tuple(range(2, 12)))]
    sample_and_compare(folder, tmp_path, "rollout.vllm.enable_prefix_caching=true", requests, Demand(4, 140, 200))


@pytest.mark.slow
def test_a_request_that_is_preempted_with_drafts_in_flight_goes_on(folder, tmp_path):
    requests = [request(50, 110), request(51, 110)]
    log = sample_and_compare(folder, tmp_path, "rollout.vllm.num_gpu_blocks_override=15", requests, Demand(2, 51, 170))
    assert "PREEMPTS" in log


def shares_of_replies():
    """Verify the drafts 0 and 1 for 400 requests. Return each reply's share, and the largest error of a log-prob."""
    from megatron_rl.engines.vllm import fused_sampler

    np.random.seed(0)
    probabilities = torch.tensor([[0.7, 0.3], [0.4, 0.6], [0.2, 0.8]])
    requests = 400
    batch = SimpleNamespace(num_reqs=requests, input_ids=torch.tensor([1, 0, 1]).repeat(requests))
    output = fused_sampler._verify(probabilities.log().mul(0.5).repeat(requests, 1), batch, 0.5, None)
    assert (output.num_sampled + output.num_rejected == 3).all()
    tokens = output.sampled_token_ids.long()
    replies = [tuple(row[:count].tolist()) for row, count in zip(tokens, output.num_sampled, strict=True)]
    expected = probabilities[torch.arange(3), tokens].log().flatten()
    error = (output.logprobs_tensors.logprobs[:, 0] - expected).abs().max().item()
    return {reply: replies.count(reply) / requests for reply in set(replies)}, error


@pytest.mark.slow
def test_verified_replies_have_the_policys_distribution():
    with decoding.process_for_vllm() as call:
        shares, error = call(shares_of_replies)
    expected = {(1,): 0.3, (0, 0): 0.7 * 0.4, (0, 1, 0): 0.7 * 0.6 * 0.2, (0, 1, 1): 0.7 * 0.6 * 0.8}
    assert shares == pytest.approx(expected, abs=0.06)
    assert error < 1e-5
