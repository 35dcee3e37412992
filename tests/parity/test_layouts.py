"""Log-probs and every tensor's raw gradient against transformers, which sees one sample at a time."""

import re
from unittest import mock

import pytest
import torch
from benchmarks.updating import train_on
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from support import trainers
from support.models import awkward_samples

from model_bridges.runtime import distributed

SMALL = "train.max_tokens_per_microbatch=100"
APART = "train.share_prefixes=false"
CASES = [
    *[(1, model, "") for model in ("tied", "untied", "text", "released", "llama", "qwen2", "qwen3")],
    (1, "tied", APART),
    (1, "tied", SMALL),
    (1, "tied", "train.max_tokens_per_microbatch=1"),
    (1, "tied", "train.recompute=true rollout.temperature=0.7"),
    *[(1, model, "") for model in ("moe", "moe_separate", "moe_text")],
    *[(1, model, "") for model in ("qwen3_moe", "qwen3_moe_mixed", "next", "next_mixed", "sigmoid")],
    *[(2, model, f"parallel.{kind}=2") for model in ("qwen3_moe", "next") for kind in ("tp", "pp", "cp", "ep")],
    (2, "moe", SMALL),
    (2, "moe", "parallel.tp=2"),
    (2, "moe", "parallel.ep=2"),
    (2, "moe_separate", f"parallel.ep=2 {APART} {SMALL} train.recompute=true"),
    (2, "moe", "parallel.ep=2 parallel.cp=2"),
    (2, "tied", ""),
    (2, "tied", SMALL),
    *[(2, model, "parallel.tp=2") for model in ("tied", "untied", "llama", "qwen2", "qwen3")],
    (2, "tied", "parallel.tp=2 parallel.sequence=false"),
    (2, "llama", "parallel.tp=2 parallel.sequence=false"),
    (2, "tied", f"parallel.tp=2 train.recompute=true {APART}"),
    (2, "tied", f"parallel.pp=2 {SMALL}"),
    (2, "untied", "parallel.pp=2 parallel.stage_layers=[1,3] train.recompute=true"),
    (2, "tied", f"parallel.pp=2 parallel.interleave=2 {SMALL}"),
    (2, "untied", f"parallel.pp=2 parallel.interleave=2 {APART}"),
    (2, "tied", "parallel.cp=2"),
    (2, "llama", f"parallel.cp=2 {APART} {SMALL}"),
    (3, "tied", f"parallel.pp=3 {SMALL}"),
    (4, "tied", ""),
    (4, "tied", "parallel.tp=4"),
    (4, "untied", "parallel.tp=4 parallel.sequence=false"),
    (4, "qwen2", "parallel.tp=4"),
    (4, "tied", f"parallel.tp=2 {SMALL}"),
    (4, "tied", f"parallel.pp=2 {SMALL}"),
    (4, "tied", f"parallel.tp=2 parallel.pp=2 {SMALL} train.recompute=true"),
    (4, "tied", "parallel.tp=2 parallel.cp=2 train.recompute=true"),
    (4, "untied", f"parallel.cp=2 parallel.pp=2 parallel.interleave=2 {SMALL}"),
    (4, "tied", "parallel.cp=4"),
    (4, "moe", "parallel.ep=4"),
    (4, "moe", f"parallel.ep=2 {SMALL}"),
    (4, "moe", f"parallel.ep=4 parallel.tp=2 {APART}"),
    (4, "moe", f"parallel.tp=2 parallel.ep=2 parallel.pp=2 {SMALL}"),
    (4, "moe", f"parallel.ep=2 parallel.pp=2 parallel.interleave=2 {APART} {SMALL}"),
    # The first pipeline stage has no experts.
    (4, "qwen3_moe_mixed", f"parallel.ep=2 parallel.pp=2 {SMALL}"),
    (4, "qwen3_moe_mixed", "parallel.tp=2 parallel.ep=2 parallel.pp=2 parallel.interleave=2"),
    (4, "next", "parallel.tp=4 parallel.ep=2 train.recompute=true"),
    (4, "next_mixed", f"parallel.tp=2 parallel.cp=2 parallel.ep=4 {APART}"),
    (8, "moe", f"parallel.tp=2 parallel.ep=2 parallel.pp=2 {APART} train.recompute=true"),
    (8, "moe", "parallel.tp=2 parallel.cp=2 parallel.ep=8"),
    (8, "tied", f"parallel.tp=2 parallel.pp=2 {SMALL}"),
    (8, "untied", "parallel.tp=4 parallel.pp=2"),
    (8, "tied", "parallel.tp=4"),
]


@pytest.mark.parametrize(("ranks", "model", "settings"), CASES)
def test_matches_transformers(on_ranks, model_folder, ranks, model, settings):
    logprob_error, tensor, gradient_error, norm_ratio = on_ranks(ranks, trainers.parity, model_folder(model), settings)
    assert logprob_error < 1e-4
    assert gradient_error < 1e-3, tensor
    assert norm_ratio == pytest.approx(1, abs=1e-4)


def reductions_and_passes(folder, settings):
    """In their order: `r` where a bucket's reduction starts, and `p` where a backward pass reaches the first layer."""
    trainer, events = trainers.make_trainer(folder, settings), []
    trainer.model.stages[0].decoder.layers[0].norm.weight.register_hook(lambda _: events.append("p"))
    start = _ParamAndGradBucketGroup.start_grad_sync
    with mock.patch.object(
        _ParamAndGradBucketGroup, "start_grad_sync", lambda *a, **k: events.append("r") or start(*a, **k)
    ):
        for _ in range(2):
            events.clear()
            train_on(trainer, awkward_samples(), 1e-3)
    return "".join(events), torch.cat([shard.parameter.flatten() for shard in trainer.model.shards]).detach().numpy()


def updates_and_gatherings(folder, settings):
    """In their order: `u` where weights are updated, `g` where a gathering starts, and `w` where one is waited for."""
    trainer, events = trainers.make_trainer(folder, settings), []

    def noting(owner, name, letter):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: events.append(letter) or real(*a, **k))

    groups = _ParamAndGradBucketGroup
    updating = noting(trainer.optimizer, "_update", "u")
    with updating, noting(groups, "start_param_sync", "g"), noting(groups, "finish_param_sync", "w"):
        train_on(trainer, awkward_samples(), 1e-3)
    weights = torch.cat([shard.parameter.flatten() for shard in trainer.model.shards]).detach().numpy()
    return "".join(events), distributed.gather(weights)


def test_the_gathering_of_weights_overlaps_their_update(on_ranks, model_folder):
    (events, weights), (plain_events, plain_weights) = (
        on_ranks(2, updates_and_gatherings, model_folder("moe"), f"optimizer.eps=1e-3 optimizer.overlap={on}")
        for on in (True, False)
    )
    assert re.fullmatch("(u*g){4,}w+", events) and "gu" in events and re.fullmatch("u+g+", plain_events)
    assert (weights[0] == weights[1]).all() and abs(weights[0] - plain_weights[0]).max() < 1e-6


def test_the_reduction_overlaps_the_last_backward_pass(on_ranks, model_folder):
    (events, weights), (plain_events, plain_weights) = (
        on_ranks(2, reductions_and_passes, model_folder("untied"), f"{SMALL} optimizer.eps=1e-3 optimizer.overlap={on}")
        for on in (True, False)
    )
    assert re.fullmatch("p+r{4,}pr{1,3}", events) and re.fullmatch("pp+r+", plain_events)
    assert abs(weights - plain_weights).max() < 1e-6
