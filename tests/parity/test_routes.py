"""Replayed routes against transformers with its routers overruled."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from support import models, trainers

from megatron_rl.cli.verification import comparison
from megatron_rl.cli.verification.reference import Reference
from model_bridges.runtime import distributed


def routes_of(ids):
    """`[tokens, blocks, 2]`, different in each block. Tokens that 5 divides are left to the router."""
    first = ids[:, None] + 3 * np.arange(4)
    return np.where((ids % 5 == 0)[:, None, None], -1, np.stack([first, first + 1], -1) % 8).astype(np.int16)


def overrule(model):
    current = {}
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: current.update(ids=x[0][0].numpy()))

    def choose(block, _router, _inputs, outputs):
        logits, _, own = outputs
        forced = torch.tensor(routes_of(current["ids"])[:, block]).long()
        chosen = torch.where(forced < 0, own, forced)
        shares = logits.softmax(-1).gather(1, chosen)
        if getattr(model.config, "norm_topk_prob", True):
            shares = shares / shares.sum(-1, keepdim=True)
        return logits, shares, chosen

    for block, layer in enumerate(model.get_decoder().layers):
        if hasattr(layer.mlp, "experts"):
            layer.mlp.gate.register_forward_hook(functools.partial(choose, block))


def errors_with_routes(folder, settings):
    trainer, whole, expected = trainers.make_trainer(folder, f"train.replay_routes=true {settings}"), [], None
    for sample in models.awkward_samples():
        trajectory = dataclasses.replace(sample.trajectory, routes=routes_of(sample.trajectory.token_ids))
        whole.append(dataclasses.replace(sample, trajectory=trajectory))
    if distributed.rank() == 0:
        overrule((reference := Reference(folder, torch.float32, torch.device("cpu"))).model)
        expected = reference.differentiate(whole, 1.0)
    samples = trainers.scattered(whole)
    errors = comparison.measure(trainer, samples, expected)
    for batch in trainer.prepare(samples).batches:
        assert batch.routes is None or batch.routes.shape[1] == 4 // trainer.model.layout.pp
    for sample in samples:
        assert (sample.trajectory.routes is not None) == (sample.trajectory.owner_rank == distributed.rank())
    return errors.logprobs.max(), errors.relative([errors.worst_tensor()])


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("moe", "parallel.tp=2 parallel.cp=2 parallel.ep=4"),
        ("moe", "parallel.pp=2 parallel.interleave=2 train.recompute=true"),
        ("qwen3_moe_mixed", "parallel.pp=2 parallel.ep=2"),
        ("next_mixed", "parallel.tp=2 parallel.pp=2"),
    ],
)
def test_every_layer_follows_its_own_routes(on_ranks, model_folder, model, settings):
    logprob_error, gradient_error = on_ranks(4, errors_with_routes, model_folder(model), settings)
    assert logprob_error < 1e-4
    assert gradient_error < 1e-3
