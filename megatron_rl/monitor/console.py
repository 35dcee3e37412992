"""The console's output: log messages, status lines, and the progress of training.

On a terminal, messages are printed above a progress bar. A log file gets plain lines, one per step.
"""

import logging
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta

from rich.console import Console

from megatron_rl.monitor.curves import AGENT_REWARD
from megatron_rl.utils import progress
from megatron_rl.utils.text import printable

SILENCE_SECONDS = 10
"""Without a progress bar, the status is printed once nothing else has been for this long."""
_PACE_WINDOW_STEPS = 20
"""The time per step is a mean over this many of the latest steps."""
_STEP_METRICS = {
    "reward": "reward_mean",
    "teacher KL": "teacher_kl",
    "loss": "loss",
    "margin": "margin",
    "pair accuracy": "pair_accuracy",
    "grad norm": "grad_norm",
    "explained variance": "explained_variance",
    "length": "response_tokens_mean",
}
"""The metrics on a step's line, by their label there."""
_EVAL_DETAIL = re.compile(
    r"""
    _(low|high|std|min|max)$              # Intervals and spreads: accuracy_low, reward_std.
    | ^(mean@|pass@1$|tokens$)            # Other names for the accuracy, and the count of tokens.
    | ^(?!reward/).+/(?!accuracy$)[^/]+$  # A data set's metrics other than its accuracy: gsm8k/reward_mean.
    """,
    re.VERBOSE,
)
"""Matches the evaluation metrics that are in eval.jsonl, but not on the console."""

# Messages quote paths and model text, which must not be read as markup or broken across lines.
_console = Console(stderr=True, force_jupyter=False, markup=False, emoji=False, highlight=False, soft_wrap=True)


def setup_logging(rank: int) -> None:
    """Send the log messages of both packages to the console. Ranks other than 0 show only errors."""
    is_main_rank = rank == 0
    handler = _Handler()
    handler.setFormatter(logging.Formatter("%(message)s" if is_main_rank else f"rank {rank}: %(message)s"))
    for name in ("megatron_rl", "model_bridges"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO if is_main_rank else logging.ERROR)
        logger.propagate = False  # Libraries put handlers on the root logger, which would print everything again.


class _Handler(logging.Handler):
    """Prints each message as it is, with a colored prefix for warnings and errors.

    rich's `RichHandler` lays messages out in a table. It wraps and pads them to 80 columns in a log file, where a
    message must stay on one line for grep.
    """

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
            if hasattr(record, progress.STATUS):
                _screen.show_status(text)
            elif record.levelno < logging.WARNING:
                _screen.print(text)
            else:
                style = "yellow" if record.levelno == logging.WARNING else "red"
                _screen.print(f"{record.levelname.capitalize()}: {text}", style=style)
        except Exception:
            self.handleError(record)


class _Screen:
    """Prints lines, and decides where the status goes."""

    def __init__(self) -> None:
        self.set_bar_status: Callable[[str], None] | None = None
        """Shows a status beside the progress bar. It is None while there is no bar."""
        self._printed_at = time.monotonic()

    def print(self, text: str, *, style: str | None = None) -> None:
        self._printed_at = time.monotonic()
        _console.print(printable(text), style=style)

    def show_status(self, text: str) -> None:
        if self.set_bar_status:
            self.set_bar_status(printable(text))
        elif time.monotonic() - self._printed_at >= SILENCE_SECONDS:
            self.print(text)


_screen = _Screen()


def _agents_rewards(metrics: Mapping[str, float | None]) -> list[str]:
    """Return each agent's name with its mean reward, if several agents are trained."""
    matches = list(filter(None, map(AGENT_REWARD.fullmatch, metrics)))
    return [f"{match[1]} {metrics[match[0]]:.4g}" for match in matches] if len(matches) > 1 else []


class StepDisplay:
    """Shows training progress: a bar on a terminal, and one line per step in a log file."""

    def __init__(self, total_steps: int, done_steps: int) -> None:
        from rich.progress import BarColumn, Progress, TextColumn  # Only training needs it, and it is slow to import.

        self._total_steps = total_steps
        self._started_at = time.monotonic()
        self._step_ends: deque[tuple[int, float]] = deque(maxlen=_PACE_WINDOW_STEPS + 1)
        """The number and the end time of each of the latest steps."""
        self._bar = Progress(
            TextColumn("step {task.completed}/{task.total}"),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            TextColumn("{task.fields[status]}", markup=False),
            console=_console,
            refresh_per_second=1,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=total_steps, completed=done_steps, status="")
        if sys.stderr.isatty() and _console.is_interactive:
            self._bar.start()
            _screen.set_bar_status = lambda text: self._bar.update(self._task, status=text)

    def show_step(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Show a finished step's main metrics. The bar has room for only the first."""
        timing = self._record_timing(step)
        values = [f"{label} {metrics[key]:.4g}" for label, key in _STEP_METRICS.items() if metrics.get(key) is not None]
        agents = _agents_rewards(metrics)
        if self._bar.live.is_started:
            description = "  ".join([*(agents or values[:1]), timing])
            self._bar.update(self._task, completed=step, description=description, status="", refresh=True)
        else:
            _screen.print("  ".join([f"step {step}/{self._total_steps}", *values[:1], *agents, *values[1:], timing]))

    def show_eval(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Print an evaluation's main metrics on one line. A reward that only repeats another figure is left out."""
        shown = {key: value for key, value in metrics.items() if value is not None and not _EVAL_DETAIL.search(key)}
        accuracy = shown.get("accuracy")
        reward = shown.get("reward_mean")
        values: list[str] = []
        for key, value in shown.items():
            if key == "reward_mean" and value == accuracy:
                continue
            if key.startswith("reward/") and value in (accuracy, reward):
                continue
            values.append(f"{key} {value:.4g}")
        starts_with_accuracy = next(iter(shown), None) == "accuracy"
        if starts_with_accuracy and "accuracy_low" in metrics:
            values[0] += f" (95%: {metrics['accuracy_low']:.3g} to {metrics['accuracy_high']:.3g})"
        _screen.print("  ".join([f"eval at step {step}:", *values, *_agents_rewards(metrics)]))

    def close(self) -> None:
        """Stop the progress bar, and leave its last state on the terminal."""
        if self._bar.live.is_started:
            _screen.set_bar_status = None
            self._bar.update(self._task, status="")
            self._bar.stop()

    def _record_timing(self, step: int) -> str:
        """Record that a step has ended, and return the time per step and the ETA as text.

        The first step is not in the mean, since it compiles kernels and follows an evaluation.
        """
        now = time.monotonic()
        self._step_ends.append((step, now))
        oldest_step, oldest_end = self._step_ends[0]
        if step == oldest_step:
            return f"after {now - self._started_at:.1f} s"
        seconds_per_step = (now - oldest_end) / (step - oldest_step)
        steps_left = max(self._total_steps - step, 0)
        eta = timedelta(seconds=round(seconds_per_step * steps_left))
        return f"{seconds_per_step:.1f} s/step  ETA {eta}"
