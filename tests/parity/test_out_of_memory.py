"""An update that runs out of memory is repeated with less, and gives the gradient of one that did not."""

import dataclasses

import numpy as np
import pytest
import torch
from support import out_of_memory, trainers
from support.models import awkward_samples

from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.training.update import Update
from model_bridges.errors import RunError
from model_bridges.runtime import distributed

LONGEST_SAMPLE = 133


def samples_for(trainer, seed):
    """Return samples for all ranks to have some, with made-up routes if the trainer replays them."""
    samples = []
    for part in range(2):
        for sample in awkward_samples(10 * seed + part):
            trajectory = sample.trajectory
            if trainer.config.train.replay_routes:
                model = trainer.model.architecture
                offsets = np.arange(model.blocks)[:, None] + np.arange(model.experts.top_k)
                routes = (trajectory.token_ids[:, None, None] + offsets) % model.experts.count
                trajectory = dataclasses.replace(trajectory, routes=routes.astype(np.int16))
            samples.append(dataclasses.replace(sample, trajectory=trajectory, group=sample.group + 3 * part))
    return samples


def two_accumulated(folder, settings, max_tokens):
    """Accumulate two mini-batches. In the second, the last rank has no room for more than `max_tokens` tokens."""
    trainer = trainers.make_trainer(folder, settings)
    update = Update(trainer)
    loss = PolicyLoss(trainer.config.algorithm)
    first, second = (update.prepare(samples_for(trainer, seed), loss)[0] for seed in range(2))
    update.forward_backward(first)
    is_last_rank = distributed.rank() == distributed.size() - 1
    with out_of_memory.failing(lambda tokens, _: is_last_rank and tokens > max_tokens) as failures:
        update.forward_backward(second, is_last=True)
    update.reduce()
    gradient = torch.cat([slot.gradient for slot in trainer.optimizer.slots]).numpy()
    measured = {name: value for name, value in update.metrics().items() if value is not None}
    metrics = {name: value for name, value in measured.items() if name not in ("time_train", "mfu")}
    return np.concatenate(distributed.gather(gradient)), metrics, distributed.all_sum(len(failures))


@pytest.mark.parametrize(
    ("ranks", "model", "settings"),
    [
        (1, "moe", "train.replay_routes=true train.recompute=false"),
        (2, "untied_mtp", "train.mtp_weight=0.5"),
    ],
)
def test_a_repeated_update_has_the_same_gradient_and_metrics(on_ranks, model_folder, ranks, model, settings):
    arguments = ranks, two_accumulated, model_folder(model), settings
    expected, expected_metrics, no_failures = on_ranks(*arguments, 10**6)
    gradient, metrics, failures = on_ranks(*arguments, LONGEST_SAMPLE)
    assert no_failures == 0 < failures
    assert np.linalg.norm(gradient - expected) < 1e-4 * np.linalg.norm(expected)
    assert metrics == pytest.approx(expected_metrics, rel=1e-4, abs=1e-6)


def limits_after_one_failure(folder):
    trainer = trainers.make_trainer(folder)
    update = Update(trainer)
    (mini_batch,) = update.prepare(awkward_samples(), PolicyLoss(trainer.config.algorithm))
    with out_of_memory.failing(lambda *_: not failures) as failures:
        update.forward_backward(mini_batch)
    return trainer.recomputed, trainer.limits.micro_batch_tokens


def test_recomputation_is_tried_before_smaller_micro_batches(on_ranks, model_folder):
    recomputed, micro_batch_tokens = on_ranks(1, limits_after_one_failure, model_folder("tied"))
    assert recomputed.selective
    assert micro_batch_tokens == 16384


def step_after_giving_up(folder):
    trainer = trainers.make_trainer(folder, "train.recompute=false")
    update = Update(trainer)
    (mini_batch,) = update.prepare(samples_for(trainer, 0), PolicyLoss(trainer.config.algorithm))
    update.forward_backward(mini_batch)
    with (
        out_of_memory.failing(lambda tokens, _: distributed.rank() == 1 and tokens > 100),
        pytest.raises(RunError, match=r"Rank 1 .*train\.recompute"),
    ):
        update.forward_backward(mini_batch, is_last=True)
    with pytest.raises(RunError):
        update.step(lr=1.0)
    return trainer.optimizer.updates


def test_a_sample_that_cannot_fit_fails_on_all_ranks_and_leaves_no_gradient_to_apply(on_ranks, model_folder):
    assert on_ranks(2, step_after_giving_up, model_folder("tied")) == 0
