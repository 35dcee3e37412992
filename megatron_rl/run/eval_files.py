"""This module is the `eval` command's use of `output_dir`, which may hold a training run or earlier samples."""

import logging
import tempfile
from pathlib import Path

from megatron_rl.checkpoint.reader import find_checkpoint
from megatron_rl.config import Config
from megatron_rl.run.earlier_files import dated_name
from model_bridges.errors import UserError

logger = logging.getLogger(__name__)


def check_folder(config: Config) -> None:
    """Refuse a folder that the samples cannot be written to."""
    folder = config.output_dir
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}. Name another.") from None


def point_out_trained_model(config: Config) -> None:
    """Warn if `output_dir` holds a trained model, and `model.path` names another."""
    folder = config.output_dir
    trained = folder / "hf" if (folder / "hf").is_dir() else find_checkpoint(folder)
    scored = Path(config.model.path).expanduser().resolve()
    is_from_the_run = scored.is_relative_to(folder.resolve()) and scored.name != "initial_model"
    if trained and not is_from_the_run:
        logger.warning(
            "This scores %s, and not the trained model in output_dir. To score that, add model.path=%s.",
            config.model.path,
            trained,
        )


def keep_earlier(path: Path) -> None:
    """Give an earlier evaluation's file or folder another name, if there is one."""
    if path.exists():
        logger.info("The earlier samples are kept as %s.", path.rename(dated_name(path)))
