"""The `report` command: it decides which page the named folders get, and can keep that page up to date."""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.monitor.model_results import MODELS_FOLDER
from megatron_rl.monitor.report import comparison, page
from megatron_rl.monitor.report.page import NothingToReport
from model_bridges.errors import UserError

WATCH_SECONDS = 5
"""How often a watched folder is looked at."""
_RUN_FILES = ("metrics.jsonl", "eval.jsonl", "rollouts", "evals", "checkpoints", "eval_samples.jsonl", MODELS_FOLDER)
"""A folder that holds one of these is a run's. The page is out of date when one of them changes."""
_MAX_DEPTH = 3
"""How many levels of folders are searched for runs."""
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Report:
    """The arguments of the command. Each of `folders` is a run's, or holds runs."""

    folders: Sequence[Path]
    steps: Sequence[int] = ()
    show_options: bool = False
    separate: bool = False

    def write(self, *, is_live: bool = False) -> Path:
        """Write the page, and return its path. A live page reloads itself in the browser."""
        runs = self._runs()
        if len(self.folders) == 1 and runs == [self.folders[0]]:
            return page.write_report(runs[0], self.steps, show_options=self.show_options, is_live=is_live)
        if self.steps:
            raise UserError("--step shows one run's samples. Name one run, or leave it out.")
        return comparison.write_comparison(
            runs,
            show_options=self.show_options,
            into=self.folders[0],
            were_named=runs == list(self.folders),
            separate=self.separate,
            is_live=is_live,
        )

    def watch(self) -> Path:
        """Write the page again whenever a run has changed, until Ctrl-C. The last page no longer reloads itself."""
        written_for = None
        path = None
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                change_times = self._change_times()
                if change_times != written_for:
                    try:
                        new_path = self.write(is_live=True)
                    except NothingToReport:
                        if written_for is None:
                            logger.info("No step has finished yet. Waiting for the first, until Ctrl-C.")
                    else:
                        if new_path != path:
                            logger.info("Wrote %s, and keeping it up to date until Ctrl-C.", new_path)
                        path = new_path
                    written_for = change_times
                time.sleep(WATCH_SECONDS)
        return self.write()

    def _runs(self) -> list[Path]:
        """Return the runs' folders. A folder in which no run is found stands for itself, and gets its error later."""
        return [run for folder in self.folders for run in _find_runs(folder, _MAX_DEPTH) or [folder]]

    def _change_times(self) -> dict[Path, int]:
        times = {}
        for path in (run / name for run in self._runs() for name in _RUN_FILES):
            with contextlib.suppress(OSError):
                times[path] = path.stat().st_mtime_ns
        return times


def _find_runs(folder: Path, depth: int) -> list[Path]:
    """Return `folder` if it is a run's, and otherwise the runs up to `depth` levels below it, sorted by name."""
    if any(os.path.lexists(folder / name) for name in _RUN_FILES):
        return [folder]
    if depth == 0 or not folder.is_dir():
        return []
    # People share the page, so a link does not bring another folder's runs into it.
    children = [child for child in sorted(folder.glob("*/")) if not child.is_symlink()]
    return [run for child in children for run in _find_runs(child, depth - 1)]
