"""These are the losses that the trainer differentiates: cross-entropy for SFT, and the policy loss for RL."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.algorithms.functions import Function, Spec
from megatron_rl.algorithms.loss_terms import TermInputs, terms_for
from megatron_rl.algorithms.loss_types import LossInputs, LossOutput, Needs, Predictions
from megatron_rl.algorithms.policy_losses import POLICY_LOSSES, reinforce
from megatron_rl.config import AlgorithmConfig
from model_bridges.errors import UserError

INPUTS = (
    "logprobs",
    "unmasked_logprobs",
    "entropy",
    "old_logprobs",
    "rollout_logprobs",
    "reference_logprobs",
    "teacher_logprobs",
    "advantages",
    "sequence_ids",
    "step",
)
"""The parameters that a loss function may have."""
_RUN_METRICS = re.compile(
    r"step|lr|mfu|entropy|grad_norm|mtp_loss|skipped_updates|(truncated|unscored|zero_advantage)_frac"
    r"|(reward[_/]|time_|tokens|response_tokens_|logprob_gap|staleness_|groups_).*"
)
"""The names of the run's own metrics. A loss function's metric with such a name is logged as `loss/NAME`."""
logger = logging.getLogger(__name__)


class CrossEntropy:
    """The loss of SFT."""

    needs = Needs(every_sample=True)
    metrics: tuple[str, ...] = ()
    author: str | None = None

    def needs_sequences(self, inputs: LossInputs) -> bool:
        return False

    def __call__(self, inputs: LossInputs, policy: Predictions) -> LossOutput:
        return LossOutput(-policy.logprobs)


class PolicyLoss:
    """The loss of RL: a loss function, followed by the config's loss terms.

    `function` replaces `algorithm.loss`.
    """

    def __init__(self, config: AlgorithmConfig, function: Spec | None = None) -> None:
        settings = config.model_dump(include={"clip_low", "clip_high", "dual_clip"})
        spec = function or config.loss
        is_centered = config.correction == "score_centering"
        built_in = POLICY_LOSSES | {"clip": reinforce} if is_centered else POLICY_LOSSES
        self.function = Function(spec, "loss", built_in, INPUTS, config.options, settings)
        if is_centered and spec != "clip":
            raise UserError(
                f"{self.function.title} does not work with algorithm.correction=score_centering, which has a loss of "
                "its own. Set algorithm.loss=clip, or choose another correction."
            )
        self.author = None if self.function.is_built_in else self.function.title
        self._old_is_rollout = config.old_policy == "rollout"
        reads = self.function.inputs
        self._terms = terms_for(config, function_reads_teacher="teacher_logprobs" in reads)

        # A built-in function gives no gradient without an advantage. Of a user's, that is not known.
        self.needs = Needs(
            old="old_logprobs" in reads,
            rollout="rollout_logprobs" in reads,
            reference="reference_logprobs" in reads,
            every_sample=not self.function.is_built_in,
        )
        self.metrics: tuple[str, ...] = ("clipped_frac",) if self.function.is_built_in else ()
        for term in self._terms:
            self.needs |= term.needs
            self.metrics += term.metrics
        if self._old_is_rollout:
            self.needs = replace(self.needs, old=False, rollout=True)

    def needs_sequences(self, inputs: LossInputs) -> bool:
        if self.author:
            return True
        # While the policy is the old one, each part of a sequence has the same ratio as the whole: 1.
        has_moved = inputs.old_logprobs is not None or self._old_is_rollout
        if has_moved and "sequence_ids" in self.function.inputs:
            return True
        return any(term.needs_sequences(policy_has_moved=has_moved) for term in self._terms)

    def __call__(self, inputs: LossInputs, policy: Predictions) -> LossOutput:
        old_logprobs = inputs.rollout_logprobs if self._old_is_rollout else inputs.old(policy.logprobs)
        advantages = inputs.advantages
        for term in self._terms:
            advantages = term.adjust_advantages(advantages, old_logprobs, inputs)

        arguments = vars(inputs) | policy._asdict() | {"old_logprobs": old_logprobs, "advantages": advantages}
        arguments["unmasked_logprobs"] = policy.unmasked_logprobs
        of_function = self._call_function(arguments)

        term_inputs = TermInputs(given=inputs, policy=policy, old_logprobs=old_logprobs, advantages=advantages)
        losses = of_function.losses
        term_metrics: dict[str, Tensor] = {}
        for term in self._terms:
            output = term.apply(losses, term_inputs)
            losses = output.losses
            term_metrics |= output.metrics

        metrics = dict(term_metrics)
        for name, values in of_function.metrics.items():
            is_taken = name in term_metrics or _RUN_METRICS.fullmatch(name)
            metrics[f"loss/{name}" if is_taken else name] = values
        return LossOutput(losses, metrics)

    def try_out(self, device: torch.device) -> None:
        """Call the function on two made-up sequences, so that most mistakes show before a model loads."""
        numbers = torch.linspace(0.1, 2.0, 7, device=device)
        arguments: dict[str, Any] = {name: -numbers.roll(shift) for shift, name in enumerate(INPUTS)}
        arguments |= {
            "logprobs": (-numbers).requires_grad_(),
            "unmasked_logprobs": (-numbers).requires_grad_(),
            "entropy": numbers.flip(0).requires_grad_(),
            "sequence_ids": (numbers > 1).long(),
            "advantages": numbers.round() - 0.5,
            "step": 1,
        }
        if not self._call_function(arguments).losses.requires_grad:
            logger.warning("%s has no gradient: only `logprobs` and `entropy` carry one.", self.function.title)

    def _call_function(self, arguments: Mapping[str, Any]) -> LossOutput:
        """Call the loss function, and check what it returns."""

        def provider(value: Any) -> Callable[[], Any]:
            # A user's function gets copies, which it may change in place.
            if self.author and isinstance(value, Tensor):
                return value.clone
            return lambda: value

        result = self.function({name: provider(arguments[name]) for name in INPUTS})
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        losses = outputs.pop("loss", None)
        checked = self._checked("loss", losses, like=arguments["logprobs"])
        metrics = {str(name): self._checked(name, value, like=checked) for name, value in outputs.items()}
        return LossOutput(checked, metrics)

    def _checked(self, name: str, output: Any, *, like: Tensor) -> Tensor:
        """Return `output`, if it is a tensor with the shape and the device of `like`."""
        if not isinstance(output, Tensor):
            got = f"{output!r:.60}"
        elif output.shape != like.shape or output.device != like.device:
            got = f"the shape {list(output.shape)} on {output.device}"
        else:
            return output
        raise UserError(
            f"{self.function.title} returned {got} as `{name}`, for {len(like)} tokens on {like.device}. "
            "Return a tensor with one value per token, which the trainer aggregates, or a dict of such tensors "
            "with one under `loss`."
        )
