"""Score centering against exact expectations, on a vocabulary so small that every token can be sampled in turn."""

import pytest
import torch

from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.algorithms.loss_types import LossInputs, Predictions
from megatron_rl.config import AlgorithmConfig
from model_bridges.errors import UserError

LOGITS = torch.tensor([0.5, 2.0, -1.0, 0.0, 1.0, -0.5])
WEIGHTS = ["none", "truncate", "mask"]


def expected_gradient(engine, advantages, *, k, **settings):
    """The gradient by the logits, averaged over the engine's probabilities `engine`."""
    logits, vocab = LOGITS.clone().requires_grad_(), len(LOGITS)
    logprobs, top = logits.log_softmax(0), engine.log().topk(k)
    inputs = LossInputs(advantages, torch.arange(vocab), engine.log(), rollout_top_logprobs=top.values.expand(vocab, k))
    policy = Predictions(logprobs, torch.zeros(vocab), at_rollout_top=logprobs[top.indices].expand(vocab, k))
    losses = PolicyLoss(AlgorithmConfig(**settings))(inputs, policy).losses
    return torch.autograd.grad((engine * losses).sum(), logits)[0]


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("rest", [0.02, 0.2])
def test_a_constant_advantage_teaches_nothing(weight, rest):
    """Outside its three likeliest tokens, the engine is proportional to the trainer, as the method assumes."""
    engine = LOGITS.softmax(0)
    engine[[0, 1, 2]] = 0
    engine *= rest / engine.sum()
    engine[[0, 1, 2]] = torch.tensor([0.45, 0.2, 0.35]) * (1 - rest)
    ones = torch.ones(len(LOGITS))
    for k in (3, len(LOGITS)):
        centered = expected_gradient(engine, ones, k=k, correction="score_centering", centering_weight=weight)
        assert centered.abs().max() < 1e-6
    assert expected_gradient(engine, ones, k=3, correction="truncate").abs().max() > 0.01


@pytest.mark.parametrize("weight", WEIGHTS)
def test_without_a_mismatch_it_is_the_policy_gradient(weight):
    logits, advantages = LOGITS.clone().requires_grad_(), torch.tensor([1.0, -2.0, 0.5, 0.0, 3.0, 1.0])
    (plain,) = torch.autograd.grad(-(logits.softmax(0) * advantages).sum(), logits)
    centered = expected_gradient(
        LOGITS.softmax(0), advantages, k=2, correction="score_centering", centering_weight=weight
    )
    torch.testing.assert_close(centered, plain)


def test_it_takes_no_other_loss_and_no_old_logprobs():
    assert not PolicyLoss(AlgorithmConfig(correction="score_centering")).needs.old
    with pytest.raises(UserError, match=r"algorithm\.loss"):
        PolicyLoss(AlgorithmConfig(preset="gspo", correction="score_centering"))
