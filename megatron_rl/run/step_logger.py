"""`StepLogger` writes the metrics and samples of a run's steps and evaluations."""

from collections.abc import Mapping, Sequence

from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import Config
from megatron_rl.monitor import Monitor
from megatron_rl.monitor.trackers import SHOWN_GROUPS
from megatron_rl.records import Group
from megatron_rl.rollout.metadata import all_gather_trajectories
from megatron_rl.rollout.recording import write_rollouts
from megatron_rl.run.rollout_files import RolloutFiles
from model_bridges.runtime import distributed


class StepLogger:
    """Logs to the monitor, `rollouts/` and `evals/`. Only rank 0 has a `monitor`."""

    def __init__(self, config: Config, monitor: Monitor | None, *, first_step: int, last_step: int) -> None:
        self._config = config
        self._monitor = monitor
        self._rollout_files = RolloutFiles(config, first_step=first_step, last_step=last_step)

    def log_step(
        self, step: int, metrics: Mapping[str, float | None], groups: Sequence[Group], samples: Sequence[Sample]
    ) -> None:
        """Log a finished step. This is collective."""
        # wandb shows the texts of a few groups, which rank 0 must fetch from the ranks that sampled them.
        shown_count = SHOWN_GROUPS if self._config.logging.wandb_project else 0
        shown = all_gather_trajectories(groups[:shown_count], with_routes=False)
        if self._monitor:
            self._monitor.log_step(step, metrics, [*shown, *groups[len(shown) :]])
        self._rollout_files.write_if_due(step, groups, samples)

    def log_evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        if self._monitor:
            self._monitor.log_eval(step, scores)

    def cause_of_idle_steps(self) -> str | None:
        """Return the monitor's `cause_of_idle_steps` on every rank. This is collective."""
        return distributed.broadcast(self._monitor.cause_of_idle_steps() if self._monitor else None)

    def write_held_out(self, step: int, groups: Sequence[Group]) -> None:
        """Write an evaluation's samples. This is collective."""
        write_rollouts(self._config.output_dir / "evals" / f"step_{step}.jsonl", step, groups, with_tokens=False)
