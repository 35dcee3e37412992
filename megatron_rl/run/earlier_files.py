"""This module keeps what an earlier command left in a run's folder, so that a later one overwrites none of it."""

import logging
import os
import posixpath
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint.folders import unused_path
from megatron_rl.config import Config

OWNER_ONLY = 0o600
ATTEMPT_FILES = (
    "rollouts/step_*.jsonl",
    "evals/step_*.jsonl",
    "initial_model/config.json",
    "builtin_*/config.json",
    "tensorboard/events.*",
    "metrics.jsonl",
    "metrics.discarded.jsonl",
    "eval.jsonl",
    "eval.discarded.jsonl",
    "report.html",
    "wandb_run_id",
)
"""What a run writes before its first checkpoint. A folder is a run's if it holds such a file."""
logger = logging.getLogger(__name__)


def replace_keeping(path: Path, content: bytes) -> None:
    """Write a file atomically, readable only by its owner. An earlier one that differs is kept beside it."""
    if path.exists() and path.read_bytes() == content:
        _restrict(path)
        return
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, OWNER_ONLY)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            _restrict(path)
            # A copy and not a rename, so that the file is there at every moment.
            shutil.copy2(path, dated_name(path))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def dated_name(path: Path) -> Path:
    """Return an unused name beside `path`, for the version of it that is replaced now."""
    return unused_path(path.parent, f"{path.stem}.until_{_now()}", path.suffix)


def set_attempt_aside(config: Config) -> None:
    """Move the files of a run that never reached a checkpoint into a folder of their own."""
    folder = config.output_dir
    names = {path.relative_to(folder).parts[0] for pattern in ATTEMPT_FILES for path in folder.glob(pattern)}
    inputs = _inputs(config)
    movable = [
        name for name in sorted(names) if not any(path.is_relative_to((folder / name).resolve()) for path in inputs)
    ]
    if not movable:
        return
    aside = unused_path(folder, f"attempt_until_{_now()}")
    aside.mkdir()
    for name in movable:
        (folder / name).rename(aside / name)
    if (folder / "config.yaml").exists():
        replace_keeping(aside / "config.yaml", (folder / "config.yaml").read_bytes())
    logger.info("%s has no checkpoint to resume. The files of the earlier attempt are now in %s.", folder, aside)


def _inputs(config: Config) -> list[Path]:
    """Return the paths that the config may read, which must stay where they are.

    Any text counts as a path, since the options of a user's reward or environment can name files too.
    """
    texts = _texts_in(config.model_dump(mode="json", exclude={"output_dir"}))
    # Unlike the methods of `Path`, these functions accept a text such as "~ 5".
    return [Path(os.path.realpath(posixpath.expanduser(text))) for text in texts if text and "\0" not in text]


def _texts_in(value: Any) -> Iterator[str]:
    """Yield each text among the values of nested dicts and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)


def _restrict(path: Path) -> None:
    # Only its owner can change a file's mode. In a team's folder that may be someone else.
    if path.stat().st_uid == os.getuid():
        path.chmod(OWNER_ONLY)


def _now() -> str:
    return time.strftime("%Y%m%d_%H%M%S")
