"""Weight tables are made of these rules, which say how a Megatron tensor is built from Hugging Face's and sharded.

A rule yields the `Piece`s that a rank holds. Loading, checkpoints, export and weight sync all work from those.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from model_bridges import slices
from model_bridges.slices import TensorSlice

MTP_PREFIX = "mtp."


@dataclass(frozen=True)
class Source:
    """A Hugging Face tensor, or a run of its rows."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None

    def split(self, *sizes: int) -> list["Source"]:
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [replace(self, rows=range(start, start + size)) for start, size in zip(starts, sizes, strict=True)]

    @property
    def box(self) -> TensorSlice:
        box = slices.whole(self.shape)
        return box if self.rows is None else slices.with_side(box, 0, self.rows)


@dataclass(frozen=True)
class Piece:
    """A slice of a Hugging Face tensor and its place in a parameter: `parameter[local]` is `tensors[name][box]`."""

    name: str
    box: TensorSlice
    local: TensorSlice


@dataclass(frozen=True)
class Rule:
    """One row of a weight table: a Megatron parameter, and the Hugging Face tensors that it stacks."""

    parameter: str
    sources: tuple[Source, ...]
    dim: ClassVar[int | None] = None
    """The dimension that is cut over ranks."""
    duplicate: ClassVar[bool] = False
    """Another rule covers the same sources, so this one is only ever loaded."""

    @classmethod
    def of(cls, parameter: str, *sources: Source) -> Self:
        return cls(parameter, sources)

    def pieces(self, rank: int, ranks: int) -> Iterator[Piece]:
        """The pieces that `rank` holds: its share of each source, stacked. The last share may come up short."""
        dim, filled = self.dim or 0, 0
        if self.dim is None:
            rank, ranks = 0, 1
        for source in self.sources:
            size = -(-len(source.box[dim]) // ranks)
            share = source.box[dim][rank * size : (rank + 1) * size]
            if share:
                box = slices.with_side(source.box, dim, share)
                local = slices.with_side(slices.whole(slices.shape_of(box)), dim, range(filled, filled + len(share)))
                yield Piece(source.name, box, local)
            filled += size

    def under(self, parameter_prefix: str, source_prefix: str) -> Self:
        sources = tuple(replace(source, name=source_prefix + source.name) for source in self.sources)
        return replace(self, parameter=parameter_prefix + self.parameter, sources=sources)


class Replicated(Rule):
    """A parameter that every rank holds whole."""


class ColumnParallel(Rule):
    dim = 0


class RowParallel(Rule):
    dim = 1


class ExpertParallel(Rule):
    """An MoE parameter `[experts, ...]`, cut over expert-parallel ranks and not over tensor-parallel ones."""

    dim = 0


class TiedCopy(ColumnParallel):
    """The last pipeline stage's copy of a tied embedding."""

    duplicate = True


def is_experts(name: str) -> bool:
    return ".experts." in name


def is_mtp(name: str) -> bool:
    return name.startswith(MTP_PREFIX)


def source_shapes(table: Iterable[Rule]) -> dict[str, tuple[int, ...]]:
    return {source.name: source.shape for rule in table for source in rule.sources}
