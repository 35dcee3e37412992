"""This module finds and copies the recipes, examples and launch scripts that an installed package carries."""

import logging
import shutil
from pathlib import Path

from model_bridges.errors import UserError

FOLDERS = ("configs", "examples", "launch")
_PACKAGE = Path(__file__).parents[1]
logger = logging.getLogger(__name__)


def locate(path: Path) -> Path:
    """`path`, or the package's copy of a missing `configs/quickstart.yaml`, so the manual's commands work anywhere."""
    try:
        if path.parts[:1] and path.parts[0] in FOLDERS and not path.exists() and (_PACKAGE / path).is_file():
            logger.info("There is no %s here, so the package's own is used.", path)
            return _PACKAGE / path
    except OSError:
        pass  # The caller meets the same error when it opens the file, and names it.
    return path


def files() -> list[Path]:
    found = (path for folder in FOLDERS for path in (_PACKAGE / folder).iterdir() if path.is_file())
    return sorted(path.relative_to(_PACKAGE) for path in found)


def copy_to(folder: Path) -> None:
    """Copy the shipped files into `folder`. A file that the user has changed is never overwritten."""
    try:
        for name in files():
            if (folder / name).exists() and (folder / name).read_bytes() != (_PACKAGE / name).read_bytes():
                raise UserError(f"{folder / name} exists and differs from the package's. Name another folder.")
        for name in files():
            if not (target := folder / name).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(_PACKAGE / name, target)
                if name.suffix == ".sh":  # Not every installer keeps a file's mode.
                    target.chmod(target.stat().st_mode | 0o111)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from None
