"""The run's folder, `output_dir`, decides who may write to it, which checkpoint to resume, and what to keep."""

import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import filelock

from megatron_rl.checkpoint.folders import unused_path
from megatron_rl.checkpoint.manifest import DamagedCheckpoint, Manifest, Retention
from megatron_rl.checkpoint.reader import Checkpoint, saved_steps, step_of
from megatron_rl.config import Config
from megatron_rl.monitor import correctness
from megatron_rl.monitor.metrics_file import has_step, read_steps
from megatron_rl.run import earlier_files, record, retention
from megatron_rl.run.exports import Export
from megatron_rl.run.plugin_files import PluginFiles
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


class RunFolder:
    """A run's `output_dir`. Entering the context locks it. The methods are collective, and rank 0 does the writing."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.path = config.output_dir
        self._checkpoints = self.path / "checkpoints"
        self._last_export = Export(self.path / "hf", self._checkpoints / "exported_step")
        self._best_export = Export(self.path / "hf_best", self._checkpoints / "exported_best_step")
        self._saved_rules: dict[int, Retention | None] = {}
        self.retention: Retention
        """Today's rule for keeping checkpoints. It is set before the first step."""
        # A soft lock is a marker file. One that a killed job left on another machine would keep its restart out.
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False, fallback_to_soft=False, thread_local=False)
        self.plugins: PluginFiles | None = None

    def __enter__(self) -> Self:
        with distributed.raise_on_all_ranks():
            if distributed.rank() == 0:
                self._take_lock()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step_{step}"

    def newest_checkpoint(self) -> Checkpoint | None:
        """Return the newest intact checkpoint. Damaged ones after it are renamed, and never deleted."""
        damaged: dict[Path, DamagedCheckpoint] = {}
        for path in reversed(distributed.broadcast(saved_steps(self._checkpoints))):
            try:
                with phase(f"Checking {path}", announce=False), distributed.raise_on_all_ranks():
                    checkpoint = Checkpoint(path)
                    for part in filter(None, (checkpoint, checkpoint.critic())):
                        part.verify(distributed.rank(), distributed.size())
            except DamagedCheckpoint as error:
                damaged[path] = error
                continue
            self._tidy(damaged)
            return checkpoint
        if damaged:
            raise next(iter(damaged.values()))
        self._tidy({})
        return None

    def claim(self, command: str, resumes: bool) -> None:
        """Take the folder for a command. A run that does not resume sets the files of an earlier attempt aside.

        `train` must not take the checkpoints of `sft` for its own, with their step and their optimizer.
        """
        note = self.path / ".command"
        with distributed.raise_on_all_ranks():
            if distributed.rank() == 0 and not resumes:
                if note.exists() or (self.path / "initial_model").exists():
                    earlier_files.set_attempt_aside(self.config)
                note.write_text(command)
            elif distributed.rank() == 0 and note.exists() and note.read_text() != command:
                raise UserError(
                    f"{self.path} holds a run of `{note.read_text()}`, which `{command}` cannot resume. To start from "
                    f"its model, set model.path={self.path} and name another output_dir."
                )

    def record_config(self) -> None:
        if distributed.rank() == 0:
            record.write_config(self.config)
            if self.plugins:
                self.plugins.write()

    def is_exported(self, step: int) -> bool:
        return self._last_export.holds(step)

    def has_evaluation(self, step: int) -> bool:
        return distributed.broadcast(distributed.rank() == 0 and has_step(self.path / "eval.jsonl", step))

    def is_best(self, step: int, scores: Mapping[str, float]) -> bool:
        """Return whether the evaluation that was just recorded beats those of all saved steps."""
        metric = self.retention.metric
        if not (metric and scores):
            return False
        if metric not in scores:
            remedy = f" {correctness.ACCURACY_HELP}" if metric.endswith("accuracy") else ""
            raise UserError(
                f"checkpoint.keep_best: the evaluation has no `{metric}`. Use one of {', '.join(scores)}.{remedy}"
            )
        return step > 0 and self._best_step(also=[step]) == step

    def prune(self) -> None:
        """Delete the checkpoints that no rule keeps."""
        if distributed.rank() != 0 or not self.retention.keep:
            return
        saved = {step: self._rule_of(step) for step in self._saved_steps()}
        for step in retention.steps_to_delete(self.retention, saved, self._evaluations()):
            old = self.checkpoint(step)
            # Renamed first, so that a crash leaves no half of a checkpoint under a step's name.
            shutil.rmtree(old.rename(old.with_suffix(".deleting")))

    def export(self, step: int) -> None:
        """Write `hf/` and `hf_best/`, unless they are already this step's."""
        if self.is_exported(step):
            return
        if self.retention.metric:
            self._export_best(last=step)
        self._last_export.write(self.checkpoint(step))

    def _export_best(self, last: int) -> None:
        """Export the best saved step. If its checkpoint is damaged, set that aside and try the next best."""
        while best := self._best_step():
            try:
                if not self._best_export.holds(best):
                    self._best_export.write(self.checkpoint(best))
            except DamagedCheckpoint as error:
                if best == last:
                    raise
                if distributed.rank() == 0:
                    aside = self._set_aside(self.checkpoint(best))
                    logger.warning("%s It is set aside as %s, and the next best step takes its place.", error, aside)
                continue
            if distributed.rank() == 0:
                self._announce_best(best)
            return
        logger.warning("No saved step has an evaluation that can compete, so hf_best is not written.")

    def _announce_best(self, step: int) -> None:
        rule = self.retention
        evaluations = self._evaluations()
        scores = retention.comparable_scores(rule, evaluations)
        logger.info(
            "Step %d has the best %s of the saved steps, %.4g. Its model is in %s.",
            step,
            rule.metric,
            scores[step],
            self._best_export.folder,
        )
        if retention.best_step(rule, evaluations, [0, step]) == 0:
            verdict = "as good" if scores[0] == scores[step] else "better"
            logger.warning("The starting model was %s: its %s was %.4g.", verdict, rule.metric, scores[0])

    def _best_step(self, also: Sequence[int] = ()) -> int | None:
        """Return the best of the saved steps and of `also`, as rank 0 sees them."""
        best = None
        if distributed.rank() == 0:
            best = retention.best_step(self.retention, self._evaluations(), [*self._saved_steps(), *also])
        return distributed.broadcast(best)

    def _evaluations(self) -> retention.Evaluations:
        return read_steps(self.path / "eval.jsonl")

    def _saved_steps(self) -> list[int]:
        return [step_of(path) for path in saved_steps(self._checkpoints)]

    def _rule_of(self, step: int) -> Retention | None:
        """Return the rule that a checkpoint was saved under, unless it records none or cannot be read."""
        if step not in self._saved_rules:
            try:
                self._saved_rules[step] = Manifest.read(self.checkpoint(step)).progress.retention
            except UserError:
                return None
        return self._saved_rules[step]

    def _set_aside(self, checkpoint: Path) -> str:
        """Rename a damaged checkpoint, and return its new name."""
        name = f"{checkpoint.name}.damaged_{time.strftime('%Y%m%d_%H%M%S')}"
        return checkpoint.rename(unused_path(self._checkpoints, name)).name

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Opened here first, to tell a folder that cannot be written from a file system that has no locks.
            Path(self._lock.lock_file).open("a").close()
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}. Name another.") from None
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another job is running in {self.path}. Wait for it, or name another output_dir."
            ) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s), so keep other jobs out of it.", self.path, error.strerror)
        if (self.path / "hf").exists() and not saved_steps(self._checkpoints):
            self._lock.release()
            raise UserError(f"{self.path} holds a model in hf/ and no checkpoint to resume. Name another output_dir.")

    def _tidy(self, damaged: dict[Path, DamagedCheckpoint]) -> None:
        if distributed.rank() == 0:
            for path, cause in damaged.items():
                aside = self._set_aside(path)
                logger.warning("%s It is set aside as %s, and the run goes on from the one before.", cause, aside)
                for export in (self._last_export, self._best_export):
                    export.note_retraining(from_step=step_of(path))
            for leftover in (*self._checkpoints.glob("step_*.deleting"), *self._checkpoints.glob("step_*.partial")):
                shutil.rmtree(leftover)
        distributed.barrier()
