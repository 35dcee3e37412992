"""`Plan`, the estimated memory of one GPU under a config and a layout, and its table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatron_rl.config import Config
from megatron_rl.config.keys import with_values
from megatron_rl.config.teacher import teacher_key
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.engine_memory import Demand, EngineMemory
from megatron_rl.planning.layouts import layout_of
from megatron_rl.planning.memory import USABLE, Footprint
from model_bridges.architecture import Architecture
from model_bridges.model.layout import Layout
from model_bridges.runtime import io_threads

WARM_UP_BYTES = 3 * GIB
"""The activations of the trainer's warm-up pass."""
RANK_HOST_BYTES = 8 * GIB
"""A guess at the host memory that the libraries of one rank and its engine take."""
IO_BUFFER_BYTES = 2 * io_threads.MAX_THREADS * io_threads.BUFFER_BYTES
"""The page-locked buffers through which a rank reads and writes checkpoints. torch keeps them once they exist."""


class _Row(NamedTuple):
    """A row of the memory table, with its bytes in each phase of a step."""

    name: str
    training: float
    sampling: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The estimated memory of one GPU under a config and a layout, while it trains and while it samples."""

    config: Config
    """The config with the values of `chosen`."""
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """The values that the planner gave to the memory keys that were `auto`."""
    released: tuple[str, ...] = ()
    """The memory keys that the user has set, and that must be `auto` for this plan."""
    layout: Layout
    model: Architecture
    critic: Architecture | None = None
    gpus: int
    demand: Demand
    length: int
    """The tokens in the longest response, or in SFT the longest conversation."""
    sequences: int
    """The responses in one step, or in SFT the conversations. A preference pair has two."""
    sample_tokens: int
    """The most tokens that cannot be divided between micro-batches."""
    trainer: Footprint
    engine: EngineMemory
    memory: float
    """The bytes of the GPU that the run can have."""
    host_memory: float = math.inf
    """The GPU's share of its node's free memory."""
    sft: bool = False
    """Whether the plan is for `sft`, `dpo` or `reward-model`, which have no engine and no sampling."""

    @property
    def usable(self) -> float:
        """The bytes that a plan may use."""
        return USABLE * self.memory

    @property
    def training(self) -> float:
        """The peak bytes during training, with as much recomputation as the config allows. Nesting is a last resort."""
        trainer_peak = self.trainer.nested_peak if self.nests else self.trainer.min_peak
        return trainer_peak + self.engine.while_training

    @property
    def nests(self) -> bool:
        """Whether recomputing every layer is not enough, so that the checkpoints are nested too."""
        trainer = self.trainer
        return trainer.min_peak + self.engine.while_training > self.usable and trainer.nested_peak < trainer.min_peak

    @property
    def sampling(self) -> float:
        """The peak bytes during sampling."""
        return self.trainer.while_sampling + self.engine.total + self._gradients_while_sampling

    @property
    def syncing(self) -> float:
        """The peak bytes while a sync streams offloaded weights. The engines allocate their cache only after that."""
        trainer = self.trainer.while_sampling + self._gradients_while_sampling + self.trainer.streaming
        return trainer + self.engine.while_syncing

    @property
    def loading(self) -> float:
        """The peak bytes while the trainer loads. An engine that sleeps can start before it, and be asleep by then."""
        return self.trainer.loading + self.engine.while_training

    @property
    def _gradients_while_sampling(self) -> float:
        """The trainer frees its gradients only if it takes turns with an engine that sleeps."""
        return 0 if self.engine.sleeps else self.trainer.gradients

    @property
    def peak(self) -> float:
        """The bytes that the fullest phase needs, with as much recomputation as the config allows."""
        return max(self.loading, self.training, self.sampling, self.syncing)

    @property
    def expected_peak(self) -> float:
        """The bytes that the fullest phase will take, since the trainer recomputes only as much as it must."""
        *_, total = self._rows()
        return max(self.peak, total.training)

    @property
    def host_bytes(self) -> float:
        """The host memory that a rank takes."""
        return RANK_HOST_BYTES + IO_BUFFER_BYTES + self.trainer.on_host

    @property
    def fits(self) -> bool:
        """Whether the plan fits the GPU with a margin, and the host has room for what it offloads."""
        fits_host = not self.trainer.on_host or self.host_bytes <= self.host_memory
        return self.peak <= self.usable and fits_host

    @property
    def exceeds_host(self) -> bool:
        """Whether what is offloaded would not fit on the host even by itself."""
        return self.trainer.on_host > self.host_memory

    @property
    def is_impossible(self) -> bool:
        """Whether the plan does not fit even without any margin."""
        return self.peak > self.memory or self.exceeds_host

    @property
    def starts_together(self) -> bool:
        """Whether the trainer can load and warm up while an engine that will later sleep is still awake."""
        trainer = self.trainer
        # An offloaded model is loaded on the GPU, before it goes to the host.
        once_loaded = trainer.idle + trainer.gradients + max(WARM_UP_BYTES, trainer.offloaded_model)
        return max(trainer.loading, once_loaded) + self.engine.total <= self.usable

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
        if self.nests:
            return 2
        missing = trainer.activations - self._activations
        if missing <= 0:
            return 0
        return missing / (trainer.activations - trainer.min_activations)

    @property
    def _activations(self) -> float:
        """The bytes of activations. The trainer recomputes only as much as it must, so they fill what is left."""
        trainer = self.trainer
        if self.nests:
            return trainer.min_activations - trainer.saved_by_nesting
        free = self.usable - trainer.idle - trainer.gradients - self.engine.while_training
        return max(trainer.min_activations, min(trainer.activations, free))

    def as_asked(self, asked: Config) -> Config:
        """Return the plan's config with `auto` again wherever the planner chose. `asked` is the user's config."""
        undone = dict.fromkeys(self.chosen, "auto") | {"rollout.speculative_tokens": asked.rollout.speculative_tokens}
        return with_values(self.config, undone)

    def settings(self) -> str:
        """Return the command-line overrides that select this plan."""
        config = self.config
        overrides = [self.layout.describe(instead_of=layout_of(config.parallel))]
        if not self.sft:
            overrides.append(f"rollout.tp={config.rollout.tp}")
        overrides += [f"{key}=auto" for key in self.released]
        for name, teacher in config.teachers.items():
            if teacher.offload:
                overrides.append(f"{teacher_key(name)}.offload=true")
        return " ".join(overrides)

    def describe_choices(self) -> str:
        """Return a sentence that says what each memory key that was `auto` comes to."""
        values = dict(self.chosen)
        if self.engine.processes and self.config.rollout.sleep == "auto":
            values["rollout.sleep"] = self.engine.sleeps
        phrases = [f"{key}={str(value).lower()}" for key, value in values.items()]
        if self.config.train.recompute == "auto":
            as_needed = "nested recomputation" if self.nests else "recomputation as needed"
            phrases.append(as_needed if self.recomputes else "no recomputation")
        listed = ", ".join(phrases) or "nothing, since the config sets all memory keys"
        return f"Chosen for {self.memory / GIB:.0f} GiB per GPU: {listed}."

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
                f"and {trainer.min_activations / GIB:.1f} GiB with that of every layer."
            )
        if self.nests:
            lines.append("That is too much, so checkpoints are nested, and each layer is recomputed twice.")
        if trainer.offloaded_model:
            lines.append(
                f"An offloaded model takes {trainer.offloaded_model / GIB:.1f} GiB during its forward pass, while "
                "there are no activations."
            )
        if trainer.offloaded_weights:
            lines.append(
                f"The trainer's weights wait in host memory while the engine samples. The sync between the two phases "
                f"takes {self.syncing / GIB:.1f} GiB."
            )
        if self.loading > self.training:
            lines.append(f"Loading takes {self.loading / GIB:.1f} GiB, since the trained weights briefly exist twice.")
        if trainer.on_host and self.host_bytes > self.host_memory:
            lines.append(
                f"With what is offloaded, a rank takes {self.host_bytes / GIB:.1f} GiB of host memory, and has "
                f"{self.host_memory / GIB:.1f}."
            )
        return "\n".join(lines)

    def _rows(self) -> list[_Row]:
        trainer = self.trainer
        engine = self.engine
        rows = [
            _Row("weights", trainer.weights, trainer.weights - trainer.offloaded_weights),
            _Row("gradients", trainer.gradients, self._gradients_while_sampling),
            _Row("optimizer", trainer.optimizer, trainer.optimizer),
        ]
        if trainer.reference or not self.sft:
            rows.append(_Row("reference", trainer.reference, trainer.reference))
        if not self.sft:
            if trainer.teachers:
                rows.append(_Row("teachers", trainer.teachers, trainer.teachers))
            if trainer.critic:
                rows.append(_Row("critic", trainer.critic, trainer.critic))
            rows.append(_Row("sync buffer", trainer.staging, trainer.staging))
        rows.append(_Row("NCCL", trainer.communicators, trainer.communicators))
        rows.append(_Row("CUDA context", trainer.context, trainer.context))

        if self._activations >= trainer.offloaded_model:
            rows.append(_Row("activations", self._activations, 0))
        else:
            rows.append(_Row("offloaded", trainer.offloaded_model, 0))

        if not self.sft:
            rows.append(_Row("engine", engine.while_training, engine.total))
        total = _Row("total", sum(row.training for row in rows), sum(row.sampling for row in rows))
        return [*rows, total]
