"""Losses on pairs of a chosen and a rejected reply: DPO, IPO, SimPO, a user's function, and a reward model's.

A pair's samples are one `Sample.unit`, so they are in one micro-batch. Their advantage says which side they are on.
"""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.algorithms.functions import Function, check_options
from megatron_rl.algorithms.loss_types import LossInputs, LossOutput, Needs, Predictions
from megatron_rl.config.preference import PreferenceConfig
from model_bridges.errors import UserError

CHOSEN = 1.0
REJECTED = -1.0
INPUTS = (
    "chosen_logprobs",
    "rejected_logprobs",
    "reference_chosen_logprobs",
    "reference_rejected_logprobs",
    "chosen_tokens",
    "rejected_tokens",
    "beta",
    "gamma",
)
"""The parameters that a preference loss may have. Tensors are `[pairs]`, and log-probs are sums over a reply."""


def dpo(
    chosen_logprobs: Tensor,
    rejected_logprobs: Tensor,
    reference_chosen_logprobs: Tensor,
    reference_rejected_logprobs: Tensor,
    beta: float,
) -> Tensor:
    """Return the loss of direct preference optimization (arXiv 2305.18290)."""
    chosen_gain = chosen_logprobs - reference_chosen_logprobs
    rejected_gain = rejected_logprobs - reference_rejected_logprobs
    return -F.logsigmoid(beta * (chosen_gain - rejected_gain))


def ipo(
    chosen_logprobs: Tensor,
    rejected_logprobs: Tensor,
    reference_chosen_logprobs: Tensor,
    reference_rejected_logprobs: Tensor,
    chosen_tokens: Tensor,
    rejected_tokens: Tensor,
    beta: float,
) -> Tensor:
    """Return the loss of identity preference optimization (arXiv 2310.12036), on gains per token as in TRL."""
    chosen_gain = (chosen_logprobs - reference_chosen_logprobs) / chosen_tokens
    rejected_gain = (rejected_logprobs - reference_rejected_logprobs) / rejected_tokens
    return (chosen_gain - rejected_gain - 1 / (2 * beta)) ** 2


def simpo(
    chosen_logprobs: Tensor,
    rejected_logprobs: Tensor,
    chosen_tokens: Tensor,
    rejected_tokens: Tensor,
    beta: float,
    gamma: float,
) -> Tensor:
    """Return the loss of simple preference optimization (arXiv 2405.14734), which needs no reference model."""
    difference = chosen_logprobs / chosen_tokens - rejected_logprobs / rejected_tokens
    return -F.logsigmoid(beta * difference - gamma)


PREFERENCE_LOSSES: dict[str, Callable[..., Any]] = {"dpo": dpo, "ipo": ipo, "simpo": simpo}


