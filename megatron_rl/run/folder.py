"""The run's folder, `output_dir`, decides who may write to it, which checkpoint to resume, and what to keep."""

import contextlib
import fcntl
import logging
import platform
import shutil
import time
from importlib import metadata
from pathlib import Path
from typing import Self

import yaml

from megatron_rl import __version__
from megatron_rl.checkpoint import merger
from megatron_rl.checkpoint.manifest import DamagedCheckpoint, Manifest
from megatron_rl.checkpoint.reader import Checkpoint, saved_steps
from megatron_rl.config import Config
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

PACKAGES = ("torch", "megatron-core", "transformers", "vllm", "fla-core", "triton")
logger = logging.getLogger(__name__)


class RunFolder:
    """All ranks call each method together; rank 0 does the writing."""

    def __init__(self, config: Config) -> None:
        self._config, self.path = config, config.output_dir
        self._checkpoints = self.path / "checkpoints"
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
        """Damaged ones that are newer than a whole one are renamed, never deleted."""
        with distributed.sharing_errors():
            if distributed.rank() == 0:
                self._set_damaged_aside()
        steps = saved_steps(self._checkpoints)
        return Checkpoint(steps[-1]) if steps else None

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
        if distributed.rank() > 0:
            return
        versions = {"megatron-rl": __version__, "python": platform.python_version()}
        for name in PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        text = yaml.safe_dump(self._config.model_dump(mode="json") | {"versions": versions}, sort_keys=False)
        path = self.path / "config.yaml"
        if path.exists() and path.read_text() != text:
            path.rename(path.with_name(f"config.until_{time.strftime('%Y%m%d_%H%M%S')}.yaml"))
        path.write_text(text)

    def prune(self) -> None:
        if distributed.rank() == 0 and self._config.checkpoint.keep:
            for old in saved_steps(self._checkpoints)[: -self._config.checkpoint.keep]:
                # Renamed first, so that a crash leaves no half of a checkpoint under a step's name.
                shutil.rmtree(old.rename(old.with_suffix(".deleting")))

    def export(self, step: int) -> None:
        """Write `hf/`, unless it is already this step's."""
        marker = self._checkpoints / "exported_step"
        if not all(
            distributed.gather((self.path / "hf").is_dir() and marker.exists() and marker.read_text() == str(step))
        ):
            merger.export(Checkpoint(self.checkpoint(step)), self.path / "hf")
            if distributed.rank() == 0:
                marker.write_text(str(step))

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock.enter_context((self.path / ".lock").open("w"))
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

    def _set_damaged_aside(self) -> None:
        damaged: dict[Path, DamagedCheckpoint] = {}
        for path in reversed(saved_steps(self._checkpoints)):
            try:
                Manifest.read(path)
                break
            except DamagedCheckpoint as error:
                damaged[path] = error
        else:
            for error_ in damaged.values():
                raise error_
        for path, cause in damaged.items():
            aside = path.rename(path.with_name(f"{path.name}.damaged_{time.strftime('%Y%m%d_%H%M%S')}"))
            logger.warning("%s It is set aside as %s, and the run goes on from the one before.", cause, aside.name)
        for leftover in (*self._checkpoints.glob("step_*.deleting"), *self._checkpoints.glob("step_*.partial")):
            shutil.rmtree(leftover)
