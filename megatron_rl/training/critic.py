"""The critic is a second trainer, whose scalar head predicts the return that follows each sampled token's context."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_rl.algorithms.returns import Values, explained_variance
from megatron_rl.algorithms.samples import Sample
from megatron_rl.algorithms.value_loss import ValueLoss
from megatron_rl.config.critic import CriticConfig
from megatron_rl.records import Group
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.update import Metrics, Update
from model_bridges.errors import RunError, UserError

_UPDATE_METRICS = ("loss", "grad_norm", "clipped_frac", "skipped_updates")
"""The metrics of an `Update` that are logged for the critic, as `critic_<name>`."""


class Critic:
    """Predicts values, and learns from the returns that followed. All methods are collective.

    Its gradient buffers exist only during `update`, so they can take the room of the policy's.
    """

    def __init__(self, config: CriticConfig, trainer: Trainer) -> None:
        self._config = config
        self.trainer = trainer
        self.loss = ValueLoss(config.clip)
        trainer.optimizer.release_gradients()
        # No engine gets these weights. Their views would keep a base on the GPU that the policy has offloaded.
        del trainer.weights

    def values(self, groups: Sequence[Group]) -> list[list[Values]]:
        """Return for each group's trajectories the value before each sampled token, on every rank."""
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        samples = [_for_critic(Sample.of(trajectory)) for trajectory in trajectories if trajectory.sampled_tokens]
        # A scalar head gives its values where the language-model head gives log-probs.
        predicted = self.trainer.limits.repeat_until_it_fits(
            lambda: self.trainer.sample_logprobs(samples), has_backward=False
        )
        if not all(np.isfinite(values).all() for values in predicted):
            raise RunError(
                "The critic's values are not finite, so no update was made. Lower critic.lr, and start again in "
                "another output_dir."
            )
        remaining = (values.astype(np.float64) for values in predicted)
        return [
            [next(remaining) if trajectory.sampled_tokens else np.zeros(0) for trajectory in group.trajectories]
            for group in groups
        ]

    def update(self, samples: Sequence[Sample]) -> Metrics:
        """Train on the samples' returns, and return the critic's metrics."""
        config = self._config
        update = Update(self.trainer)
        updates = self.trainer.config.train.updates_per_step
        for mini_batch in update.prepare([_for_critic(each) for each in samples], self.loss, updates, config.epochs):
            update.forward_backward(mini_batch, is_last=True)
            update.step(config.lr)
        self.trainer.optimizer.release_gradients()
        of_update = update.metrics()
        return {f"critic_{name}": of_update[name] for name in _UPDATE_METRICS} | _describe_values(samples)


def check_has_returns(samples: Sequence[Sample]) -> None:
    """Refuse samples that a critic cannot learn from."""
    if any(sample.values is None or sample.returns is None for sample in samples):
        raise UserError(
            "A sample has no returns for the critic. Make the samples with "
            "`run.advantages(groups, values=await run.values(groups))`."
        )


def _for_critic(sample: Sample) -> Sample:
    """Return the sample without the engine's log-probs, candidates and expert routes, which belong to the policy."""
    return replace(sample, trajectory=replace(sample.trajectory, logprobs=None, candidates=None, routes=None))


def _describe_values(samples: Sequence[Sample]) -> Metrics:
    """Return how well the critic predicted the samples' returns before it trained on them."""
    if not samples:
        return dict.fromkeys(("value_mean", "return_mean", "explained_variance"))
    values = np.concatenate([np.asarray(sample.values) for sample in samples])
    returns = np.concatenate([np.asarray(sample.returns) for sample in samples])
    return {
        "value_mean": float(values.mean()),
        "return_mean": float(returns.mean()),
        "explained_variance": explained_variance(values, returns),
    }
