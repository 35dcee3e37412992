"""Images and videos in the engines' own processes: transformers, and the real vLLM on the CPU."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import pictures
from support.pictures import Pair
from support.ranks import ROOT
from support.trainers import make_config, make_router

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification.reference import Reference
from megatron_rl.planning.engine_memory import Demand
from megatron_rl.records import Request, Trajectory
from model_bridges.errors import RunError
from model_bridges.weights import StoredWeights

TEXT = list(range(20, 29))
STRAY = [pictures.PLACEHOLDER] * 3
LAST = "model.visual.merger.linear_fc2.weight"


def weights(folder, factor):
    """With only the encoder changed, so that whatever outlives a sync of it shows."""
    source = open_model(str(folder)).with_parts(vision=True)
    read = source.tensors.read
    source.tensors.read = lambda name, box: read(name, box) * (factor if name == LAST else 1)
    return StoredWeights(source, torch.float32)


@torch.no_grad()
def gap(reference, request, generation):
    ids = np.concatenate([request.prompt, generation.token_ids])
    logits = reference.logits(Trajectory(ids, np.zeros(len(ids), bool), images=request.images))
    chosen = logits[len(request.prompt) - 1 : -1].log_softmax(-1)[
        range(len(generation.token_ids)), generation.token_ids
    ]
    return np.abs(chosen.numpy() - generation.logprobs).mean()


@pytest.mark.parametrize(
    ("engine", "name", "tolerance"),
    [
        ("transformers", "seeing", 1e-4),
        ("vllm", "seeing", 0.03),
        pytest.param("vllm", "moe", 0.08, marks=pytest.mark.slow),
    ],
)
def test_an_engine_sees_the_images_with_the_encoder_of_the_last_sync(
    tmp_path, monkeypatch, model_folder, engine, name, tolerance
):
    monkeypatch.syspath_prepend(ROOT / "tests" / "support" / "vllm_plugin")
    folder = model_folder(name)
    model = open_model(str(folder)).architecture
    requests = []
    for pieces in [
        (TEXT, (2, 9, 1), TEXT[:2]),
        (TEXT, (2, 9, 1), TEXT[:2]),
        (TEXT, (2, 9, 2), TEXT[:2]),
        (TEXT, (9, 2, 1), STRAY, TEXT[:1], (3, 5, 3), TEXT[:2]),
        # Long enough for vLLM's prefix cache.
        (TEXT, (12, 30, 4), TEXT[:2]),
        (TEXT, STRAY),
        # A video that repeats a pair, the same with each pair's frames swapped, and a video before an image.
        (TEXT, Pair(2, 9, 1, 2), TEXT[:2], Pair(2, 9, 3, 4), TEXT[:2], Pair(2, 9, 3, 4), TEXT[:2]),
        (TEXT, Pair(2, 9, 2, 1), TEXT[:2], Pair(2, 9, 4, 3), TEXT[:2], Pair(2, 9, 4, 3), TEXT[:2]),
        (TEXT, Pair(9, 2, 5, 6), [pictures.VIDEO_PLACEHOLDER], TEXT[:1], (9, 2, 3), TEXT[:2]),
    ]:
        ids, images = pictures.sequence(model.vision.cell, *pieces)
        requests.append(Request(ids, 12 + len(requests), 1.0, 1.0, 0, (), seed=len(requests), images=images))
    references = {factor: Reference(folder, torch.float32, torch.device("cpu")) for factor in (1, -1)}
    references[-1].model.get_parameter(LAST).data *= -1
    demand = Demand(8, 1000, 1024, images=True)
    config = make_config(folder, f"rollout.engine={engine} output_dir={tmp_path}")

    async def exercise():
        with make_router(config, open_model(str(folder)), demand) as own:
            for factor in (1, -1):
                await own.load_weights(weights(folder, factor), 0)
                replies = await asyncio.gather(*(own.generate(request, 0) for request in requests))
                for request, reply in zip(requests, replies, strict=True):
                    assert gap(references[factor], request, reply) < tolerance
                    assert not request.images or gap(references[-factor], request, reply) > 0.15
                assert gap(references[factor], replace(requests[2], images=requests[0].images), replies[2]) > 0.1
                assert gap(references[factor], replace(requests[7], images=requests[6].images), replies[7]) > 0.1

            deliver = own.pool.deliver

            async def damaging(buffer, entries):
                for entry in (entry for entry in entries if entry.name.endswith("blocks.0.attn.qkv.bias")):
                    entry.view(buffer)[3] += 1
                await deliver(buffer, entries)

            own.pool.deliver = damaging
            with pytest.raises(RunError, match=r"visual\.blocks\.0\.attn\.qkv\.bias"):
                await own.load_weights(weights(folder, 1), 0)

    asyncio.run(exercise())