class PairLoss(abc.ABC):
    """A `Loss` that gives one number for each pair."""

    needs: Needs
    metrics: tuple[str, ...]
    author: str | None

    @abc.abstractmethod
    def of_pairs(self, inputs: LossInputs, predictions: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the losses and the `metrics` of a micro-batch's pairs, `[pairs]`, from its log-probs or values."""

    def needs_sequences(self, inputs: LossInputs) -> bool:
        return True

    def __call__(self, inputs: LossInputs, policy: Predictions) -> LossOutput:
        """Return each pair's loss, spread evenly over its tokens."""
        assert inputs.unit_ids is not None
        losses, metrics = self.of_pairs(inputs, policy.logprobs)
        tokens_per_pair = torch.bincount(inputs.unit_ids)
        shares = 1 / tokens_per_pair[inputs.unit_ids].double()
        token_losses = (losses[inputs.unit_ids] * shares).float()
        return LossOutput(token_losses, {name: values[inputs.unit_ids] for name, values in metrics.items()}, shares)


class PreferenceLoss(PairLoss):
    """The `Loss` of the `dpo` command. A user's function also gets the `options` that it names."""

    def __init__(self, config: PreferenceConfig, options: Mapping[str, Any] | None = None) -> None:
        self._config = config
        # A config that serves RL too may have options for RL's functions, which no built-in one here takes.
        options = {} if config.loss in PREFERENCE_LOSSES else options or {}
        self._function = Function(config.loss, "loss", PREFERENCE_LOSSES, INPUTS, options)
        check_options(options, self._function)
        self.author = None if self._function.is_built_in else self._function.title
        reads_reference = any(name.startswith("reference_") for name in self._function.inputs)
        self.needs = Needs(reference=reads_reference, every_sample=True)
        self.metrics = ("margin", "pair_accuracy", "chosen_logprob", "rejected_logprob")

    @override
    def of_pairs(self, inputs: LossInputs, predictions: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        sum_by_side = functools.partial(_sum_by_side, inputs)
        values: dict[str, Any] = {"beta": self._config.beta, "gamma": self._config.gamma}
        values["chosen_logprobs"], values["rejected_logprobs"] = sum_by_side(predictions)
        values["chosen_tokens"], values["rejected_tokens"] = sum_by_side(torch.ones_like(predictions))
        if inputs.reference_logprobs is not None:
            sums = sum_by_side(inputs.reference_logprobs)
            values["reference_chosen_logprobs"], values["reference_rejected_logprobs"] = sums
        return self._call_function(values), self._metrics(values)

    def try_out(self, device: torch.device) -> None:
        """Call the function on made-up pairs, so that most mistakes show before a model loads."""
        numbers = torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64, device=device, requires_grad=True)
        values: dict[str, Any] = {name: -numbers.roll(shift) for shift, name in enumerate(INPUTS)}
        values |= {"chosen_tokens": numbers.detach(), "rejected_tokens": numbers.detach()}
        self._call_function(values | {"beta": self._config.beta, "gamma": self._config.gamma})

    def _call_function(self, values: Mapping[str, Any]) -> Tensor:
        def provider(name: str) -> Callable[[], Any]:
            # The function gets copies, which it may change in place.
            return lambda: values[name].clone() if isinstance(values[name], Tensor) else values[name]

        losses = self._function({name: provider(name) for name in INPUTS})
        expected = values["chosen_logprobs"]
        if not isinstance(losses, Tensor) or losses.shape != expected.shape:
            got = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"{losses!r:.60}"
            raise UserError(
                f"{self._function.title} returned {got} for {len(expected)} pairs. Return a tensor with one loss per "
                "pair. The trainer takes their mean."
            )
        return losses

    @torch.no_grad()
    def _metrics(self, values: Mapping[str, Any]) -> dict[str, Tensor]:
        chosen = values["chosen_logprobs"].detach()
        rejected = values["rejected_logprobs"].detach()
        if self.needs.reference:
            chosen_reward = chosen - values["reference_chosen_logprobs"]
            rejected_reward = rejected - values["reference_rejected_logprobs"]
        else:
            chosen_reward = chosen / values["chosen_tokens"]
            rejected_reward = rejected / values["rejected_tokens"]
        margin = self._config.beta * (chosen_reward - rejected_reward)
        return _margin_metrics(margin) | {"chosen_logprob": chosen, "rejected_logprob": rejected}


class RewardLoss(PairLoss):
    """The Bradley-Terry loss of the `reward-model` command. A side is one sequence, whose last value is its score.

    `center_coef` weighs a penalty that keeps the scores around zero (arXiv 2312.09244).
    """

    def __init__(self, center_coef: float) -> None:
        self._center_coef = center_coef
        self.author = None
        self.needs = Needs(every_sample=True)
        self.metrics = ("margin", "pair_accuracy", "chosen_score", "rejected_score")

    @override
    def of_pairs(self, inputs: LossInputs, predictions: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        # A micro-batch has at least two sequences, so the rolled ids differ at its end too.
        is_last = inputs.sequence_ids != inputs.sequence_ids.roll(-1)
        chosen, rejected = _sum_by_side(inputs, predictions * is_last)
        margin = chosen - rejected
        losses = -F.logsigmoid(margin) + self._center_coef * (chosen + rejected) ** 2
        return losses, _margin_metrics(margin) | {"chosen_score": chosen, "rejected_score": rejected}


def _sum_by_side(inputs: LossInputs, values: Tensor) -> tuple[Tensor, ...]:
    """Return the sums of `values`, `[tokens]`, over each pair's chosen and its rejected side. Both are `[pairs]`."""
    assert inputs.unit_ids is not None
    pairs = int(inputs.unit_ids.max()) + 1
    rows = 2 * inputs.unit_ids + (inputs.advantages == REJECTED)
    # In float32, the sum over a long reply would lose the small differences that the losses are made of.
    sums = values.new_zeros(2 * pairs, dtype=torch.float64).index_add(0, rows, values.double())
    return sums.view(pairs, 2).unbind(1)


def _margin_metrics(margin: Tensor) -> dict[str, Tensor]:
    # A tie counts as half, so a model that cannot tell the sides apart has the accuracy of a guess.
    return {"margin": margin, "pair_accuracy": (margin.sign() + 1) / 2}
