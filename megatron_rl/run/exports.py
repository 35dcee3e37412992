"""This module writes a run's `hf/` and `hf_best/`. An earlier export is kept, under its step's name."""

import zlib
from pathlib import Path

from megatron_rl.chat.template_files import read_template
from megatron_rl.checkpoint import merger
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.config import Config
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.runtime import distributed


def use_chat_template(config: Config, model: HFCheckpoint) -> dict[str, str]:
    """Give the model's checkpoints and exports the config's template, and return its fingerprint by its key.

    This is collective.
    """
    if config.data.chat_template is None:
        return {}
    with distributed.raise_on_all_ranks():
        template = read_template(config.data.chat_template)
    model.chat_template = template
    return {"data.chat_template": f"{zlib.crc32(template.encode()):08x}"}


class Export:
    """One exported model in a run's folder, with a note of the step that it is from."""

    def __init__(self, folder: Path, note: Path) -> None:
        self.folder = folder
        self._note = note

    def holds(self, step: int) -> bool:
        """Return whether the folder has this step's model. This is collective."""
        return distributed.broadcast(self.folder.is_dir() and self._read_note() == [str(step)])

    def write(self, checkpoint_folder: Path) -> None:
        """Export a checkpoint. This is collective, and raises `DamagedCheckpoint` on all ranks."""
        with distributed.raise_on_all_ranks():
            checkpoint = Checkpoint(checkpoint_folder)
        noted = self._read_note()
        earlier_name = f"{self.folder.name}_step_{noted[0]}" if noted else f"{self.folder.name}_earlier"
        merger.export(checkpoint, self.folder, keep_earlier_as=earlier_name)
        if distributed.rank() == 0:
            self._note.write_text(str(checkpoint.progress.step))

    def note_retraining(self, from_step: int) -> None:
        """Note that the steps from this one on are trained again, and may end otherwise. Only rank 0 calls this."""
        noted = self._read_note()
        if noted and int(noted[0]) >= from_step:
            self._note.write_text(f"{noted[0]} retrained")

    def _read_note(self) -> list[str]:
        """Return the note's words, of which the first is a step. A missing or damaged note has none."""
        words = self._note.read_text(errors="replace").split() if self._note.exists() else []
        return words if words and words[0].isdecimal() else []
