"""This module checks by checksums that an engine holds each weight in the right place, however it is fused and cut.

Where a tensor belongs is worked out here from shapes, and never asked of the engine's loaders.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from model_bridges import slices
from model_bridges.checksums import MODULUS, checksums
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.mapping import Rule
from model_bridges.slices import TensorSlice

type Parameters = Mapping[str, Tensor]
"""The parameters of one of an engine's ranks, by the engine's own names."""
type Held = dict[str, list[TensorSlice]]
"""The slices of each tensor that one of an engine's ranks holds, by the tensor's bare name."""


@dataclass(frozen=True)
class Section:
    """A part of a Hugging Face tensor that is divided over an engine's ranks on its own."""

    name: str
    region: TensorSlice
    least: int = 1
    """The fewest rows that a rank takes. With more ranks than key-value heads, several hold each head."""


@dataclass(frozen=True)
class SentTensors:
    """The tensors that a sync sends, with what it takes to find them in an engine's parameters."""

    sections: Mapping[str, Sequence[Section]]
    """The sections of each tensor, by its bare name."""
    fused: Mapping[str, Sequence[str]]
    """The family's `EngineLayout.fused`."""

    @classmethod
    def of(cls, model: HFModelConfig, table: Sequence[Rule]) -> Self:
        """Describe the tensors in `table`, which is one of the model's weight tables."""
        layout = model.family.engine_layout
        sections: dict[str, list[Section]] = {}
        for source in (source for rule in table if not rule.duplicate for source in rule.sources):
            name = bare_name(source.name)
            dim, count = layout.sections_of(name)
            least = model.architecture.attention.head_dim if re.search(r"\.[kv]_proj\.", name) else 1
            side = source.region[dim]
            size = len(side) // count
            for start in range(0, len(side), size):
                region = slices.with_range(source.region, dim, side[start : start + size])
                sections.setdefault(name, []).append(Section(name, region, least))
        return cls(sections, layout.fused)

    def sources_of(self, parameter: str) -> list[str]:
        """Return the bare names of the tensors that an engine's parameter stacks."""
        name = source_name(parameter)
        if name in self.sections:
            return [name]
        for word in name.split("."):
            if word in self.fused:
                return [name.replace(word, part) for part in self.fused[word]]
        return [name]


@dataclass
class Holdings:
    """The checksums of what one of an engine's ranks holds, and the parameters that nothing sent explains."""

    sums: dict[tuple[str, TensorSlice], int] = field(default_factory=dict)
    """The checksum of each part of a tensor."""
    unexplained: list[str] = field(default_factory=list)


@functools.cache
def bare_name(name: str) -> str:
    """Return a tensor's name without the wrappers' prefixes, which each library spells in its own way."""
    return re.sub(r"^((model|language_model)\.)+", "", name)


@functools.cache
def source_name(name: str) -> str:
    """Translate the name of an engine's parameter into the bare name of the tensor that it holds."""
    name = re.sub(r"experts\.(routed_experts\.)?w13_weight$", "experts.gate_up_proj", bare_name(name))
    return re.sub(r"experts\.(routed_experts\.)?w2_weight$", "experts.down_proj", name)


def holdings(parameters: Parameters, sent: SentTensors, rank: int = 0, ranks: int = 1) -> Holdings:
    """Take the checksum of each part of a tensor that an engine's rank holds."""
    parts, unexplained = _parts(parameters, sent, rank, ranks)
    sums = checksums((region, values) for (_, region), values in parts.items())
    return Holdings(dict(zip(parts, sums, strict=True)), unexplained)


def held_slices(parameters: Parameters, sent: SentTensors, rank: int, ranks: int) -> Held:
    """Return the slices that an engine's rank holds. Those that touch are joined, so a whole tensor is one slice."""
    held: Held = {}
    parts, _ = _parts(parameters, sent, rank, ranks)
    for name, region in parts:
        regions = held.setdefault(name, [])
        joined = slices.joined(regions[-1], region) if regions else None
        if joined:
            regions[-1] = joined
        else:
            regions.append(region)
    return held


