"""This module writes folders atomically, so that each appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from model_bridges.errors import RunError, UserError
from model_bridges.runtime import distributed


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not empty. Remove it, or name another folder.")


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder for all ranks to write into, which then takes the place of `folder`."""
    folder = folder.resolve()
    partial, replaced = folder.with_name(f"{folder.name}.partial"), folder.with_name(f"{folder.name}.replaced")
    with _agreeing(folder, partial):
        if distributed.rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    with _agreeing(folder, partial):
        yield partial
    with _agreeing(folder, partial):
        if distributed.rank() == 0:
            for path in (*partial.rglob("*"), partial):
                _flush(path)
            shutil.rmtree(replaced, ignore_errors=True)
            if folder.exists():
                folder.rename(replaced)
            partial.rename(folder)
            _flush(folder.parent)
            shutil.rmtree(replaced, ignore_errors=True)


@contextmanager
def _agreeing(folder: Path, partial: Path) -> Iterator[None]:
    try:
        with distributed.sharing_errors():
            try:
                yield
            except OSError as error:
                raise RunError(
                    f"Cannot write {folder}: {error}. Is the disk full? What was saved before is untouched."
                ) from None
    except (RunError, UserError):
        if distributed.rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)
        raise


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
