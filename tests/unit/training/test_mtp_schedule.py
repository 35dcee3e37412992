"""In which steps `train.mtp_weight=auto` trains the MTP layer."""

import numpy as np
import pytest
from support.models import shared

from megatron_rl.training.heads.mtp_schedule import MTPSchedule, relative_cost
from model_bridges.hf.model_config import HFModelConfig


@pytest.fixture(scope="module")
def model():
    return HFModelConfig.read(shared("qwen35/Qwen3.5-4B")).architecture


def metrics_of(tokens_per_pass, drafts):
    metrics = {"draft_tokens_per_pass": tokens_per_pass}
    if tokens_per_pass and drafts:
        metrics["draft_acceptance_rate"] = (tokens_per_pass - 1) / drafts
    return metrics


def trained_steps(model, tokens_per_pass, sampling=45.0, update=30.0, drafts=None):
    schedule, due = MTPSchedule(), []
    for tokens, count in zip(tokens_per_pass, drafts or [3] * len(tokens_per_pass), strict=True):
        schedule = schedule.after_step(
            metrics_of(tokens, count) | {"time_rollout": sampling, "time_train": update}, model
        )
        due.append(schedule.is_due)
    return due


def test_the_cost_of_the_4bs_layer(model):
    """Its block has 107 million weights and its projection 13. The output head has 636, and the other layers 3,569."""
    assert relative_cost(model) == pytest.approx((107 + 13 + 2 / 3 * 636) / (3569 + 636), rel=0.01)


@pytest.mark.parametrize("tokens_per_pass", [[3.0] * 50, [1.0] * 50, [None] * 50, np.linspace(2, 3, 50)])
def test_a_layer_that_does_not_get_worse_is_never_trained(model, tokens_per_pass):
    assert not any(trained_steps(model, tokens_per_pass))


@pytest.mark.parametrize("chance", [0.3, 0.85, 0.99])
def test_an_engine_that_chooses_fewer_draft_tokens_does_not_get_the_layer_trained(model, chance):
    drafts = [3, 3, *[1] * 20, *[2] * 20, *[0] * 20, 3]
    tokens_per_pass = [sum(chance**position for position in range(count + 1)) for count in drafts]
    assert not any(trained_steps(model, tokens_per_pass, drafts=drafts))


def test_a_layer_is_still_trained_after_the_engine_has_given_up_on_it(model):
    due = trained_steps(model, [3.0, 1.2, 1.0, 1.0, 1.0, 3.0, 3.0], drafts=[3, 1, 0, 0, 0, 3, 3])
    assert due == [False, True, True, True, True, False, False]


def test_a_layer_that_has_fallen_far_behind_is_trained_until_it_has_caught_up(model):
    assert trained_steps(model, [3.0] + [1.5] * 20 + [3.0] * 5) == [False] + [True] * 20 + [False] * 5


def test_a_small_loss_is_answered_now_and_then(model):
    """Each step loses 0.9 s, and training costs 3.9 s."""
    assert sum(trained_steps(model, [3.0] + [2.94] * 100)) == 23


def test_training_never_costs_more_than_has_been_lost(model):
    generator = np.random.default_rng(0)
    for _ in range(50):
        tokens = np.clip(3 + generator.normal(0, 0.05, 60).cumsum(), 1, 4)
        sampling, update = generator.uniform(1, 100, 2)
        lost = (sampling * (1 - tokens / np.maximum.accumulate(tokens))).cumsum()
        spent = relative_cost(model) * update * np.cumsum(trained_steps(model, tokens, sampling, update))
        assert (spent <= lost + 1e-9).all()
