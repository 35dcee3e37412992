"""This module decides in which steps `train.mtp_weight=auto` trains the multi-token prediction (MTP) layer.

As RL changes the policy, a frozen MTP layer guesses its tokens less well, and sampling slows down. Training the layer
slows the update down instead. So the schedule adds up the sampling time that has been lost, and trains the layer for
one step whenever that sum would pay for it. Training then never takes more time than has already been lost.

The engines choose their number of draft tokens by its speed, and fewer of them yield fewer tokens however good the
layer is. So the layer is judged by its *chance*: the probability that a draft token is accepted, if those before it
were.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from megatron_rl.planning import costs
from model_bridges.architecture import Architecture

_CHANCES = np.linspace(0, 1, 1001)


class MTPSchedule(BaseModel, frozen=True):
    """What a run has learned so far about its draft tokens. Checkpoints store it."""

    best_chance: float = 0.0
    """The layer's highest chance in any step."""
    lost_share: float = 0.0
    """The share of its sampling time that the latest step with draft tokens has lost by falling short of that."""
    lost_seconds: float = 0.0
    """The sampling time that has been lost so far, less what has been spent on training the layer."""
    is_due: bool = False
    """Whether the next step trains the layer."""

    def after_step(self, metrics: Mapping[str, float | None], model: Architecture) -> Self:
        """Return the schedule after a step with these metrics."""
        tokens_per_pass = metrics.get("draft_tokens_per_pass")
        if not tokens_per_pass:
            return self.model_copy(update={"is_due": False})
        best_chance, lost_share = self._judge(tokens_per_pass, metrics.get("draft_acceptance_rate"))
        lost_seconds = self.lost_seconds + lost_share * (metrics.get("time_rollout") or 0.0)
        price = relative_cost(model) * (metrics.get("time_train") or 0.0)
        is_due = lost_seconds > price
        if is_due:
            # A loss from long ago must not keep the layer in training once it has caught up.
            lost_seconds = min(lost_seconds - price, price)
        return type(self)(best_chance=best_chance, lost_share=lost_share, lost_seconds=lost_seconds, is_due=is_due)

    def _judge(self, tokens_per_pass: float, acceptance_rate: float | None) -> tuple[float, float]:
        """Return `best_chance` and `lost_share` after a step with these two metrics."""
        if acceptance_rate is None:
            # A step without draft tokens says nothing about the layer, which is then taken to be as it last was.
            return self.best_chance, self.lost_share
        # If nothing was accepted, the metrics do not say how many tokens were drafted.
        drafts_per_pass = (tokens_per_pass - 1) / acceptance_rate if acceptance_rate else 1.0
        yield_by_chance = _tokens_per_pass(drafts_per_pass)
        chance = float(np.interp(tokens_per_pass, yield_by_chance, _CHANCES))
        best_chance = max(self.best_chance, chance)
        best_yield = float(np.interp(best_chance, _CHANCES, yield_by_chance))
        return best_chance, max(0.0, 1 - tokens_per_pass / best_yield)


def _tokens_per_pass(drafts: float) -> NDArray[np.float64]:
    """Return the tokens that a decode step yields at each of `_CHANCES`, with this mean number of draft tokens."""
    positions = np.arange(1, np.ceil(drafts) + 1)
    # The last position is drafted in only some of the steps.
    drafted_shares = np.minimum(1, drafts - (positions - 1))
    return 1 + (drafted_shares * _CHANCES[:, None] ** positions).sum(axis=1)


def relative_cost(model: Architecture) -> float:
    """Return the FLOPs of training the MTP layer, as a share of those of training the policy."""
    output_head = model.vocab * model.hidden
    experts = model.experts.top_k if model.experts else 0
    layer = costs.mtp_projection_weights(model) + costs.layer_weights(model, model.mtp_layers, experts=experts).total
    # The layer's loss gives the output head no gradient, which saves one of that head's three matrix products.
    return (layer + 2 / 3 * output_head) / (costs.active_weights(model) + output_head)
