"""`StepState` collects what happens during one step of a run."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from megatron_rl.algorithms.samples import Sample
from megatron_rl.monitor.summary import describe_groups, has_rewards, overall_and_by_set, without_rewards
from megatron_rl.records import Group
from megatron_rl.training.update import Metrics, Update


@dataclass(kw_only=True)
class StepState:
    """The state of the step that is under way. Each step gets a new one."""

    number: int
    """Before the first step begins, this is the step that the weights are from."""
    update: Update
    groups: list[Group] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    values: Metrics = field(default_factory=dict)
    """The metrics that neither the groups nor the update give, such as times."""
    has_zero_advantage: dict[str, bool] = field(default_factory=dict)
    """By the group's name."""
    is_best: bool = False
    """Whether this step's evaluation beats those of all saved steps."""
    failure: Exception | None = None
    """An error of the sync or the evaluation. It is raised once the step is recorded, so that the update is kept."""

    def metrics(self, *, uses_advantages: bool) -> Metrics:
        """Return the step's metrics so far."""
        of_groups = describe_groups(self.groups) if self.groups else {}
        metrics = of_groups | self.values | self.update.metrics()
        if uses_advantages or has_rewards(self.groups):
            return metrics | overall_and_by_set(self._zero_advantage_frac, self.groups)
        return without_rewards(metrics)

    @contextlib.contextmanager
    def timing(self, metric: str) -> Iterator[None]:
        """Add the seconds that the block takes to `metric`."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.values[metric] = (self.values.get(metric) or 0) + seconds

    def _zero_advantage_frac(self, groups: Sequence[Group]) -> dict[str, float]:
        known = [self.has_zero_advantage[group.name] for group in groups if group.name in self.has_zero_advantage]
        return {"zero_advantage_frac": fmean(known)} if known else {}
