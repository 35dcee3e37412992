"""The `preference` section of the config."""

from pydantic import Field, NonNegativeFloat, PositiveFloat

from megatron_rl.config.rollout import MAX_SEQUENCES
from megatron_rl.config.section import Section


class PreferenceConfig(Section):
    """Training on pairs of a chosen and a rejected reply. Only `dpo` and `reward-model` read these keys."""

    loss: str = "dpo"
    """The loss of the `dpo` command: `dpo`, `ipo`, `simpo`, or a function of your own as `file.py:name`."""
    beta: PositiveFloat = 0.1
    """The factor on the log-prob differences. With `dpo` and `ipo`, a higher one keeps the model nearer to the
    reference."""
    gamma: NonNegativeFloat = 0.5
    """The margin that `simpo` aims for."""
    center_coef: NonNegativeFloat = 0.0
    """For `reward-model`, the weight of the penalty `(r_chosen + r_rejected)^2`, which keeps the scores around 0."""
    batch_size: int = Field(default=32, gt=0, le=MAX_SEQUENCES)
    """The number of pairs in one step, over all ranks. The step's loss is their mean."""
