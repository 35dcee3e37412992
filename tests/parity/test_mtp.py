"""The MTP layer's loss and gradients against a plain implementation, and the policy's update beside it."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from benchmarks.updating import train_on
from support import models, trainers
from support.mtp import MTP

from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.cli.verification import comparison
from megatron_rl.training.optim import optimizer
from megatron_rl.training.update import Update
from model_bridges.runtime import distributed

SMALL = "train.max_tokens_per_microbatch=100"
WEIGHT = 0.3


def samples():
    """One has no advantage, so that the policy skips it."""
    first, *others = models.awkward_samples()
    return [*others[:3], dataclasses.replace(others[3], advantage=0.0), *others[4:], first]


@functools.cache
def plain(folder):
    model = trainers.Reference(folder, torch.float32, torch.device("cpu")).model
    layer = MTP.load(folder, model.config.get_text_config())
    rows = [(torch.tensor(s.trajectory.token_ids).long(), torch.tensor(s.trajectory.loss_mask)) for s in samples()]
    loss = torch.cat([layer.cross_entropies(model, *row) for row in rows]).mean()
    (WEIGHT * loss).backward()
    policy = trainers.Reference(folder, torch.float32, torch.device("cpu")).differentiate(samples(), 1.0).gradients
    return loss.item(), policy, {f"mtp.{name}": parameter.grad for name, parameter in layer.named_parameters()}


def norm(gradients):
    return float(torch.cat([x.flatten() for x in gradients.values()]).double().norm())


def errors(folder, settings, parts):
    """With several parts, the samples are accumulated as they are while sampling goes on."""
    trainer = trainers.make_trainer(folder, f"{settings} train.mtp_weight={WEIGHT}")
    update, loss = Update(trainer), PolicyLoss(trainer.config.algorithm)
    for part in range(parts):
        update.forward_backward(*update.prepare(samples()[part::parts], loss), is_last=part == parts - 1)
    update.reduce()
    metrics, mtp_norm = update.metrics(), trainer.optimizer.gradient_norm("mtp")
    mtp_loss, policy, mtp = plain(folder) if distributed.rank() == 0 else (1, None, None)
    found = comparison.Errors(np.zeros(0), comparison.gradient_errors(trainer, policy and policy | mtp))
    assert sum(name.startswith("mtp.") for name in found.gradients) >= 15
    norms = policy and (metrics["grad_norm"] / norm(policy), mtp_norm / norm(mtp))
    return metrics["mtp_loss"] - mtp_loss, found.worst_tensor(), found.relative([found.worst_tensor()]), norms


@pytest.mark.parametrize(
    ("ranks", "model", "settings", "parts"),
    [
        (1, "tied_mtp", "", 1),
        (1, "untied_mtp", "train.max_tokens_per_microbatch=1 train.recompute=true", 1),
        (1, "moe_mtp", "train.share_prefixes=false", 3),
        (2, "untied_mtp", SMALL, 2),
        (2, "tied_mtp", "parallel.tp=2", 1),
        (2, "untied_mtp", "parallel.tp=2 parallel.sequence=false", 1),
        (2, "untied_mtp", f"parallel.pp=2 {SMALL}", 1),
        (2, "tied_mtp", f"parallel.pp=2 parallel.interleave=2 {SMALL}", 2),
        (2, "tied_mtp", "parallel.cp=2", 1),
        (2, "moe_mtp", f"parallel.ep=2 {SMALL}", 1),
        (4, "untied_mtp", "parallel.tp=2 parallel.cp=2", 2),
        (4, "untied_mtp", "parallel.pp=4", 1),
        (4, "moe_mtp", f"parallel.tp=2 parallel.ep=2 parallel.pp=2 {SMALL}", 2),
        (4, "next_mtp", "parallel.tp=2 parallel.ep=2 parallel.pp=2", 1),
    ],
)
def test_loss_and_gradients_match_a_plain_implementation(on_ranks, model_folder, ranks, model, settings, parts):
    loss_error, tensor, gradient_error, norm_ratios = on_ranks(ranks, errors, model_folder(model), settings, parts)
    assert abs(loss_error) < 1e-4
    assert gradient_error < 1e-3, tensor
    assert norm_ratios == pytest.approx((1, 1), abs=1e-4)


def weights_after(folder, settings):
    trainer = trainers.make_trainer(folder, f"{settings} optimizer.clip_grad=0.01 optimizer.eps=1e-3")
    metrics = [train_on(trainer, samples(), 1e-2) for _ in range(2)]
    assert metrics[0]["grad_norm"] > 0.01
    slots = [slot for slot in trainer.optimizer.slots if slot.group != "mtp"]
    return torch.cat([slot.state["weights"] for slot in slots]).numpy(), metrics


@pytest.mark.parametrize("settings", ["", "model.lora_rank=4 model.dtype=bfloat16"])
def test_the_policys_update_is_the_same_to_the_bit(on_ranks, model_folder, settings):
    without, _ = on_ranks(1, weights_after, model_folder("tied_mtp"), settings)
    beside, (first, second) = on_ranks(1, weights_after, model_folder("tied_mtp"), f"{settings} train.mtp_weight=50")
    assert np.array_equal(without, beside)
    assert second["mtp_loss"] < first["mtp_loss"] - 0.05


def with_rests(folder, settings):
    """Take four steps, of which `auto` trains the layer in the third. Only rank 0's times call for that."""
    optimizer.BUCKET_ELEMENTS = 2000
    trainer = trainers.make_trainer(folder, f"{settings} optimizer.eps=1e-3", engines_draft=True)
    steps = []
    for tokens_per_pass in (3.0, 1.5, 3.0, 3.0):
        before = [slot.state["weights"].clone() for slot in trainer.optimizer.slots]
        metrics = train_on(trainer, samples(), 1e-2)
        slots = zip(trainer.optimizer.slots, before, strict=True)
        changed = {slot.group for slot, old in slots if not torch.equal(slot.state["weights"], old)}
        steps.append((set().union(*distributed.gather(changed)), metrics.get("mtp_loss")))
        sampling = 100.0 if distributed.rank() == 0 else 0.0
        drafts = {"draft_tokens_per_pass": tokens_per_pass, "draft_acceptance_rate": (tokens_per_pass - 1) / 3}
        trainer.finish_step(drafts | {"time_rollout": sampling, "time_train": 1.0})
    optimizer.BUCKET_ELEMENTS = None
    return steps, trainer.sample_logprobs(samples())


