"""The rules of a weight table, which say how each Megatron parameter is built from Hugging Face tensors and sharded.

A weight table is a list of `Rule`s. A rule yields the `Piece`s that one rank holds. Loading, checkpoints, export and
the weight sync all work from those pieces, so each family needs only one table.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from model_bridges import slices
from model_bridges.slices import TensorSlice

MTP_PREFIX = "mtp."
ADDED_HEAD_PREFIXES = ("score.", "heads.")
"""How the tensors of a head that training adds are named. `score` is transformers' name for a classifier's head."""


@dataclass(frozen=True)
class Source:
    """A Hugging Face tensor, or a range of its rows."""

    name: str
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    rows: range | None = None

    def split(self, *sizes: int) -> list["Source"]:
        """Split the rows into sections of these sizes, such as q, k and v, so that each is sharded separately."""
        sections = []
        start = 0
        for size in sizes:
            sections.append(replace(self, rows=range(start, start + size)))
            start += size
        return sections

    @property
    def region(self) -> TensorSlice:
        """Return the region of the tensor that this source covers."""
        whole = slices.whole(self.shape)
        return whole if self.rows is None else slices.with_range(whole, 0, self.rows)


@dataclass(frozen=True)
class Piece:
    """A region of a Hugging Face tensor that a parameter holds: `parameter[local]` is `tensors[name][region]`."""

    name: str
    region: TensorSlice
    local: TensorSlice


@dataclass(frozen=True)
class Rule:
    """One row of a weight table: a Megatron parameter, and the Hugging Face tensors that are concatenated in it.

    The subclass says how the parameter is sharded.
    """

    parameter: str
    sources: tuple[Source, ...]
    dim: ClassVar[int | None] = None
    """The dimension that is sharded over ranks, or None if every rank holds the whole parameter."""
    duplicate: ClassVar[bool] = False
    """Whether another rule covers the same sources. A duplicate is loaded, but never exported or synced."""

    @classmethod
    def of(cls, parameter: str, *sources: Source) -> Self:
        """Return the rule that builds `parameter` from `sources`, in that order."""
        return cls(parameter, sources)

    def pieces(self, rank: int, ranks: int) -> Iterator[Piece]:
        """Yield the pieces that `rank` holds: its shard of each source, one after another.

        If `ranks` does not divide a source, the last shard is shorter and the parameter has padding in its place.
        """
        dim = self.dim
        if dim is None:
            # A replicated parameter is laid out like the only shard of a single rank.
            dim = 0
            rank = 0
            ranks = 1
        offset = 0
        for source in self.sources:
            indices = source.region[dim]
            shard_size = math.ceil(len(indices) / ranks)
            shard = indices[rank * shard_size : (rank + 1) * shard_size]
            if shard:
                region = slices.with_range(source.region, dim, shard)
                at_origin = slices.whole(slices.shape_of(region))
                local = slices.with_range(at_origin, dim, range(offset, offset + len(shard)))
                yield Piece(source.name, region, local)
            offset += shard_size

    def under(self, parameter_prefix: str, source_prefix: str) -> Self:
        """Return this rule with a prefix on the parameter's name, and another on the sources' names."""
        sources = tuple(replace(source, name=source_prefix + source.name) for source in self.sources)
        return replace(self, parameter=parameter_prefix + self.parameter, sources=sources)


class Replicated(Rule):
    """A parameter that every rank holds whole."""


class ColumnParallel(Rule):
    """A parameter `[outputs, ...]` whose outputs are sharded over the tensor-parallel ranks."""

    dim = 0


class RowParallel(Rule):
    """A matrix `[outputs, inputs]` whose inputs are sharded over the tensor-parallel ranks."""

    dim = 1


class ExpertParallel(Rule):
    """A MoE parameter `[experts, ...]`, sharded over the expert-parallel ranks and not the tensor-parallel ones."""

    dim = 0


class TiedCopy(ColumnParallel):
    """The last pipeline stage's copy of a tied embedding."""

    duplicate = True


def is_experts(name: str) -> bool:
    """Return whether a Hugging Face tensor belongs to the routed experts of a MoE layer."""
    return ".experts." in name


def is_mtp(name: str) -> bool:
    """Return whether a Hugging Face tensor belongs to the MTP layer."""
    return name.startswith(MTP_PREFIX)


def is_added_head(name: str) -> bool:
    """Return whether a Hugging Face tensor belongs to a head that training has added. No engine holds those."""
    return name.startswith(ADDED_HEAD_PREFIXES)


def source_shapes(table: Iterable[Rule]) -> dict[str, tuple[int, ...]]:
    """Return the shape of every Hugging Face tensor that a weight table reads, by name."""
    return {source.name: source.shape for rule in table for source in rule.sources}
