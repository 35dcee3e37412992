"""The run's folder, `output_dir`, decides who may write to it, which checkpoint to resume, and what to keep."""

import contextlib
import fcntl
import logging
import shutil
import time
from pathlib import Path
from typing import Self

from megatron_rl.checkpoint import merger
from megatron_rl.checkpoint.manifest import DamagedCheckpoint
from megatron_rl.checkpoint.reader import Checkpoint, saved_steps
from megatron_rl.config import Config
from megatron_rl.monitor.metrics_file import has_step
from megatron_rl.run import record
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


class RunFolder:
    """All ranks call each method together; rank 0 does the writing."""

    def __init__(self, config: Config) -> None:
        self._config, self.path = config, config.output_dir
        self._checkpoints = self.path / "checkpoints"
        self._exported = self._checkpoints / "exported_step"
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with distributed.sharing_errors():
            if distributed.rank() == 0:
                self._take_lock()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step_{step}"

    def newest_checkpoint(self) -> Checkpoint | None:
        """The newest whole one. Damaged ones after it are renamed, never deleted."""
        damaged: dict[Path, DamagedCheckpoint] = {}
        for path in reversed(distributed.gather(saved_steps(self._checkpoints))[0]):
            try:
                with phase(f"Checking {path}", announce=False), distributed.sharing_errors():
                    (checkpoint := Checkpoint(path)).verify(distributed.rank(), distributed.size())
            except DamagedCheckpoint as error:
                damaged[path] = error
                continue
            self._tidy(damaged)
            return checkpoint
        for error_ in damaged.values():
            raise error_
        self._tidy({})
        return None

    def claim(self, command: str, resumes: bool) -> None:
        """`train` must not take the checkpoints of `sft` for its own, with their step and their optimizer."""
        note = self.path / ".command"
        with distributed.sharing_errors():
            if distributed.rank() == 0 and not resumes:
                note.write_text(command)
            elif distributed.rank() == 0 and note.exists() and (earlier := note.read_text()) != command:
                raise UserError(
                    f"{self.path} holds a run of `{earlier}`, which `{command}` cannot resume. To start from its "
                    f"model, set model.path={self.path} and name another output_dir."
                )

    def record_config(self) -> None:
        if distributed.rank() == 0:
            record.write_config(self._config)

    def is_exported(self, step: int) -> bool:
        is_there = (self.path / "hf").is_dir() and self._exported.exists()
        return all(distributed.gather(is_there and self._exported.read_text() == str(step)))

    def has_evaluation(self, step: int) -> bool:
        return distributed.gather(distributed.rank() == 0 and has_step(self.path / "eval.jsonl", step))[0]

    def prune(self) -> None:
        if distributed.rank() == 0 and self._config.checkpoint.keep:
            for old in saved_steps(self._checkpoints)[: -self._config.checkpoint.keep]:
                # Renamed first, so that a crash leaves no half of a checkpoint under a step's name.
                shutil.rmtree(old.rename(old.with_suffix(".deleting")))

    def export(self, step: int) -> None:
        """Write `hf/`, unless it is already this step's."""
        if not self.is_exported(step):
            merger.export(Checkpoint(self.checkpoint(step)), self.path / "hf")
            if distributed.rank() == 0:
                self._exported.write_text(str(step))

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock.enter_context((self.path / ".lock").open("a"))
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}. Name another.") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another job is running in {self.path}. Wait for it, or name another output_dir."
            ) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s), so keep other jobs out of it.", self.path, error.strerror)
        if (self.path / "hf").exists() and not saved_steps(self._checkpoints):
            raise UserError(f"{self.path} holds a model in hf/ and no checkpoint to resume. Name another output_dir.")

    def _tidy(self, damaged: dict[Path, DamagedCheckpoint]) -> None:
        if distributed.rank() == 0:
            for path, cause in damaged.items():
                aside = path.rename(path.with_name(f"{path.name}.damaged_{time.strftime('%Y%m%d_%H%M%S')}"))
                logger.warning("%s It is set aside as %s, and the run goes on from the one before.", cause, aside.name)
                self._exported.unlink(missing_ok=True)  # That step is trained again, and may end otherwise.
            for leftover in (*self._checkpoints.glob("step_*.deleting"), *self._checkpoints.glob("step_*.partial")):
                shutil.rmtree(leftover)
        distributed.barrier()
