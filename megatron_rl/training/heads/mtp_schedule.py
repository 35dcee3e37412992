"""This module decides in which steps `train.mtp_weight=auto` trains the multi-token prediction (MTP) layer.

As RL changes the policy, a frozen MTP layer guesses its tokens less well, and sampling slows down. Training the layer
slows the update down instead. So the schedule adds up the sampling time that has been lost, and trains the layer for
one step whenever that sum would pay for it. Training then never takes more time than has already been lost.
"""

from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel

from megatron_rl.planning import costs
from model_bridges.architecture import Architecture


class MTPSchedule(BaseModel, frozen=True):
    """What a run has learned so far about its draft tokens. Checkpoints store it."""

    best_tokens_per_pass: float = 1.0
    """The highest `draft_tokens_per_pass` of any step."""
    lost_seconds: float = 0.0
    """The sampling time that has been lost by falling short of that, less what has been spent on training the layer."""
    is_due: bool = False
    """Whether the next step trains the layer."""

    def after_step(self, metrics: Mapping[str, float | None], model: Architecture) -> Self:
        """Return the schedule after a step with these metrics."""
        tokens_per_pass = metrics.get("draft_tokens_per_pass")
        if not tokens_per_pass:
            return self.model_copy(update={"is_due": False})
        best = max(self.best_tokens_per_pass, tokens_per_pass)
        sampling_seconds = metrics.get("time_rollout") or 0.0
        lost_seconds = self.lost_seconds + sampling_seconds * (1 - tokens_per_pass / best)
        price = relative_cost(model) * (metrics.get("time_train") or 0.0)
        is_due = lost_seconds > price
        if is_due:
            # A loss from long ago must not keep the layer in training once it has caught up.
            lost_seconds = min(lost_seconds - price, price)
        return type(self)(best_tokens_per_pass=best, lost_seconds=lost_seconds, is_due=is_due)


def relative_cost(model: Architecture) -> float:
    """Return the FLOPs of training the MTP layer, as a share of those of training the policy."""
    output_head = model.vocab * model.hidden
    experts = model.experts.top_k if model.experts else 0
    layer = costs.mtp_projection_weights(model) + costs.layer_weights(model, model.mtp_layers, experts=experts).total
    # The layer's loss gives the output head no gradient, which saves one of that head's three matrix products.
    return (layer + 2 / 3 * output_head) / (costs.active_weights(model) + output_head)
