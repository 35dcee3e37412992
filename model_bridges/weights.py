"""`Weights` gives a model's current weights under their Hugging Face names, from a sharded model or from files."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from model_bridges import slices
from model_bridges.checksums import checksums
from model_bridges.hf.lora import Lora, adapter_names
from model_bridges.hf.tensor_files import CHUNK
from model_bridges.mapping import is_experts
from model_bridges.runtime import distributed
from model_bridges.slices import TensorSlice

if TYPE_CHECKING:  # Evaluation and the engines use this module without Megatron.
    from model_bridges.hf.checkpoint import HFCheckpoint
    from model_bridges.model.sharded import ShardedModel

ALIGNMENT = 256


@dataclass(frozen=True)
class Entry:
    """The place of a whole tensor, or of a run of its experts, in a buffer of bytes."""

    name: str
    box: TensorSlice
    dtype: torch.dtype
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.ceil(slices.volume(self.box) * self.dtype.itemsize / ALIGNMENT) * ALIGNMENT

    def view(self, buffer: Tensor) -> Tensor:
        return (
            buffer[self.offset : self.end].view(self.dtype)[: slices.volume(self.box)].view(slices.shape_of(self.box))
        )


class Weights(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def dtype(self, name: str) -> torch.dtype: ...

    def fill(self, buffer: Tensor, entries: Sequence[Entry]) -> list[int]:
        """Write the entries, all of experts or none, and return their checksums. All ranks call this together."""


class StoredWeights:
    def __init__(self, source: HFCheckpoint, dtype: torch.dtype) -> None:
        self.shapes, self._source, self._dtype = source.shapes, source, dtype

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32 if len(self.shapes[name]) == 1 else self._dtype

    def fill(self, buffer: Tensor, entries: Sequence[Entry]) -> list[int]:
        for entry in entries:
            for box in slices.cut(entry.box, CHUNK):
                entry.view(buffer)[slices.within(box, entry.box)].copy_(self._source.tensors.read(entry.name, box))
        return _checksums_in(buffer, entries)


class ShardedWeights:
    """The weights of a sharded model, gathered from its ranks. LoRA adapters are not merged in."""

    def __init__(self, model: ShardedModel) -> None:
        self.shapes, self._groups = model.source.shapes, model.groups
        self._parts: dict[str, list[tuple[TensorSlice, Tensor]]] = {}
        for shard in model.shards:
            if shard.primary:
                for name, box, view in shard.views(shard.parameter.detach().view(-1)):
                    self._parts.setdefault(name, []).append((box, view))
        local_dtypes = {name: parts[0][1].dtype for name, parts in self._parts.items()}
        self._dtypes = {name: dtype for known in distributed.gather(local_dtypes) for name, dtype in known.items()}

    def dtype(self, name: str) -> torch.dtype:
        return self._dtypes[name]

    def fill(self, buffer: Tensor, entries: Sequence[Entry]) -> list[int]:
        local_parts = self._gather(buffer, entries)
        # From the shards, so that a fault in gathering them shows too.
        values = iter(checksums(part for parts in local_parts for part in parts))
        sums = [sum(itertools.islice(values, len(parts))) for parts in local_parts]
        if (group := self._group(entries)).size() == 1:
            return sums
        dist.all_reduce(summed := torch.tensor(sums, device=buffer.device), group=group)
        return summed.tolist()

    def _gather(self, buffer: Tensor, entries: Sequence[Entry]) -> list[list[tuple[TensorSlice, Tensor]]]:
        """Fill `buffer` from all ranks' shards, and return the parts of each entry that came from this rank."""
        group, used = self._group(entries), buffer[: entries[-1].end]
        if group.size() > 1:
            used.zero_()
        local_parts: list[list[tuple[TensorSlice, Tensor]]] = [[] for _ in entries]
        for entry, parts in zip(entries, local_parts, strict=True):
            for box, part in self._parts.get(entry.name, ()):
                if common := slices.overlap(box, entry.box):
                    parts.append((common, values := part[slices.within(common, box)]))
                    entry.view(buffer)[slices.within(common, entry.box)].copy_(values)
        if group.size() > 1:
            # Each byte has one writer, so the sum is a gather that suits any layout.
            dist.all_reduce(used.view(torch.int32), group=group)
        return local_parts

    def _group(self, entries: Sequence[Entry]) -> dist.ProcessGroup:
        return self._groups.tp_ep_pp if is_experts(entries[0].name) else self._groups.mp


class MergedWeights(ShardedWeights):
    """A sharded model's weights with the LoRA adapters merged in, so that an engine runs at the plain model's speed."""

    def __init__(self, model: ShardedModel, lora: Lora) -> None:
        super().__init__(model)
        self._lora = lora

    def fill(self, buffer: Tensor, entries: Sequence[Entry]) -> list[int]:
        self._gather(buffer, entries)
        adapted = [entry for entry in entries if adapter_names(entry.name)[0] in self._dtypes]
        adapters: list[Entry] = []
        for entry in adapted:
            for name, box in zip(adapter_names(entry.name), self._lora.adapter_boxes(entry.box), strict=True):
                adapters.append(Entry(name, box, self.dtype(name), adapters[-1].end if adapters else 0))
        if adapters:
            self._gather(gathered := buffer.new_empty(adapters[-1].end), adapters)
        for entry, a, b in zip(adapted, adapters[::2], adapters[1::2], strict=True):
            for box in slices.cut(entry.box, CHUNK):
                base, (a_box, b_box) = entry.view(buffer)[slices.within(box, entry.box)], self._lora.adapter_boxes(box)
                factors = a.view(gathered)[slices.within(a_box, a.box)], b.view(gathered)[slices.within(b_box, b.box)]
                base.copy_(self._lora.merge(entry.name, box, base, *factors, base.dtype))
        return _checksums_in(buffer, entries)


def _checksums_in(buffer: Tensor, entries: Sequence[Entry]) -> list[int]:
    return checksums((entry.box, entry.view(buffer)) for entry in entries)
