"""A batch source gives each step its groups. RL samples or replays them, and SFT reads them from its data."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.config import Config
from megatron_rl.data.sources import Split
from megatron_rl.planning.memory_plan import Plan
from megatron_rl.records import Group, Task, Trajectory
from megatron_rl.rollout.queue import OnEarlyGroups
from megatron_rl.run.engine_manager import EngineManager
from megatron_rl.run.fitting import Hardware, plan_run
from model_bridges.architecture import Architecture
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.model.layout import Layout

DEFAULT_RL_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class SourceContext:
    """What a batch source is built from."""

    config: Config
    model: HFCheckpoint
    layout: Layout
    progress: Progress = field(default_factory=Progress)
    """That of the checkpoint which the run resumes. It holds what the source's `state_dict` returned then."""
    other_models: Mapping[str, Architecture] = field(default_factory=dict)
    """The teachers, the reference and the critic that share the trainer's GPUs, by their paths."""
    hardware: Hardware = field(default_factory=Hardware)

    def plan_memory(self, config: Config | None = None, **work: Any) -> Plan:
        """Plan the run's memory, or refuse the run. `work` has the fields of `Planner` that describe the samples.

        A source that knows its longest sample passes a `config` with that length as the limit.
        """
        planner = self.hardware.planner(self.model.architecture, self.other_models, **work)
        return plan_run(planner, config or self.config, self.layout)


@dataclass(frozen=True)
class RolloutBatch:
    """One step's groups."""

    groups: list[Group]
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What the source knows about the step, and its groups do not show."""
    probes: Sequence[Trajectory] = ()
    """A few tokens from every engine's current weights, where the groups have too few for the mismatch check."""


class BatchSource(abc.ABC):
    """The source of a run's training data. Its constructor checks the data and starts no process.

    The constructor and the async methods are collective.
    """

    def __init__(
        self,
        *,
        steps: int,
        fingerprints: Mapping[str, str],
        description: str,
        has_images: bool,
        plan: Plan | None = None,
        engines: EngineManager | None = None,
        system_prompts: Mapping[str, str] | None = None,
    ) -> None:
        self.steps = steps
        """The number of the run's last step."""
        self.fingerprints = dict(fingerprints)
        """A fingerprint of each training and held-out source, by the config key that names it."""
        self.description = description
        """Names the engine, for the log."""
        self.has_images = has_images
        """Whether the data or the environment has images, so that the models need their vision encoders."""
        self.plan = plan
        """The memory plan for this source's samples. The trainer is built with the values that it has chosen."""
        self.engines = engines
        """The engines that sample the groups, if any do. The run starts them."""
        self.system_prompts = dict(system_prompts or {})
        """The system prompts that the source chose for data sets without one, by the set's name."""

    @abc.abstractmethod
    async def next_batch(self, step: int, on_early_groups: OnEarlyGroups | None = None) -> RolloutBatch:
        """Return the groups of `step`. A source may pass those that finish early to `on_early_groups` first."""

    async def batch_of(self, tasks: Sequence[Task], step: int, first: int) -> RolloutBatch:
        """Return a group for each of the caller's own `tasks`, numbered from `first`."""
        raise UserError("Tasks of your own need an engine that samples. Remove rollout.engine=replay.")

    async def sample_held_out(self, step: int) -> list[Group]:
        """Return a group for each held-out prompt."""
        return []

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the fields of `Progress` from which a resumed run's source continues."""


def data_key(data_set: str, split: Split = "train") -> str:
    """Return the config key that names a split of a data set. Outside `data.mix`, the set's name is empty."""
    return f"data.mix.{data_set}.{split}" if data_set else f"data.{split}"


def count_steps(config: Config, *, steps_per_epoch: float, default: int) -> int:
    """Return the lower of `train.steps` and the steps in `train.epochs`, or `default` if neither is set."""
    limits = []
    if config.train.steps:
        limits.append(config.train.steps)
    if config.train.epochs:
        limits.append(math.ceil(config.train.epochs * steps_per_epoch))
    return min(limits, default=default)
