"""Find checkpoints and models, and read their tensors."""

import functools
import re
from pathlib import Path

from torch import Tensor

from megatron_rl.checkpoint import manifest
from megatron_rl.checkpoint.adapters import MergedTensors
from megatron_rl.checkpoint.manifest import DamagedCheckpoint, Manifest
from megatron_rl.checkpoint.stored_chunk import StoredChunk
from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import ADAPTER_CONFIG, HFCheckpoint
from model_bridges.hf.hub import is_hub_id, locate
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.hf.separate_experts import piece_in_fused, region_in_fused
from model_bridges.hf.tensor_files import SafetensorsFolder
from model_bridges.runtime import io_threads
from model_bridges.slices import TensorSlice


class Checkpoint:
    """A checkpoint that is open for reading.

    It reads any region of any saved tensor, without a process group and without running code from the files.
    Several threads may read at once.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.specs = self.manifest.specs
        self.progress = self.manifest.progress
        self._stored_chunks: dict[tuple[str, int], StoredChunk] = {}

    def model(self) -> HFCheckpoint:
        """Return the saved model, without its LoRA adapters."""
        return HFCheckpoint(self.folder / manifest.SOURCE, self)

    def critic(self) -> "Checkpoint | None":
        """Open the critic that was saved with this model, if there is one."""
        has_critic = f"{manifest.CRITIC}/{manifest.NAME}" in self.manifest.sizes
        return Checkpoint(self.folder / manifest.CRITIC) if has_critic else None

    def has_trained_encoder(self) -> bool:
        """Return whether the run trained the vision encoder."""
        model = HFModelConfig.read(self.folder / manifest.SOURCE)
        return any(map(model.is_encoder, self.manifest.trained_names))

    def is_classifier(self) -> bool:
        """Return whether the run trained a sequence classifier, such as a reward model."""
        return HFModelConfig.read(self.folder / manifest.SOURCE).is_classifier

    def merged_model(self) -> HFCheckpoint:
        """Return the saved model, with any LoRA adapters merged into its weights."""
        base = self.model()
        if self.manifest.lora is None:
            return base
        return HFCheckpoint(base.folder, MergedTensors(base, self.manifest.lora, self.read))

    def read(self, name: str, region: TensorSlice, state: str = "weights") -> Tensor:
        """Return a region of the tensor with this Hugging Face name. `state` is `weights` or one of Adam's moments."""
        key = f"{state}/{self.manifest.aliases.get(name, name)}"
        is_source_tensor = state == "weights" and name in self.specs
        if key in self.manifest.chunks or not is_source_tensor:
            return self._read_from_chunks(key, region)

        # The source may store each expert separately, but training saves one tensor for all experts.
        expert = piece_in_fused(name, self.specs[name].shape)
        if expert and f"weights/{expert.name}" in self.manifest.chunks:
            return self.read(expert.name, region_in_fused(expert, region))[0]  # [1, out, in] -> [out, in]
        return self._untrained_tensors.read(name, region)

    def verify(self, rank: int, world_size: int) -> None:
        """Check the checksums of this rank's share of the chunks. Raise `DamagedCheckpoint` for a wrong one."""
        all_chunks = [(key, index) for key, chunks in self.manifest.chunks.items() for index in range(len(chunks))]
        share = [self._stored_chunk(key, index) for key, index in all_chunks[rank::world_size]]
        io_threads.run_each(StoredChunk.verify, share)

    @functools.cached_property
    def _untrained_tensors(self) -> SafetensorsFolder:
        return SafetensorsFolder(self.folder / manifest.SOURCE)

    def _read_from_chunks(self, key: str, region: TensorSlice) -> Tensor:
        """Assemble a region from the chunks that overlap it, which may come from any layout."""
        result = None
        num_filled = 0
        for index, chunk in enumerate(self.manifest.chunks.get(key, ())):
            overlap = slices.overlap(chunk.region, region)
            if not overlap:
                continue
            values = self._stored_chunk(key, index).read(overlap)
            if overlap == region and values.is_contiguous():
                return values
            if result is None:
                result = io_threads.empty(slices.shape_of(region), values.dtype)
            result[slices.within(overlap, region)] = values
            del values  # The next chunk can then reuse its memory.
            num_filled += slices.volume(overlap)
        if result is None or num_filled != result.numel():
            raise DamagedCheckpoint(f"{self.folder} lacks part of {key}. Use another checkpoint.")
        return result

    def _stored_chunk(self, key: str, index: int) -> StoredChunk:
        """Return the same object for a chunk each time, because it remembers what it has parsed and checked."""
        new = StoredChunk(self.folder, key, self.manifest.chunks[key][index])
        return self._stored_chunks.setdefault((key, index), new)


def saved_steps(checkpoints: Path) -> list[Path]:
    """Return the `step_N` folders in a folder, oldest first. Names such as `step_5.partial` do not count."""
    found = [path for path in checkpoints.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    """Return the N of a `step_N` folder."""
    return int(folder.name.removeprefix("step_"))


def find_checkpoint(path: Path) -> Path | None:
    """Return `path` if it is a checkpoint, the newest checkpoint if it is a run's folder, and otherwise None."""
    # A folder with only torch's `.metadata` is a damaged checkpoint, which opening it will report.
    if (path / manifest.NAME).exists() or (path / ".metadata").exists():
        return path
    steps = saved_steps(path) or saved_steps(path / "checkpoints")
    return steps[-1] if steps else None


def locate_config(name: str) -> Path:
    """Return the folder with a model's config and tokenizer. A hub model's weights are not downloaded."""
    folder = locate(name, weights=False)
    checkpoint = find_checkpoint(folder)
    if checkpoint:
        return checkpoint / manifest.SOURCE
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(
            f"{folder} holds a PEFT adapter ({ADAPTER_CONFIG}), and not only a model. To continue it, name it as "
            "model.adapter, and its base model as model.path. To use it as a whole model, merge it with PEFT's "
            "`merge_and_unload()`. To leave it out, move its files to another folder."
        )
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} has no config.json or {manifest.NAME}. Name a model's folder or a checkpoint.")
    return folder


def locate_weights(name: str) -> Path:
    """Return a model's folder. A hub model's weights are downloaded only once its config has been accepted."""
    if is_hub_id(name):
        HFModelConfig.read(locate_config(name))  # It raises for a model that we cannot load.
    return locate(name)


def open_model(name: str) -> HFCheckpoint:
    """Open a Hugging Face folder or hub id, or one of our checkpoints with its adapters merged in."""
    folder = locate_weights(name)
    checkpoint = find_checkpoint(folder)
    if checkpoint:
        return Checkpoint(checkpoint).merged_model()
    return HFCheckpoint(locate_config(str(folder)), SafetensorsFolder(folder))
