"""A model's current weights as whole Hugging Face tensors, from a sharded model or from files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from model_bridges import boxes, world
from model_bridges.tensor_files import CHUNK

if TYPE_CHECKING:  # Evaluation and the engines use this module without Megatron.
    from model_bridges.pretrained import Pretrained
    from model_bridges.sharded import ShardedModel

MODULUS = 1 << 32


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Of each, the sum of its squared bf16 bit patterns. A tensor's is the sum of its parts', however it is cut."""
    sums = []
    for tensor in tensors:
        parts = tensor.detach().split(max(1, 4 * CHUNK * len(tensor) // max(1, tensor.numel())))
        sums.append(sum(x.bfloat16().view(torch.int16).int().square_().sum(dtype=torch.int32) for x in parts))
    return [value % MODULUS for value in torch.stack(sums).tolist()] if sums else []  # type: ignore[arg-type]


class Weights(Protocol):
    shapes: Mapping[str, tuple[int, ...]]

    def fill(self, bucket: Tensor, views: Mapping[str, Tensor]) -> None:
        """Write the named tensors into their views of `bucket`, a vector of bytes. All ranks call this together."""

    def checksums(self) -> dict[str, int]:
        """All ranks call this together, after the last `fill`."""

    def dtype(self, name: str) -> torch.dtype: ...


class ShardedWeights:
    def __init__(self, model: ShardedModel) -> None:
        self.shapes, self._model = model.source.shapes, model
        self._parts: dict[str, list[tuple[boxes.Box, Tensor]]] = {}
        for shard in model.shards:
            if shard.primary:
                for name, box, view in shard.views(shard.parameter.detach().view(-1)):
                    self._parts.setdefault(name, []).append((box, view))
        own = {name: parts[0][1].dtype for name, parts in self._parts.items()}
        self._dtypes = {name: dtype for known in world.gather(own) for name, dtype in known.items()}

    def dtype(self, name: str) -> torch.dtype:
        return self._dtypes[name]

    def fill(self, bucket: Tensor, views: Mapping[str, Tensor]) -> None:
        group = self._model.groups.mp
        if group.size() > 1:
            bucket.zero_()
        for name, whole in views.items():
            for box, part in self._parts.get(name, ()):
                whole[boxes.slices(box)].copy_(part)
        if group.size() > 1:
            # Each byte has one writer, so the sum is a gather that suits any layout.
            dist.all_reduce(bucket.view(torch.int32), group=group)

    def checksums(self) -> dict[str, int]:
        """From the shards, so that a fault in gathering them shows too."""
        totals = dict.fromkeys(self.shapes, 0)
        parts = [(name, part) for name, held in self._parts.items() for _, part in held]
        for (name, _), value in zip(parts, checksums(part for _, part in parts), strict=True):
            totals[name] += value
        summed = torch.tensor(list(totals.values()), device=world.device())
        dist.all_reduce(summed, group=self._model.groups.mp)
        return dict(zip(totals, (summed % MODULUS).tolist(), strict=True))


class StoredWeights:
    def __init__(self, source: Pretrained, dtype: torch.dtype) -> None:
        self.shapes, self._source, self._dtype = source.shapes, source, dtype
        self._checksums: dict[str, int] = {}

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32 if len(self.shapes[name]) == 1 else self._dtype

    def fill(self, bucket: Tensor, views: Mapping[str, Tensor]) -> None:
        for name, whole in views.items():
            for box in boxes.cut(boxes.whole(whole.shape), CHUNK):
                whole[boxes.slices(box)].copy_(self._source.tensors.read(name, box))
        self._checksums.update(zip(views, checksums(views.values()), strict=True))

    def checksums(self) -> dict[str, int]:
        return self._checksums
