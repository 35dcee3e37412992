"""Open the LoRA adapter that `model.adapter` names: a PEFT folder, or a LoRA run or checkpoint."""

import logging
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from megatron_rl.checkpoint.adapters import MergedTensors
from megatron_rl.checkpoint.manifest import SOURCE
from megatron_rl.checkpoint.peft_files import PeftAdapter
from megatron_rl.checkpoint.reader import Checkpoint, find_checkpoint, open_model
from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf import hub
from model_bridges.hf.checkpoint import ADAPTER_CONFIG, HFCheckpoint
from model_bridges.hf.hub import is_hub_id, locate
from model_bridges.hf.lora import Lora
from model_bridges.mapping import Rule, source_shapes
from model_bridges.slices import TensorSlice

FINGERPRINT_TENSORS = 8
"""The most matrices that an adapter's fingerprint reads."""

logger = logging.getLogger(__name__)


class StartingAdapter:
    """An adapter that a run starts from. `table` is the weight table of the run's base model.

    The constructor needs no weights of that model. `check_base` compares them, once they are there.
    """

    def __init__(self, name: str, table: Sequence[Rule]) -> None:
        self._name = name
        folder = locate(name)
        checkpoint_folder = find_checkpoint(folder)
        self._source: Checkpoint | PeftAdapter
        if checkpoint_folder:
            self._source = Checkpoint(checkpoint_folder)
            self.lora = self._lora_of(self._source)
            self.assets = checkpoint_folder / SOURCE
            """The folder with the tokenizer and the chat template that the adapter was saved with, if it has any."""
        elif (folder / ADAPTER_CONFIG).exists():
            self._source = PeftAdapter(folder, table)
            self.lora = self._source.lora
            self.assets = folder
        else:
            raise UserError(
                f"model.adapter, {name}, has neither an {ADAPTER_CONFIG} nor a checkpoint. Name a PEFT adapter's "
                "folder or a LoRA run. A whole model goes in model.path."
            )
        self._shapes = source_shapes(self.lora.table(table))

    def read(self, name: str, region: TensorSlice) -> Tensor:
        """Return a region of an A or a B, as float32."""
        return self._source.read(name, region)

    def fingerprint(self) -> str:
        """Return a checksum of the adapter, which is the same for a run and for its `export --adapter`."""
        names = sorted(name for name in self._shapes if name.endswith("lora_B"))
        checksum = zlib.crc32(f"{self.lora.rank} {self.lora.alpha} {len(names)}".encode())
        for name in names[:: math.ceil(len(names) / FINGERPRINT_TENSORS)]:
            values = self.read(name, slices.whole(self._shapes[name]))
            checksum = zlib.crc32(values.contiguous().numpy().tobytes(), checksum)
        return f"{checksum:08x}"

    def merged_into(self, base: HFCheckpoint) -> HFCheckpoint:
        """Return `base` with the adapter merged into its weights."""
        return HFCheckpoint(base.folder, MergedTensors(base, self.lora, self.read))

    def check_base(self, base: HFCheckpoint, base_name: str) -> None:
        """Refuse a base model other than the one that the adapter was trained on, and log what is not carried over."""
        source = self._source
        if isinstance(source, Checkpoint):
            original_name = source.progress.model_path
            original: HFCheckpoint | None = source.model()
        else:
            original_name = source.base_name
            original = base if original_name == base_name else _open_if_here(original_name)

        if original is None:
            logger.warning(
                "model.adapter was trained on %s, which is not on this machine, so model.path is not compared with it.",
                original_name or "a model that it does not name",
            )
        elif not self._has_same_weights(original, base, by_name=isinstance(source, Checkpoint)):
            raise UserError(
                f"model.adapter was trained on {original_name}, and model.path, {base_name}, has other weights. Name "
                "the adapter's base model. If model.path has the adapter merged into it, set model.adapter=null."
            )
        self._log_what_is_left_out()

    def _has_same_weights(self, original: HFCheckpoint, base: HFCheckpoint, *, by_name: bool) -> bool:
        """Compare two models by some of their weights, including adapted ones. `by_name` compares the names too."""
        if original.architecture.mixers != base.architecture.mixers:
            return False
        if by_name and original.shapes != base.shapes:
            return False

        def checksums(model: HFCheckpoint) -> tuple[str, str]:
            adapted = [source.name for rule in model.table for source in self.lora.adapted_sources(rule)]
            return model.fingerprint(), model.fingerprint([name for name in adapted if len(model.shapes[name]) == 2])

        return checksums(original) == checksums(base)

    def _log_what_is_left_out(self) -> None:
        source = self._source
        if isinstance(source, Checkpoint):
            for head in source.manifest.trained_heads:
                logger.warning("The adapter's run also trained the %s head, which this run leaves out.", head.upper())
            return
        if source.dropout:
            logger.info("model.adapter was trained with lora_dropout=%s. This run has no dropout.", source.dropout)
        if source.unused_modules:
            logger.info(
                "%d modules of model.adapter, such as %s, cannot be trained here. They are zero, and are left out.",
                len(source.unused_modules),
                source.unused_modules[0],
            )

    def _lora_of(self, checkpoint: Checkpoint) -> Lora:
        """Return a checkpoint's LoRA settings, if its adapters alone give its policy."""
        lora = checkpoint.manifest.lora
        if lora is None:
            raise UserError(f"model.adapter, {self._name}, was not trained with LoRA. Name it as model.path instead.")
        if checkpoint.is_classifier():
            raise UserError(
                f"model.adapter, {self._name}, is a reward model, whose head no adapter holds. Name it as model.path "
                "instead."
            )
        if checkpoint.has_trained_encoder():
            raise UserError(
                f"model.adapter, {self._name}, also trained the vision encoder, which no adapter holds. Name it as "
                "model.path instead."
            )
        return lora


def _open_if_here(name: str) -> HFCheckpoint | None:
    """Open a model that is in a local folder or in the hub's cache. Nothing is downloaded."""
    if not name:
        return None
    folder = hub.cached_folder(name) if is_hub_id(name) else Path(name).expanduser()
    if folder is None or not folder.is_dir():
        return None
    try:
        return open_model(str(folder))
    except UserError:
        # For example, the cache has only its config, or it is a 4-bit copy.
        return None
