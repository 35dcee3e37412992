"""A trainer's slices reach the workers of a real vLLM that is cut in another way, and only those that they hold."""

import asyncio

import numpy as np
import pytest
import rehearse_sync
import torch
from support import formulas, trainers
from support.servers import with_vllm

from megatron_rl.planning.engine_memory import Demand
from megatron_rl.records import Request
from megatron_rl.weight_sync import buckets, exchange
from megatron_rl.weight_sync.check import bare_name
from model_bridges import slices
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.runtime import distributed
from model_bridges.weights import StoredWeights

SLOW, PROMPT = pytest.mark.slow, list(range(20, 50))


def exchanged(folder, settings, workers, node):
    """Per rank: whether its buffer got the stored values, and whether the rehearsal knows its slices."""
    trainer, config = trainers.make_trainer(folder, settings), trainers.make_config(folder, settings)
    spec, rank, ranks = HFModelConfig.read(folder), distributed.rank(), distributed.size()
    held = [rehearse_sync.held(spec, own, workers, config.rollout.expert_parallel) for own in range(workers)]
    stored = StoredWeights(trainer.model.source, torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 20_000)
        patch.setattr(distributed, "local_size", lambda: node)
        destinations = [(own, range(worker, ranks, workers)) for worker, own in enumerate(held)]
        rounds = exchange.plan_rounds(trainer.weights, stored.shapes, destinations)
    wrong, elements = [], 0
    for work in rounds:
        exchange.fill(buffer := torch.full((work.size,), 255, dtype=torch.uint8), trainer.weights, work)
        for entry in (entry for own in buckets.share(work.bucket, held[rank % workers]) for entry in own):
            elements += slices.volume(entry.region)
            wrong += [entry.name] * (not torch.equal(entry.view(buffer), stored.read(entry.name, entry.region)))
    holds = sum(slices.volume(box) for boxes in held[rank % workers].values() for box in boxes)
    rehearsed = rehearse_sync.owned(spec.table(), trainer.model.layout, spec.architecture.blocks, rank, ranks)
    rehearsed, real = ({bare_name(name): x[name] for name in x} for x in (rehearsed, trainer.weights.parts()))
    return distributed.gather((wrong, elements == holds, rehearsed == real))


@pytest.mark.parametrize("node", [1, 2, 4])
@pytest.mark.parametrize(
    ("model", "settings", "workers"),
    [
        ("tied", "parallel.tp=2 parallel.pp=2", 1),
        ("untied", "parallel.pp=2 parallel.interleave=2 parallel.cp=2", 2),
        ("moe_text", "parallel.ep=4", 2),
        ("moe_separate", "parallel.tp=2 parallel.ep=2 rollout.expert_parallel=true", 4),
        ("next_mixed", "parallel.tp=2 parallel.ep=2", 4),
    ],
)
def test_each_rank_gets_the_slices_of_its_worker(on_ranks, model_folder, model, settings, workers, node):
    assert on_ranks(4, exchanged, model_folder(model), settings, workers, node) == [([], True, True)] * 4


def synced_and_cold(folder, settings, logs):
    """Log-probs after a sync from the trainer's shards, and from the files; bytes received over bytes held."""
    with_vllm()
    trainer, config = (
        trainers.make_trainer(folder, settings),
        trainers.make_config(folder, f"{settings} output_dir={logs}"),
    )
    request, source = Request(PROMPT, 12, 1.0, 1.0, 0, (), seed=0), trainer.model.source

    async def exercise():
        with trainers.make_router(config, source, Demand(8, 64, 128)) as router:
            found = []
            for weights in (trainer.weights, StoredWeights(source, torch.float32)):
                router.syncer._rounds = []
                await router.load_weights(weights, 0)
                found.append(await router.generate(request, 0) if distributed.rank() == 0 else None)
            spec, tp = HFModelConfig.read(folder), config.rollout.tp
            held = rehearse_sync.held(spec, 0, tp, config.rollout.expert_parallel)
            held_bytes = 4 * sum(slices.volume(box) for boxes in held.values() for box in boxes)
            return found, router.syncer.bytes_per_worker / held_bytes

    return asyncio.run(exercise())


@pytest.mark.parametrize(
    ("ranks", "model", "settings"),
    [
        (2, "moe_text", "parallel.pp=2 rollout.tp=2 rollout.expert_parallel=true"),
        pytest.param(4, "moe_text", "parallel.ep=4 rollout.tp=2", marks=SLOW),
        pytest.param(
            4, "moe_text", "parallel.tp=2 parallel.pp=2 rollout.tp=4 rollout.expert_parallel=true", marks=SLOW
        ),
        pytest.param(4, "text", "parallel.tp=2 parallel.pp=2 rollout.tp=2", marks=SLOW),
        pytest.param(4, "text", "parallel.tp=2 parallel.pp=2", marks=SLOW),
        pytest.param(4, "next", "parallel.tp=4 parallel.ep=2 rollout.tp=2", marks=SLOW),
        pytest.param(4, "next_mixed", "parallel.pp=2 parallel.cp=2 rollout.tp=4", marks=SLOW),
        pytest.param(
            4, "qwen3_moe", "parallel.tp=2 parallel.ep=4 rollout.tp=2 rollout.expert_parallel=true", marks=SLOW
        ),
        pytest.param(4, "qwen3_moe_mixed", "parallel.pp=2 parallel.ep=2 rollout.tp=2", marks=SLOW),
    ],
)
def test_vllm_samples_as_after_a_cold_start(on_ranks, model_folder, tmp_path, ranks, model, settings):
    (synced, cold), share = on_ranks(
        ranks, synced_and_cold, model_folder(model), f"{settings} rollout.engine=vllm", tmp_path
    )
    np.testing.assert_array_equal(synced.logprobs, cold.logprobs)
    row = {"token_ids": [*PROMPT, *synced.token_ids.tolist()], "loss_mask": [0] * len(PROMPT) + [1] * 12}
    expected = formulas.score(formulas.load(model_folder(model)), row)[0].detach().numpy()
    assert np.abs(synced.logprobs - expected).mean() < 0.08
    assert 0.98 < share < 1.1
