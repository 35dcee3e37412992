"""The loss that a critic minimises."""

import torch

from megatron_rl.algorithms.loss_types import LossInputs, LossOutput, Needs, Predictions


class ValueLoss:
    """Half of the squared error between a token's value and its return, with PPO's clipping around the old value."""

    needs = Needs(every_sample=True)
    metrics: tuple[str, ...] = ("clipped_frac",)
    author: str | None = None

    def __init__(self, clip: float | None) -> None:
        self._clip = torch.inf if clip is None else clip

    def needs_sequences(self, inputs: LossInputs) -> bool:
        return False

    def __call__(self, inputs: LossInputs, policy: Predictions) -> LossOutput:
        assert inputs.old_values is not None
        assert inputs.returns is not None
        values = policy.values
        clipped_values = values.clamp(inputs.old_values - self._clip, inputs.old_values + self._clip)
        error = (values - inputs.returns).square()
        clipped_error = (clipped_values - inputs.returns).square()
        is_clipped = clipped_error > error
        return LossOutput(0.5 * torch.where(is_clipped, clipped_error, error), {"clipped_frac": is_clipped})
