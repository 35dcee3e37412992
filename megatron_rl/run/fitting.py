"""This module fits a run into the memory of its GPUs and hosts, by the same planner as the `plan` command's."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from megatron_rl.config import Config
from megatron_rl.config.keys import with_values
from megatron_rl.planning import gpu_memory
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.memory_plan import Plan
from megatron_rl.planning.planner import Planner
from model_bridges.architecture import Architecture
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The bytes that each rank has. `Hardware()` sets no limits, as for a run on CPUs."""

    gpu_bytes: float = math.inf
    """The rank's share of the memory that other programs leave of its GPU."""
    host_bytes: float = math.inf
    """The rank's share of its node's free memory."""

    @classmethod
    def measure(cls) -> Self:
        """Return the least that any rank has, so that all ranks make the same choices. This is collective."""
        gpu_bytes = gpu_memory.measure()
        if gpu_bytes is None:
            return cls()
        host_bytes = distributed.free_host_bytes() / distributed.local_size()
        return cls(gpu_bytes=gpu_bytes, host_bytes=min(distributed.gather(host_bytes)))

    @property
    def has_gpus(self) -> bool:
        return self.gpu_bytes < math.inf

    def planner(self, model: Architecture, frozen: Mapping[str, Architecture], **work: Any) -> Planner:
        """Return a planner for this job's ranks. `work` has the fields of `Planner` that describe the samples."""
        return Planner(model, distributed.size(), self.gpu_bytes, host_memory=self.host_bytes, frozen=frozen, **work)


def plan_run(planner: Planner, config: Config, layout: Layout) -> Plan:
    """Choose the config's `auto` keys, and log them. Refuse a run that cannot fit, and warn of one that barely does."""
    plan = planner.fitting(config, layout)
    if planner.memory == math.inf:
        return plan
    logger.info("%s", plan.describe_choices())
    if not plan.fits:
        logger.warning(
            "This run needs about %.1f of the GPU's %.1f GiB, and %.0f of the host's %.0f free GiB per GPU, so it may "
            "run out of memory. %s",
            plan.peak / GIB,
            plan.memory / GIB,
            plan.host_bytes / GIB,
            plan.host_memory / GIB,
            planner.advice(config),
        )
    return plan


def with_choices(config: Config, plan: Plan | None) -> Config:
    """Return `config` with the plan's values in place of `auto`. The run's record keeps `auto`, for a resume."""
    return with_values(config, plan.chosen) if plan else config
