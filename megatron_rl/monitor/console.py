"""Log messages and progress. They share one console, which prints messages above the bar."""

import logging
import sys
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console

# Messages quote paths and model text, which must not be read as markup or broken across lines.
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_SHOWN = {"reward": "reward_mean", "loss": "loss", "grad norm": "grad_norm", "length": "response_tokens_mean"}


def setup_logging(rank: int) -> None:
    handler = _Handler()
    handler.setFormatter(logging.Formatter(f"rank {rank}: %(message)s" if rank else "%(message)s"))
    for name in ("megatron_rl", "model_bridges"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.ERROR if rank else logging.INFO)
        logger.propagate = False  # Libraries put handlers on the root logger, which would print everything again.


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno < logging.WARNING:
                _console.print(self.format(record))
            else:
                style = "yellow" if record.levelno == logging.WARNING else "red"
                _console.print(f"{record.levelname.capitalize()}: {self.format(record)}", style=style)
        except Exception:
            self.handleError(record)


class StepDisplay:
    """A bar on a terminal; in a log file, a line a step."""

    def __init__(self, total_steps: int, done_steps: int) -> None:
        from rich.progress import BarColumn, Progress, TextColumn  # Only training needs it, and it is slow to import.

        self._total = total_steps
        self._recent = deque([(done_steps, time.monotonic())], maxlen=21)
        self._bar = Progress(
            TextColumn("step {task.completed}/{task.total}"),
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            console=_console,
            refresh_per_second=1,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=total_steps, completed=done_steps)
        if sys.stderr.isatty() and _console.is_interactive:
            self._bar.start()

    def show_step(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._recent.append((step, time.monotonic()))
        (first, start), (_, now) = self._recent[0], self._recent[-1]
        pace = (now - start) / max(step - first, 1)
        timing = f"{pace:.1f} s/step  ETA {timedelta(seconds=round(pace * max(self._total - step, 0)))}"
        values = [f"{label} {metrics[key]:.4g}" for label, key in _SHOWN.items() if metrics.get(key) is not None]
        if self._bar.live.is_started:
            self._bar.update(self._task, completed=step, description="  ".join([*values[:1], timing]), refresh=True)
        else:
            _console.print("  ".join([f"step {step}/{self._total}", *values, timing]))

    def show_eval(self, step: int, metrics: Mapping[str, float | None]) -> None:
        values = [f"{key} {value:.4g}" for key, value in metrics.items() if value is not None]
        _console.print("  ".join([f"eval at step {step}:", *values]))

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
