"""This module exports a LoRA checkpoint as merged weights, or as a folder that PEFT loads."""

import json
import re
from pathlib import Path

from torch import Tensor

from model_bridges import slices
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.lora import Lora, adapter_names
from model_bridges.hf.separate_experts import box_in_fused, place_in_fused
from model_bridges.hf.tensor_files import DTYPES, INDEX, Reader, TensorSpec, write_safetensors
from model_bridges.mapping import is_experts, source_shapes
from model_bridges.slices import TensorSlice

WEIGHTS = "adapter_model.safetensors"


class Merged:
    def __init__(self, base: HFCheckpoint, lora: Lora, read_adapter: Reader) -> None:
        self.specs, self._base, self._lora, self._read_adapter = base.stored.specs, base, lora, read_adapter
        self._adapters = source_shapes(lora.table(base.table))

    def read(self, name: str, box: TensorSlice) -> Tensor:
        values, spec = self._base.stored.read(name, box), self.specs[name]
        if piece := place_in_fused(name, spec.shape):
            name, box = piece.name, box_in_fused(piece, box)
        if adapter_names(name)[0] not in self._adapters:
            return values
        a, b = map(self._read_adapter, adapter_names(name), self._lora.adapter_boxes(box))
        return self._lora.merge(name, box, values, a, b, DTYPES[spec.dtype]).view(values.shape)


def write_peft(folder: Path, base: HFCheckpoint, lora: Lora, read_adapter: Reader, base_name: str) -> None:
    shapes = source_shapes(lora.table(base.table))
    our_names = {_peft_name(name): name for name in shapes}

    def whole(name: str) -> Tensor:
        tensor = read_adapter(name, slices.whole(shapes[name]))
        if not is_experts(name):
            return tensor
        # PEFT stacks the experts' A, and interleaves their B.
        return tensor.flatten(0, 1) if name.endswith("A") else tensor.permute(1, 2, 0).flatten(1)

    specs = {name: TensorSpec(tuple(whole(adapter).shape), "F32", WEIGHTS) for name, adapter in our_names.items()}
    write_safetensors(folder, specs, lambda name, box: whole(our_names[name])[slices.slices(box)])
    (folder / INDEX).unlink()
    # By the path inside a block, which the vision encoder's layers do not share.
    targets = sorted({re.sub(r".*\.layers\.\d+\.|\.lora_[AB]$", "", name) for name in shapes})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": [name for name in targets if not is_experts(name)],
        "target_parameters": [name for name in targets if is_experts(name)] or None,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _peft_name(name: str) -> str:
    """PEFT wraps the experts' module once for each of its two parameters."""
    name = name.replace("experts.gate_up_proj.", "experts.base_layer.").replace("experts.down_proj.", "experts.")
    return f"base_model.model.{name}.weight"
