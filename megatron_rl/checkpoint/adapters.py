"""Export a LoRA checkpoint, either as merged weights or as an adapter that PEFT loads."""

import json
import re
import threading
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from model_bridges import slices
from model_bridges.hf.checkpoint import ADAPTER_CONFIG, HFCheckpoint
from model_bridges.hf.lora import Lora, adapter_names
from model_bridges.hf.separate_experts import piece_in_fused, region_in_fused
from model_bridges.hf.tensor_files import DTYPES, INDEX, Reader, TensorSpec, write_safetensors
from model_bridges.mapping import is_experts, source_shapes
from model_bridges.slices import TensorSlice

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_LANGUAGE_MODEL_PREFIX = "model.language_model."


class MergedTensors:
    """The tensors of a base model with its LoRA adapters merged in. Each slice is computed when it is read."""

    def __init__(self, base: HFCheckpoint, lora: Lora, read_adapter: Reader) -> None:
        self.specs = base.stored.specs
        self._base = base
        self._lora = lora
        self._read_adapter = read_adapter
        self._adapter_shapes = source_shapes(lora.table(base.table))
        self._merging = threading.Lock()
        """A merge takes several times the memory of its region, and uses all cores. So threads merge in turn."""

    def read(self, name: str, region: TensorSlice) -> Tensor:
        """Return a region of a tensor, in the shape of that region."""
        spec = self.specs[name]
        base_values = self._base.stored.read(name, region)
        # The base model may store each expert separately, but the adapters belong to the tensor of all experts.
        expert = piece_in_fused(name, spec.shape)
        if expert:
            name = expert.name
            region = region_in_fused(expert, region)

        a_name, b_name = adapter_names(name)
        if a_name not in self._adapter_shapes:
            return base_values
        a_region, b_region = self._lora.adapter_regions(region)
        lora_a = self._read_adapter(a_name, a_region)
        lora_b = self._read_adapter(b_name, b_region)
        with self._merging:
            merged = self._lora.merge(name, region, base_values, lora_a, lora_b, DTYPES[spec.dtype])
        return merged.view(base_values.shape)


def write_peft(folder: Path, base: HFCheckpoint, lora: Lora, read_adapter: Reader, *, base_name: str) -> None:
    """Write the adapter's weights and config in PEFT's format.

    Its layers are named as in the transformers class that the base model's config selects. `base_name` is the path or
    hub id from which PEFT will load the base model.
    """
    shapes = source_shapes(lora.table(base.table))
    vision_class = _vision_language_class(base)

    def name_in_transformers(name: str) -> str:
        return name if vision_class else name.replace(_LANGUAGE_MODEL_PREFIX, "model.")

    names_by_peft_name = {
        _peft_name(name_in_transformers(name), wrapped_twice=_is_wrapped_twice(name, shapes)): name for name in shapes
    }

    def read_whole(peft_name: str) -> Tensor:
        name = names_by_peft_name[peft_name]
        tensor = read_adapter(name, slices.whole(shapes[name]))
        if not is_experts(name):
            return tensor
        if name.endswith("A"):
            return tensor.flatten(0, 1)  # [experts, rank, in] -> [experts * rank, in]
        return tensor.permute(1, 2, 0).flatten(1)  # [experts, out, rank] -> [out, rank * experts]

    def read(peft_name: str, region: TensorSlice) -> Tensor:
        return read_whole(peft_name)[slices.slices(region)]

    specs = {name: TensorSpec(tuple(read_whole(name).shape), "F32", ADAPTER_WEIGHTS) for name in names_by_peft_name}
    write_safetensors(folder, specs, read)
    (folder / INDEX).unlink()  # An adapter is one file, without an index.

    adapter_paths = [name_in_transformers(name) for name in shapes]
    config = _peft_config(lora, adapter_paths, base_name=base_name, vision_class=vision_class)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def loading_code(base: HFCheckpoint, adapter: str) -> str:
    """Return the Python lines that load the adapter at this path, with its base model."""
    loader = "AutoPeftModel" if _vision_language_class(base) else "AutoPeftModelForCausalLM"
    return f"from peft import {loader}\nmodel = {loader}.from_pretrained({adapter!r})"


def _peft_config(
    lora: Lora, adapter_paths: Iterable[str], *, base_name: str, vision_class: str | None
) -> dict[str, Any]:
    """Return the content of adapter_config.json. An adapter's path is its layer's, with `.lora_A` or `.lora_B`."""
    # The targets are whole paths, so that they match no layer of the vision encoder. In a model of another class they
    # match nothing, and PEFT then raises.
    targets = sorted({re.sub(r"\.lora_[AB]$", "", path) for path in adapter_paths})
    # The task CAUSAL_LM would select the text-only class, whose layers have other names.
    auto_mapping = {"base_model_class": vision_class, "parent_library": "transformers"}
    return {
        "peft_type": "LORA",
        "task_type": None if vision_class else "CAUSAL_LM",
        "auto_mapping": auto_mapping if vision_class else None,
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": [name for name in targets if not is_experts(name)],
        "target_parameters": [name for name in targets if is_experts(name)] or None,
    }


def _vision_language_class(base: HFCheckpoint) -> str | None:
    """Return the name of the model's class in transformers if it is a vision-language model, and otherwise None."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    has_nested_text_config = base.config.get_text_config() is not base.config
    if has_nested_text_config and any(name.startswith(_LANGUAGE_MODEL_PREFIX) for name in base.shapes):
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[base.config.model_type]
    return None


def _is_wrapped_twice(name: str, all_names: Collection[str]) -> bool:
    """Return whether this is an adapter of the experts' `gate_up_proj`, and their `down_proj` has one too."""
    return ".experts.gate_up_proj." in name and name.replace("gate_up_proj", "down_proj") in all_names


def _peft_name(name: str, *, wrapped_twice: bool) -> str:
    """Return the name of an adapter's tensor in PEFT's file."""
    # PEFT wraps the experts' module once for each adapted parameter, and its names do not say for which.
    wrapper = "experts.base_layer." if wrapped_twice else "experts."
    name = re.sub(r"\bexperts\.(gate_up|down)_proj\.", wrapper, name)
    return f"base_model.model.{name}.weight"
