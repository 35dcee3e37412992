"""The `critic` section: the model that predicts each token's return, for PPO."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megatron_rl.config.section import Section


class CriticConfig(Section):
    """The critic of PPO. A run has one if its advantage reads `values`, as `gae` does. It has the policy's `model` and
    `parallel` settings, and its `optimizer` settings except for the learning rate and its schedule."""

    path: str | None = Field(default=None, min_length=1)
    """The model that the critic starts from, in any form that `model.path` takes. It may be a reward model, and must
    have the same tokenizer as the policy. If unset, it is the policy's starting model, whose frozen weights it shares
    in a LoRA run."""
    lr: NonNegativeFloat = 1e-5
    """The critic's constant learning rate. If unset, it is 1e-5, or 1e-4 with LoRA."""
    warmup_steps: NonNegativeInt = 10
    """The first N steps train only the critic. The policy's learning rate schedule begins after them."""
    clip: PositiveFloat | None = 0.5
    """A value gains nothing from moving further than this from where the step began. `null` turns clipping off."""
    target_lambda: Annotated[float, Field(ge=0, le=1)] = 1.0
    """GAE's lambda for the returns that the critic learns. With 1, they are the rewards that really followed."""
    updates_per_step: PositiveInt | None = None
    """The number of mini-batches that the critic divides a step into. If unset, it is `train.updates_per_step`."""
    epochs: PositiveInt = 1
    """How many times the critic trains on each mini-batch."""
