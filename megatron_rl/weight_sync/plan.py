"""This module plans who sends which slice of the weights to whom. It needs no weights and no other rank.

A rank that feeds an engine's worker gets just the slices that the worker holds. Each comes from the rank itself if it
owns it, or else from an owner on its node. Only otherwise does it cross nodes, once, to a rank that hands it on.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from megatron_rl.weight_sync import buckets
from megatron_rl.weight_sync.check import Held, bare_name
from model_bridges import slices
from model_bridges.slices import TensorSlice
from model_bridges.weights import Entry

type Feed = tuple[Held | None, Sequence[int]]
"""What one of an engine's workers holds, and the ranks that each feed such a worker."""


@dataclass(frozen=True, slots=True)
class Move:
    """A slice on its way to or from `peer`, with the entry that holds it in this rank's buffer, if one does."""

    box: TensorSlice
    peer: int
    entry: Entry | None


@dataclass(frozen=True, slots=True)
class Read:
    """A slice that this rank owns, and where its parts go. One of its owners takes its checksum."""

    name: str
    box: TensorSlice
    moves: list[Move]
    takes_checksum: bool


@dataclass
class Round:
    """One rank's work for one bucket. Two ranks list what passes between them in the same order."""

    bucket: list[Entry]
    size: int
    """The bytes that it fills in this rank's buffer."""
    reads: list[Read] = field(default_factory=list)
    from_owners: list[Move] = field(default_factory=list)
    handed_on: list[Move] = field(default_factory=list)
    handed_to_it: list[Move] = field(default_factory=list)


class SyncPlan:
    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        dtype: Callable[[str], torch.dtype],
        parts: Sequence[Mapping[str, Sequence[TensorSlice]]],
        feeds: Sequence[Feed],
        ranks_per_node: int,
    ) -> None:
        """`parts` has what each rank owns. Only the tensors in `shapes` are sent."""
        self._feeds, self._ranks_per_node = feeds, ranks_per_node
        self._by_node = functools.cache(self._group_by_node)
        self._places = functools.cache(lambda ranks: {node: place for place, node in enumerate(self._by_node(ranks))})
        owners: dict[str, dict[TensorSlice, tuple[int, ...]]] = {name: {} for name in shapes}
        for rank, own in enumerate(parts):
            for name in own.keys() & shapes.keys():
                owners[name] |= {box: (*owners[name].get(box, ()), rank) for box in own[name]}
        self.buckets = buckets.divide(shapes, dtype, owners, len(feeds))
        self._owners = {name: self._by_row(own) for name, own in owners.items()}
        self._wanted = {name: self._wanted_slices(name, shape) for name, shape in shapes.items()}

    def rounds(self, rank: int) -> list[Round]:
        held = next((held for held, ranks in self._feeds if rank in ranks), {})
        turns, rounds = itertools.count(), []
        for bucket in self.buckets:
            shares = buckets.share(bucket, held)
            rounds.append(Round(bucket, max((own[-1].end for own in shares if own), default=0)))
            for entry, own in zip(bucket, shares, strict=True):
                for part, owners in self._parts(entry):
                    self._add(rounds[-1], rank, entry.name, part, owners, own, next(turns))
        return rounds

    def _add(
        self, work: Round, rank: int, name: str, part: TensorSlice, owners: tuple[int, ...], own: list[Entry], turn: int
    ) -> None:
        """The rank's share in moving one slice of the trainer's. `turn` spreads the work over those who could do it."""
        node, moves = rank // self._ranks_per_node, list[Move]()
        for index, (wanted, ranks) in enumerate(self._wanted[name].items()):
            if (rank in owners or rank in ranks) and (box := slices.overlap(part, wanted)):
                entry = next((entry for entry in own if slices.overlap(entry.box, box)), None)
                for target in self._by_node(ranks) if rank in owners else [node]:
                    for sender, receiver in self._routes(owners, ranks, target, turn + index):
                        if sender == rank:
                            (moves if rank in owners else work.handed_on).append(Move(box, receiver, entry))
                        elif receiver == rank:
                            (work.from_owners if sender in owners else work.handed_to_it).append(
                                Move(box, sender, entry)
                            )
        takes_checksum = rank == owners[turn % len(owners)]
        if moves or takes_checksum:
            work.reads.append(Read(name, part, moves, takes_checksum))

    def _routes(self, owners: tuple[int, ...], ranks: tuple[int, ...], node: int, turn: int) -> list[tuple[int, int]]:
        """A sender for each of the `ranks` on one node."""
        receivers = self._by_node(ranks)[node]
        if near := self._by_node(owners).get(node):
            return [(rank if rank in near else near[(turn + rank) % len(near)], rank) for rank in receivers]
        # Where an engine spans nodes, only every second or fourth wants a slice: their numbers would skip owners.
        owner = owners[(turn + self._places(ranks)[node]) % len(owners)]
        first = receivers[turn % len(receivers)]
        return [(owner if rank == first else first, rank) for rank in receivers]

    def _group_by_node(self, ranks: tuple[int, ...]) -> dict[int, list[int]]:
        return {node: list(own) for node, own in itertools.groupby(ranks, lambda rank: rank // self._ranks_per_node)}

    def _wanted_slices(self, name: str, shape: tuple[int, ...]) -> dict[TensorSlice, tuple[int, ...]]:
        wanted: dict[TensorSlice, tuple[int, ...]] = {}
        for held, ranks in self._feeds:
            for box in [slices.whole(shape)] if held is None else held.get(bare_name(name), ()):
                wanted[box] = tuple(sorted((*wanted.get(box, ()), *ranks)))
        return wanted

    @staticmethod
    def _by_row(
        owners: Mapping[TensorSlice, tuple[int, ...]],
    ) -> dict[range, list[tuple[TensorSlice, tuple[int, ...]]]]:
        rows: dict[range, list[tuple[TensorSlice, tuple[int, ...]]]] = {}
        for part, ranks in owners.items():
            rows.setdefault(part[0], []).append((part, ranks))
        return rows

    def _parts(self, entry: Entry) -> Iterator[tuple[TensorSlice, tuple[int, ...]]]:
        for rows, parts in self._owners[entry.name].items():
            if rows.start < entry.box[0].stop and entry.box[0].start < rows.stop:
                yield from ((box, ranks) for part, ranks in parts if (box := slices.overlap(part, entry.box)))
