"""Estimates of the disk space that a run's folder takes, in bytes."""

from dataclasses import dataclass

from megatron_rl.config import Config
from megatron_rl.planning.costs import GIB, all_layers, layer_weights, mtp_parameters, parameters
from model_bridges.architecture import Architecture

BF16_BYTES = 2
STATE_BYTES = 12
"""Per trained weight in a checkpoint: the float32 master weight and Adam's two moments."""
ROLLOUT_BUDGET = 4 * GIB
"""The bytes of rollout files that `logging.rollouts_every=auto` spreads over a run."""
ROLLOUT_TOKEN_BYTES = 25
"""Per token in a rollout file: its id, mask, log-prob and text."""


@dataclass(frozen=True, kw_only=True)
class DiskNeeds:
    """The sizes of a run's files, in bytes."""

    checkpoint: float
    """The size of one checkpoint."""
    keep: int
    """The number of checkpoints that are kept, including the best one. 0 means all."""
    frozen: float
    """With LoRA, the base model's weights. All checkpoints share one copy."""
    exports: float
    """The Hugging Face exports of the last and the best step."""
    rollouts: float
    """The recorded trajectories."""
    rollout_steps: int | None = None
    """The number of steps that `rollouts` is for, where the config does not say how long the run is."""

    @property
    def total(self) -> float:
        """The folder's peak size. While a checkpoint is being written, there is one more than `keep`."""
        return self.checkpoint * (self.keep + 1) + self.frozen + self.exports + self.rollouts

    def describe(self) -> str:
        """Return one line for the user."""
        checkpoint = f"{self.checkpoint / GIB:,.1f} GiB per checkpoint"
        rollouts = f"up to {self.rollouts / GIB:,.1f} GiB of rollouts"
        if self.rollout_steps:
            rollouts += f" per {self.rollout_steps} steps"
        if not self.keep:
            kept = f"all are kept, with {rollouts}" if self.rollouts else "all are kept"
            return f"Disk: {checkpoint}; {kept}."
        last_parts = f", the export and {rollouts}" if self.rollouts else " and the export"
        return (
            f"Disk: {checkpoint}; {self.total / GIB:,.0f} GiB in total, for the {self.keep} that are kept, the one "
            f"being written{last_parts}."
        )


def estimate(config: Config, model: Architecture, critic: Architecture | None = None) -> DiskNeeds:
    """Estimate the disk space of a run from its config, with every sample at full length."""
    saved_models = [model, critic] if critic else [model]
    saved_weights = sum(map(parameters, saved_models))
    lora_rank = config.model.lora_rank
    trained_weights: float = saved_weights
    if lora_rank:
        trained_weights = sum(layer_weights(each, all_layers(each), lora_rank=lora_rank).total for each in saved_models)
        if config.train.trains_mtp(engines_draft=config.rollout.drafts > 0):
            trained_weights += mtp_parameters(model)
    best_checkpoints = 0 if config.checkpoint.keep_best is None else 1
    steps = config.train.steps or 100
    rollouts_are_unbounded = config.train.steps is None and config.logging.rollouts_every not in ("auto", 0)
    return DiskNeeds(
        checkpoint=STATE_BYTES * trained_weights,
        keep=config.checkpoint.keep + best_checkpoints if config.checkpoint.keep else 0,
        frozen=BF16_BYTES * saved_weights if lora_rank else 0,
        exports=BF16_BYTES * parameters(model) * (1 + best_checkpoints),
        rollouts=_rollout_bytes(config, steps),
        rollout_steps=steps if rollouts_are_unbounded else None,
    )


def _rollout_bytes(config: Config, steps: int) -> float:
    """Return the bytes of the rollout files that a run of `steps` steps writes."""
    rollout = config.rollout
    every = config.logging.rollouts_every
    if every == 0 or rollout.engine == "replay":
        return 0
    sample_tokens = config.data.max_prompt_tokens + rollout.max_new_tokens
    step_bytes = rollout.prompts_per_step * rollout.group_size * sample_tokens * ROLLOUT_TOKEN_BYTES
    if isinstance(every, int):
        return step_bytes * (steps // every)
    # `auto` writes the first and the last step whatever their size.
    auto_limit = ROLLOUT_BUDGET + 2 * step_bytes
    if config.train.steps is None:
        return auto_limit
    return min(step_bytes * steps, auto_limit)
