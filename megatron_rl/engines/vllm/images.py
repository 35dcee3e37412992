"""vLLM gets images as the trainer's own patches at given places. Its processors never see them."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from vllm.inputs import mm_input
from vllm.model_executor.models.qwen3_vl import Qwen3VLProcessingInfo
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from megatron_rl.engines.vllm import versions as vllm_versions
from megatron_rl.engines.vllm import worker as vllm_worker
from megatron_rl.records import PlacedImage
from model_bridges.hf.images import ImageFormat

OPTIONS = {
    "language_model_only": False,
    "limit_mm_per_prompt": {"image": 1 << 16, "video": 0},
    "skip_mm_profiling": True,
    "mm_processor_cache_gb": 0,
    "worker_extension_cls": f"{__name__}.Extension",
    **vllm_versions.image_options(),
}


class Extension(vllm_worker.Extension):
    """Naming it makes each of vLLM's workers import this module."""


def _largest_image(_info: Any, seq_len: int, mm_counts: Any) -> dict[str, int]:
    """vLLM would ask a processor that needs a tokenizer. No image is longer than a sequence."""
    return {"image": seq_len}


Qwen3VLProcessingInfo.get_mm_max_tokens_per_item = _largest_image
vllm_versions.waive_tokenizer()


class ImagePrompts:
    def __init__(self, image_format: ImageFormat, dtype: torch.dtype) -> None:
        self._format, self._dtype = image_format, dtype
        self._items = weakref.WeakValueDictionary[str, Any]()
        """By digest, while a request holds them. vLLM encodes the images of one digest once, too."""

    def __call__(self, tokens: list[int], images: Sequence[PlacedImage]) -> Any:
        places = [PlaceholderRange(image.start, image.stop - image.start) for image in images]
        items = MultiModalKwargsItems({"image": [self._item(image) for image in images]})
        return mm_input(tokens, items, {"image": [image.digest for image in images]}, {"image": places})

    def _item(self, image: PlacedImage) -> Any:
        if (item := self._items.get(image.digest)) is None:
            patches, merge = self._format.patches(torch.tensor(image.pixels)), self._format.shape.merge
            inputs = {
                "pixel_values": patches.to(self._dtype),
                "image_grid_thw": torch.tensor([[1, image.rows * merge, image.columns * merge]]),
            }
            fields = {
                "pixel_values": MultiModalFieldConfig.flat_from_sizes("image", torch.tensor([len(patches)])),
                "image_grid_thw": MultiModalFieldConfig.batched("image", keep_on_cpu=True),
            }
            self._items[image.digest] = item = MultiModalKwargsItems.from_hf_inputs(inputs, fields)["image"][0]
        return item