def mismatches(expected: Mapping[str, int], ranks: Sequence[Holdings]) -> list[str]:
    """Name the wrong tensors. The copies of each part must agree, and the parts must add up to the trainer's sum."""
    # For each part of each tensor, the distinct checksums of the ranks that hold it.
    copies: dict[str, dict[TensorSlice, set[int]]] = {}
    for rank in ranks:
        for (name, region), checksum in rank.sums.items():
            copies.setdefault(name, {}).setdefault(region, set()).add(checksum)
    wrong = list(dict.fromkeys(name for rank in ranks for name in rank.unexplained))
    expected = {bare_name(name): checksum for name, checksum in expected.items()}
    for name, parts in copies.items():
        if name not in expected:
            wrong.append(f"{name} (nothing was sent for it)")
            continue
        copies_agree = all(len(sums) == 1 for sums in parts.values())
        total = sum(checksum for sums in parts.values() for checksum in sums)
        if not copies_agree or (total - expected[name]) % MODULUS != 0:
            wrong.append(name)
    wrong += [f"{name} (the engine has no place for it)" for name in expected if name not in copies]
    return wrong


def _parts(
    parameters: Parameters, sent: SentTensors, rank: int, ranks: int
) -> tuple[dict[tuple[str, TensorSlice], Tensor], list[str]]:
    """Return the parts of tensors that the parameters hold, and the parameters that nothing explains."""
    parts: dict[tuple[str, TensorSlice], Tensor] = {}
    unexplained = []
    for full_name, parameter in parameters.items():
        name = source_name(full_name)
        sources = sent.sources_of(full_name)
        if not sent.sections.keys() >= set(sources):
            unexplained.append(f"{name} (nothing was sent for it)")
            continue
        found = _locate(parameter, [section for source in sources for section in sent.sections[source]], rank, ranks)
        if found:
            parts |= found
        else:
            unexplained.append(f"{name} (its shape is {list(parameter.shape)})")
    return parts, unexplained


def _locate(
    parameter: Tensor, stacked: Sequence[Section], rank: int, ranks: int
) -> dict[tuple[str, TensorSlice], Tensor]:
    """Return the parts by the first way of sharding the sections that gives the parameter's shape, if any does."""
    # Sections lie side by side in the dimension in which those of one tensor differ.
    axis = next((dim for dim, side in enumerate(stacked[-1].region) if side.start), 0)
    for parts in _cuts(stacked, rank, ranks, len(parameter)):
        sizes = [len(region[axis]) for region in parts]
        shape = list(slices.shape_of(parts[0]))
        shape[axis] = sum(sizes)
        if list(parameter.shape) == shape:
            views = parameter.split(sizes, axis) if len(sizes) > 1 else [parameter]
            return {(section.name, region): view for section, region, view in zip(stacked, parts, views, strict=True)}
    return {}


def _cuts(stacked: Sequence[Section], rank: int, ranks: int, rows: int) -> Iterator[list[TensorSlice]]:
    """Yield a rank's slice of each section, for each way in which an engine may shard them.

    Those are `rows` rows of a padded vocabulary, no sharding, and sharding in each dimension.
    """
    if re.match(r"(embed_tokens|lm_head)\.", stacked[0].name):
        yield [slices.with_range(stacked[0].region, 0, range(rank * rows, (rank + 1) * rows))]
    yield [section.region for section in stacked]
    for dim in range(len(stacked[0].region)):
        yield [share(section, dim, rank, ranks) for section in stacked]


def share(section: Section, dim: int, rank: int, ranks: int) -> TensorSlice:
    """Return the slice of `section` that `rank` holds if it is sharded in `dim`."""
    side = section.region[dim]
    size = max(section.least, len(side) // ranks)
    # With fewer shards than ranks, neighbouring ranks hold the same one.
    shards = len(side) // size
    shard = rank * shards // ranks
    start = shard * size
    return slices.with_range(section.region, dim, side[start : start + size])
