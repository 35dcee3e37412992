"""Send the metrics of each step and evaluation to the console, the metrics files and the trackers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from megatron_rl.monitor.console import StepDisplay
from megatron_rl.monitor.curves import add_step, curves_of, with_evaluations
from megatron_rl.monitor.diagnosis import Evidence, diagnose, summarize
from megatron_rl.monitor.diagnosis.findings import Finding
from megatron_rl.monitor.diagnosis.live import LiveDiagnosis
from megatron_rl.monitor.diagnosis.rules import RUINOUS_TOPICS
from megatron_rl.monitor.metrics_file import MetricsFile, read_steps
from megatron_rl.monitor.trackers import TensorBoard, Wandb

if TYPE_CHECKING:  # Every command imports this package for `setup_logging`, so it loads neither pydantic nor NumPy.
    from megatron_rl.config import Config
    from megatron_rl.records import Group

_PASS_AT_K = re.compile(r"(^|/)pass@(?!1$)")
"""Matches the name of a pass@k metric with k above 1, such as `pass@4` or `gsm8k/pass@16`."""


class Monitor:
    """Records a run's metrics, and logs their diagnosis. Only rank 0 has one.

    `done_steps` is the step that the run resumes from. The metrics of later steps are discarded, as they are repeated.
    """

    def __init__(self, config: Config, total_steps: int, done_steps: int) -> None:
        config.output_dir.mkdir(parents=True, exist_ok=True)
        # A new run starts at 0, which is the evaluation before training.
        first_step = done_steps + 1 if done_steps else 0
        self._step_file = MetricsFile(config.output_dir / "metrics.jsonl", first_step)
        self._eval_file = MetricsFile(config.output_dir / "eval.jsonl", first_step)
        self._trackers: list[TensorBoard | Wandb] = []
        if config.logging.tensorboard:
            self._trackers.append(TensorBoard(config.output_dir / "tensorboard", first_step))
        if config.logging.wandb_project:
            from megatron_rl.config.secrets import without_secrets

            settings = without_secrets(config.model_dump(mode="json"))
            self._trackers.append(Wandb(config.logging, config.output_dir, settings))
        self._display = StepDisplay(total_steps, done_steps)
        self._evaluates_greedily = config.eval.temperature == 0

        self._settings = config.model_dump(mode="json", include={"algorithm", "critic", "rollout"})
        self._training_curves = curves_of(read_steps(config.output_dir / "metrics.jsonl"))
        self._evaluation_curves = curves_of(read_steps(config.output_dir / "eval.jsonl"))
        self._latest_step: int | None = None
        self._latest_groups = summarize([])
        self._live = LiveDiagnosis()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # The stack closes every tracker, even if closing another or the display raises.
        with ExitStack() as stack:
            for tracker in self._trackers:
                stack.callback(tracker.close, crashed=error_type is not None)
            self._display.close()
        if error_type is None and self._latest_step is not None:
            self._live.conclude(self._latest_step, self._diagnose())

    def log_step(self, step: int, metrics: Mapping[str, float | None], groups: Sequence[Group]) -> None:
        """Record a training step. `groups` are its samples, for the diagnosis and the trackers' tables."""
        numbers = self._record(self._step_file, step, metrics, tracker_prefix="", groups=groups)
        self._display.show_step(step, metrics)
        add_step(self._training_curves, step, numbers)
        self._latest_step = step
        self._latest_groups = summarize(groups)
        self._live.warn(step, self._diagnose(numbers))

    def log_eval(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record the evaluation that follows `step`."""
        if self._evaluates_greedily:
            # A resumed run may keep several greedy samples of each prompt. They are not k independent tries.
            metrics = {key: value for key, value in metrics.items() if not _PASS_AT_K.search(key)}
        numbers = self._record(self._eval_file, step, metrics, tracker_prefix="eval/", groups=[])
        self._display.show_eval(step, metrics)
        add_step(self._evaluation_curves, step, numbers)

    def cause_of_idle_steps(self) -> str | None:
        """Describe what ruined the policy, if that is why its groups have no advantage."""
        for finding in self._diagnose():
            if finding.is_problem and finding.topic in RUINOUS_TOPICS:
                return self._live.describe(self._latest_step or 0, finding)
        return None

    def _diagnose(self, step_metrics: Mapping[str, float | None] | None = None) -> list[Finding]:
        curves = with_evaluations(self._training_curves, self._evaluation_curves)
        return diagnose(Evidence(curves, self._latest_groups, self._settings, step_metrics))

    def _record(
        self,
        file: MetricsFile,
        step: int,
        metrics: Mapping[str, float | None],
        *,
        tracker_prefix: str,
        groups: Sequence[Group],
    ) -> dict[str, float | None]:
        """Write the metrics to a file and to the trackers, and return them as the file has them."""
        numbers = {key: _json_number(value) for key, value in metrics.items()}
        file.append(step, numbers)
        tracked = {tracker_prefix + key: value for key, value in numbers.items() if value is not None}
        for tracker in self._trackers:
            tracker.log(step, tracked, groups)
        return numbers


def _json_number(value: float | None) -> float | None:
    """Return a Python number, or None if it is not finite.

    JSON has no NaN or infinity, and `json` cannot write a NumPy scalar.
    """
    if value is None or not math.isfinite(value):
        return None
    return value if isinstance(value, int) else float(value)
