"""What the engine samples on a GPU, against float32 transformers: with multi-step decoding, drafts and FP8."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from benchmarks.drafts import synthetic_config
from benchmarks.models import write_config
from safetensors.torch import load_file, save_file
from support import decoding, decoding_kernels
from support.gpu import ONLY_ON_GPU, SMALL, attention_only_model

from megatron_rl.cli.verification.reference import Reference
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.records import Request
from model_bridges.hf.random_weights import RandomTensors
from model_bridges.runtime import distributed
from model_bridges.weights import StoredWeights

pytestmark = ONLY_ON_GPU
SYNTHETIC = json.dumps(synthetic_config(3), separators=(",", ":"))
ACCEPTING = f"rollout.speculative_tokens=3 rollout.vllm.speculative_config={SYNTHETIC}"
"""Random weights accept no drafts. Forced to, the engine must still report the policy's log-probs."""
FIXED = "rollout.adaptive_drafts=false"
CHANGING = "rollout.vllm.worker_cls=support.changing_drafts.GpuWorker"
CASES = {
    "plain": ("2B", "", 0.03),
    "prefix_cache": ("2B", "rollout.vllm.enable_prefix_caching=true", 0.03),
    "attention_only": (None, "", 0.03),
    "float16_state": ("2B", "rollout.state_dtype=float16", 0.03),
    "drafts": ("2B", "rollout.speculative_tokens=3 rollout.vllm.enable_prefix_caching=true", 0.03),
    "accepted_drafts": ("2B", f"{ACCEPTING} {FIXED}", 0.03),
    "changing_drafts": ("2B", f"{ACCEPTING} {CHANGING}", 0.03),
    "extreme_decays": ("2B", "", 0.03),
    "extreme_decays_and_drafts": ("2B", f"{ACCEPTING} {FIXED}", 0.03),
    "no_optimizations": ("2B", "rollout.vllm_optimizations=false", 0.03),
    "routes": ("35B-A3B, four layers", f"{ACCEPTING} {CHANGING} train.replay_routes=true", 0.05),
    "fp8": ("2B", "rollout.quantization=fp8", 0.25),
    "fp8_experts": ("35B-A3B, four layers", "rollout.quantization=fp8", 0.25),
}


def write_model(folder, size):
    if size is None:
        return attention_only_model(folder)
    write_config(folder, size, **SMALL, **({"num_experts": 16} if "A3B" in size else {}))
    RandomTensors(folder, mtp=True, encoder=True).write()
    return folder


def spread_decays(folder):
    """Give each layer's heads log decays from about -1e-5 to -100 per token."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(math.log(1e-5), math.log(100), len(tensor)))
        if name.endswith("dt_bias"):
            tensor.fill_(math.log(math.e - 1))  # Its softplus is 1.
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.skipif(distributed.gpu_generation() != 9, reason="these kernels are for Hopper")
def test_our_kernels_equal_plain_torch():
    for (rows, inputs, swiglu), tokens in itertools.product(decoding_kernels.SHAPES_OF_THE_4B, (1, 13)):
        shape = {"tokens": tokens, "rows": rows, "inputs": inputs, "swiglu": swiglu}
        assert decoding_kernels.skinny_error("cuda", torch.bfloat16, **shape) < 0.005
    # Rounding the outputs to bf16 alone would give 0.002.
    assert decoding_kernels.verify_error("cuda", torch.bfloat16, steps=100) < 0.003


@pytest.mark.parametrize("case", CASES)
def test_the_engine_samples_from_the_policy_before_and_after_sleep(tmp_path, case):
    """48 replies share 32 places, cross blocks and end inside scheduler steps. Some prompts repeat; one is a token."""
    size, settings, tolerance = CASES[case]
    folder, generator = write_model(tmp_path / "model", size), np.random.default_rng(0)
    if case.startswith("extreme_decays"):
        spread_decays(folder)
    model = Reference(folder, torch.float32, torch.device("cuda")).model
    shapes = zip(generator.integers(440, 540, 40), generator.integers(60, 120, 40), strict=True)
    requests = [
        Request(generator.integers(8000, size=prompt).tolist(), int(most), 1.0, 1.0, 0, (), 0)
        for prompt, most in [*shapes, (700, 68), (1, 30)]
    ]
    requests[:0] = [*requests[:3], *requests[:2], requests[-2]]

    async def exercise(router, source):
        for version in (1, 2):
            error, tokens_per_step = await decoding.replies_of_all_lengths(router, model, requests, 1.0)
            print(f"{router.placement.describe()}: worst reply {error:.4f}, {tokens_per_step:.1f} tokens per step")
            assert error < tolerance
            assert (tokens_per_step > 2) == (case != "no_optimizations")
            # The prefix cache now holds the states that decoding left at a block's edge.
            starts = [Request(own.prompt, 120, 1.0, 1.0, 0, (), 0) for own in requests[:2]]
            turns = [[*own.prompt, *(await router.generate(own, 0)).token_ids.tolist(), 7] for own in starts]
            later = [
                Request(prompt, 40, temperature, 1.0, 0, (), 0)
                for prompt, temperature in zip(turns, (1.0, 0.0), strict=True)
            ]
            assert (await decoding.replies_of_all_lengths(router, model, later, 1.0))[0] < tolerance
            if case == "routes":
                await decoding.reports_routes(
                    router, model, [replace(own, max_new_tokens=60) for own in requests[10:16]]
                )
            if version == 1 and case in ("plain", "drafts", "no_optimizations"):
                # With a top-k of 40, `candidates.likeliest` searches this vocabulary by groups.
                truncated = Request(requests[0].prompt, 40, 1.0, 0.9, 40, (), 0)
                tokens_per_step = await decoding.reports_candidates(router, model, truncated, tolerance)
                assert (tokens_per_step > 2) == (case != "no_optimizations")
            await router.sleep()
            await router.load_weights(StoredWeights(source, torch.float32), version)
        await decoding.scores_a_prompt(router, model, requests[0].prompt, 1.0, tolerance)
        if case == "drafts":
            await decoding.stops_without(router, source, "mtp.layers.0.self_attn.v_proj.weight")

    settings = f"model.dtype=bfloat16 rollout.engine=vllm rollout.sleep=true rollout.max_new_tokens=228 {settings}"
    decoding.with_engine(tmp_path, folder, settings, exercise, Demand(32, 540, 768))
