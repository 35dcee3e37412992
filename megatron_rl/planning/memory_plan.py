"""`Plan`, the estimated memory of one GPU under a config and a layout, and its table."""

from dataclasses import dataclass
from typing import NamedTuple

from megatron_rl.config import Config
from megatron_rl.config.teacher import teacher_key
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.engine_memory import EngineMemory
from megatron_rl.planning.layouts import layout_of
from megatron_rl.planning.memory import USABLE, Footprint
from model_bridges.model.layout import Layout

WARM_UP_BYTES = 3 * GIB
"""The activations of the trainer's warm-up pass."""


class _Row(NamedTuple):
    """A row of the memory table, with its bytes in each phase of a step."""

    name: str
    training: float
    sampling: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The estimated memory of one GPU under a config and a layout, while it trains and while it samples."""

    config: Config
    layout: Layout
    trainer: Footprint
    engine: EngineMemory
    memory: float
    """The bytes that the GPU has."""
    sft: bool = False
    """Whether the plan is for supervised fine-tuning, which has no engine and no sampling."""

    @property
    def usable(self) -> float:
        """The bytes that a plan may use."""
        return USABLE * self.memory

    @property
    def training(self) -> float:
        """The peak bytes during training, with as much recomputation as the config allows."""
        return self.trainer.min_peak + self.engine.while_training

    @property
    def sampling(self) -> float:
        """The peak bytes during sampling."""
        return self.trainer.idle + self.engine.total + self._gradients_while_sampling

    @property
    def _gradients_while_sampling(self) -> float:
        """The trainer frees its gradients only if it takes turns with an engine that sleeps."""
        return 0 if self.engine.sleeps else self.trainer.gradients

    @property
    def peak(self) -> float:
        """The bytes that the fuller of the two phases takes."""
        return max(self.training, self.sampling)

    @property
    def fits(self) -> bool:
        return self.peak <= self.usable

    @property
    def starts_together(self) -> bool:
        """Whether the trainer can load and warm up while an engine that will later sleep is still awake."""
        return self.trainer.idle + self.trainer.gradients + WARM_UP_BYTES + self.engine.total <= self.usable

    @property
    def recomputes(self) -> bool:
        """Whether the activations fit only if some are recomputed."""
        return self.trainer.peak + self.engine.while_training > self.usable

    @property
    def recomputed_share(self) -> float:
        """Roughly the fraction of the forward pass that the backward pass repeats."""
        trainer = self.trainer
        if self.config.train.recompute != "auto":
            return float(self.config.train.recompute)
        missing = trainer.activations - self._activations
        if missing <= 0:
            return 0
        return missing / (trainer.activations - trainer.min_activations)

    @property
    def _activations(self) -> float:
        """The bytes of activations. The trainer recomputes only as much as it must, so they fill what is left."""
        trainer = self.trainer
        free = self.usable - trainer.idle - trainer.gradients - self.engine.while_training
        return max(trainer.min_activations, min(trainer.activations, free))

    def settings(self) -> str:
        """Return the command-line overrides that select this plan."""
        config = self.config
        overrides = [self.layout.describe(instead_of=layout_of(config.parallel))]
        if not self.sft:
            overrides.append(f"rollout.tp={config.rollout.tp}")
        if config.optimizer.offload:
            overrides.append("optimizer.offload=true")
        if config.train.offload_reference:
            overrides.append("train.offload_reference=true")
        for name, teacher in config.teachers.items():
            if teacher.offload:
                overrides.append(f"{teacher_key(name)}.offload=true")
        return " ".join(overrides)

    def table(self) -> str:
        """Return a table of what takes the GPU's memory in each phase, in GiB."""
        trainer = self.trainer
        phases = ["training"] if self.sft else ["training", "sampling"]
        lines = [f"{'GiB per GPU':<12}" + "".join(f"{phase:>10}" for phase in phases)]
        for row in self._rows():
            lines.append(f"{row.name:<12}" + "".join(f"{getattr(row, phase) / GIB:>10.1f}" for phase in phases))
        if self.recomputes:
            lines.append(
                f"Activations are recomputed: they take {trainer.activations / GIB:.1f} GiB without recomputation, "
                f"and {trainer.min_activations / GIB:.1f} GiB with the most."
            )
        if trainer.offloaded_model:
            lines.append(
                f"An offloaded model takes {trainer.offloaded_model / GIB:.1f} GiB during its forward pass, while "
                "there are no activations."
            )
        return "\n".join(lines)

    def _rows(self) -> list[_Row]:
        trainer = self.trainer
        engine = self.engine
        rows = [
            _Row("weights", trainer.weights, trainer.weights),
            _Row("gradients", trainer.gradients, self._gradients_while_sampling),
            _Row("optimizer", trainer.optimizer, trainer.optimizer),
        ]
        if not self.sft or trainer.reference:
            rows.append(_Row("reference", trainer.reference, trainer.reference))
        if not self.sft:
            if trainer.teachers:
                rows.append(_Row("teachers", trainer.teachers, trainer.teachers))
            rows.append(_Row("sync buffer", trainer.staging, trainer.staging))
        rows.append(_Row("NCCL", trainer.communicators, trainer.communicators))

        if self._activations >= trainer.offloaded_model:
            rows.append(_Row("activations", self._activations, 0))
        else:
            rows.append(_Row("offloaded", trainer.offloaded_model, 0))

        if not self.sft:
            rows.append(_Row("engine", engine.while_training, engine.total))
        total = _Row("total", sum(row.training for row in rows), sum(row.sampling for row in rows))
        return [*rows, total]
