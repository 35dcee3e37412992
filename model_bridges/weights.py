"""Read a model's current weights by their Hugging Face names, from a sharded model or from files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from model_bridges import slices
from model_bridges.hf.lora import adapter_names
from model_bridges.hf.tensor_files import CHUNK
from model_bridges.runtime import distributed
from model_bridges.slices import TensorSlice

if TYPE_CHECKING:  # Evaluation and the engines use this module without Megatron.
    from model_bridges.hf.checkpoint import HFCheckpoint
    from model_bridges.model.sharded import ShardedModel

ALIGNMENT = 256
"""Entries of a buffer start at multiples of this many bytes."""


@dataclass(frozen=True)
class Entry:
    """Where a region of a tensor is stored in a byte buffer of the weight sync."""

    name: str
    region: TensorSlice
    dtype: torch.dtype
    offset: int
    """The start in the buffer, in bytes."""

    @property
    def end(self) -> int:
        """Return the offset at which the next entry may start."""
        size = slices.volume(self.region) * self.dtype.itemsize
        return self.offset + math.ceil(size / ALIGNMENT) * ALIGNMENT

    def view(self, buffer: Tensor) -> Tensor:
        """Return this entry's part of a uint8 buffer, with the entry's dtype and shape."""
        size = slices.volume(self.region) * self.dtype.itemsize
        return buffer[self.offset : self.offset + size].view(self.dtype).view(slices.shape_of(self.region))


class Weights(Protocol):
    """The weights that a sync sends to the engines."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Return the full shape of every tensor, by name."""

    def dtype(self, name: str) -> torch.dtype:
        """Return the dtype in which `read` returns a tensor."""

    def parts(self) -> dict[str, list[TensorSlice]]:
        """Return the regions that this rank can send. Two ranks' regions are either equal or disjoint."""

    def read(self, name: str, region: TensorSlice) -> Tensor:
        """Return the values in `region` on this rank's device. The region must lie within one of `parts`."""

    def finish_reading(self) -> None:
        """Free what `read` has left on the device. A sync calls this before the engines allocate their cache."""


class StoredWeights:
    """The `Weights` of a checkpoint on disk. Every rank can read all of them."""

    def __init__(self, source: HFCheckpoint, dtype: torch.dtype) -> None:
        self.shapes = source.shapes
        self._source = source
        self._dtype = dtype

    def dtype(self, name: str) -> torch.dtype:
        is_vector = len(self.shapes[name]) == 1
        return torch.float32 if is_vector else self._dtype

    def parts(self) -> dict[str, list[TensorSlice]]:
        return {name: [slices.whole(shape)] for name, shape in self.shapes.items()}

    def read(self, name: str, region: TensorSlice) -> Tensor:
        values = torch.empty(slices.shape_of(region), dtype=self.dtype(name), device=distributed.device())
        for chunk in slices.cut(region, CHUNK):
            values[slices.within(chunk, region)].copy_(self._source.tensors.read(name, chunk))
        return values

    def finish_reading(self) -> None:
        """Do nothing, since no memory was planned to be free."""


class ShardedWeights:
    """The `Weights` of a model in training. The constructor is collective.

    LoRA adapters are merged in as the weights are read, so that an engine runs at the speed of the plain model.
    """

    def __init__(self, model: ShardedModel) -> None:
        self.shapes = model.source.shapes
        self._lora = model.spec.lora
        self._views: dict[str, dict[TensorSlice, Tensor]] = {}
        """Views of this rank's parameters, by Hugging Face name and region."""
        self._parts: dict[str, list[TensorSlice]] = {}
        local_dtypes = {}
        for shard in model.shards:
            for name, region, view in shard.views(self._values(shard.parameter).view(-1)):
                # The first view wins: a rank that holds a tied embedding and its copy reads the embedding.
                self._views.setdefault(name, {}).setdefault(region, view)
                if shard.primary and name in self.shapes:
                    self._parts.setdefault(name, []).append(region)
                    local_dtypes[name] = view.dtype
        self._dtypes: dict[str, torch.dtype] = {}
        for dtypes in distributed.gather(local_dtypes):
            self._dtypes |= dtypes

    def dtype(self, name: str) -> torch.dtype:
        return self._dtypes[name]

    def parts(self) -> dict[str, list[TensorSlice]]:
        return self._parts

    def read(self, name: str, region: TensorSlice) -> Tensor:
        """Return a view of the parameter, or a merged copy if the tensor has a LoRA adapter."""
        base = self._view(name, region)
        a_name, b_name = adapter_names(name)
        if self._lora is None or a_name not in self._views:
            return base
        # Merging needs no communication: a rank's forward pass uses the same parts of the adapters.
        merged = torch.empty_like(base, memory_format=torch.contiguous_format)
        for chunk in slices.cut(region, CHUNK):
            a_region, b_region = self._lora.adapter_regions(chunk)
            a = self._view(a_name, a_region)
            b = self._view(b_name, b_region)
            index = slices.within(chunk, region)
            merged[index] = self._lora.merge(name, chunk, base[index], a, b, base.dtype)
        return merged

    def finish_reading(self) -> None:
        """Do nothing. The trainer uses the memory of the merged copies again."""

    def _values(self, parameter: Tensor) -> Tensor:
        """Return the tensor from which a parameter's values are read."""
        return parameter.detach()

    def _view(self, name: str, region: TensorSlice) -> Tensor:
        """Return a view of the parameter that holds this region of a tensor."""
        views = self._views[name]
        if region in views:
            return views[region]
        for held, view in views.items():
            if slices.overlap(region, held) == region:
                return view[slices.within(region, held)]
        raise KeyError(f"This rank does not hold {region} of {name}.")