@pytest.mark.parametrize("settings", [SMALL, "parallel.pp=2"])
def test_a_layer_that_rests_stays_as_it_is_and_the_policy_learns_the_same(on_ranks, model_folder, settings):
    steps, logprobs = on_ranks(2, with_rests, model_folder("tied_mtp"), settings)
    _, with_frozen_layer = on_ranks(2, with_rests, model_folder("tied_mtp"), f"{settings} train.mtp_weight=0")
    assert [changed for changed, _ in steps] == [{"policy"}, {"policy"}, {"policy", "mtp"}, {"policy"}]
    assert [loss is not None for _, loss in steps] == [False, False, True, False]
    np.testing.assert_allclose(np.concatenate(logprobs), np.concatenate(with_frozen_layer), atol=1e-4)


def in_parts(folder, aggregation, parts):
    trainer = trainers.make_trainer(folder, f"algorithm.aggregation={aggregation} algorithm.entropy_coef=0.1")
    update = Update(trainer)
    for part in range(parts):
        update.forward_backward(*update.prepare(samples()[part::parts], PolicyLoss(trainer.config.algorithm)))
    update.reduce()
    return torch.cat([slot.gradient for slot in trainer.optimizer.slots]).numpy(), update.metrics()


@pytest.mark.parametrize("aggregation", ["seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"])
def test_accumulated_parts_are_one_mini_batch(on_ranks, model_folder, aggregation):
    (whole, wanted), (parts, got) = (on_ranks(1, in_parts, model_folder("tied"), aggregation, n) for n in (1, 3))
    assert np.linalg.norm(parts - whole) < 1e-4 * np.linalg.norm(whole)
    for name in ("loss", "grad_norm", "entropy"):
        assert got[name] == pytest.approx(wanted[name], rel=1e-4)
