"""This module packs prefix trees of samples into each data-parallel rank's micro-batches."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatron_rl.algorithms.samples import Sample
from megatron_rl.training.prefixes import Tree
from model_bridges.hf.images import Grid
from model_bridges.prefix_tree import Segment

MAX_LOCALITY_COST = 1.005
"""The factor by which the busiest rank's work may grow, so that fewer trajectories leave the replica that has them."""
MAX_TRADE_CANDIDATES = 32
"""The most parts of one rank that are considered for a trade."""
MIN_SPLIT_GAIN = 0.95
"""Trees are split only if that takes the busiest rank's work below this share of what it was."""


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch: prefix trees of tokens, and the predictions that carry a loss.

    The predictions are those of `samples[0]` in order, then those of the next sample.
    """

    tokens: NDArray[np.int32]
    segments: list[Segment]
    """The runs of `tokens`, in order. Each continues from the end of its parent."""
    samples: list[Sample]
    positions: NDArray[np.int64]
    """`[predictions]`: the index in `tokens` whose hidden state makes each prediction."""
    targets: NDArray[np.int64]
    """`[predictions]`: the token that each should predict."""
    routes: NDArray[np.int16] | None
    """`[tokens, this rank's blocks, top_k]`: the experts to replay, or -1."""
    images: list[Grid]
    slots: Sequence[NDArray[np.int64]] = ()
    """With `routes`: for each sample, the index in `tokens` of each of its tokens."""

    def samples_with_routes(self) -> list[Sample]:
        """Return the samples with the routes that `pack` took from them, so that they can be packed again."""
        if self.routes is None:
            return self.samples
        return [
            replace(sample, trajectory=replace(sample.trajectory, routes=self.routes[its_slots]))
            for sample, its_slots in zip(self.samples, self.slots, strict=True)
        ]

    @property
    def context(self) -> float:
        """The tokens on the paths from the roots to all segments' ends, divided by the tokens in the batch."""
        path_lengths: list[int] = []
        for segment in self.segments:
            above = 0 if segment.parent is None else path_lengths[segment.parent]
            path_lengths.append(above + segment.length)
        return sum(path_lengths) / len(self.tokens)


@dataclass(frozen=True, eq=False)
class _Part:
    """Samples that stay on one rank together."""

    work: float
    samples: Sequence[Sample]


def divide(
    trees: Sequence[Tree], ranks: int, work: Callable[[Tree], float], replicas: Sequence[int] = ()
) -> list[list[Sample]]:
    """Return the samples of each of `ranks` data-parallel ranks, with about equal work.

    Trees stay whole unless splitting them lets the slowest rank finish clearly sooner. `replicas` has each global
    rank's data-parallel rank. With it, trees stay where they were sampled if they can.
    """
    tree_work = [work(tree) for tree in trees]
    best_load = math.inf
    best_shares: list[list[_Part]] = []
    for parts_per_rank in (0, 1, 2, 4) if ranks > 1 else (0,):
        parts = []
        for tree, its_work in zip(trees, tree_work, strict=True):
            size = len(tree.samples)
            count = max(1, min(size, math.ceil(its_work / sum(tree_work) * ranks * parts_per_rank)))
            if tree.is_indivisible:
                count = 1
            for index in range(count):
                subtree = tree.part(size * index // count, size * (index + 1) // count)
                parts.append(_Part(work(subtree), subtree.samples))
        load, shares = _largest_first(parts, ranks)
        if load < MIN_SPLIT_GAIN * best_load:
            best_load = load
            best_shares = shares
    shares = _near_owners(best_shares, replicas, max_load=MAX_LOCALITY_COST * best_load) or best_shares
    return [[sample for part in share for sample in part.samples] for share in shares]


def _largest_first(parts: Sequence[_Part], ranks: int) -> tuple[float, list[list[_Part]]]:
    """Give each part, from the largest down, to the rank with the least work. Return the most work, and the shares."""
    loads = [(0.0, rank) for rank in range(ranks)]
    shares: list[list[_Part]] = [[] for _ in range(ranks)]
    for part in sorted(parts, key=lambda part: -part.work):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + part.work, rank))
        shares[rank].append(part)
    return max(load for load, _ in loads), shares


def _near_owners(balanced: list[list[_Part]], replicas: Sequence[int], *, max_load: float) -> list[list[_Part]] | None:
    """Divide the parts again so that few leave the replica that sampled them, or return None if that fails.

    Each part starts on that replica. Then the busiest rank trades with the idlest, until none has over `max_load`.
    """
    shares: list[list[_Part]] = [[] for _ in balanced]
    for part in itertools.chain(*balanced):
        owner_rank = part.samples[0].trajectory.owner_rank
        if not replicas or owner_rank is None:
            return None
        shares[replicas[owner_rank]].append(part)

    loads = np.array([sum(part.work for part in share) for share in shares], dtype=float)
    nothing = _Part(0, ())
    while loads.max() > max_load:
        busy = int(loads.argmax())
        idle = int(loads.argmin())
        gap = loads[busy] - loads[idle]
        # The best trade moves half of the gap.
        trades = itertools.product(_candidates(shares[busy]), [nothing, *_candidates(shares[idle])])
        given, taken = min(trades, key=lambda trade: abs(trade[0].work - trade[1].work - gap / 2))
        if not 0.01 * gap < given.work - taken.work < 0.99 * gap:
            return None
        for part, source, target in ((given, busy, idle), (taken, idle, busy)):
            if part is not nothing:
                shares[source].remove(part)
                shares[target].append(part)
                loads[source] -= part.work
                loads[target] += part.work
    return shares


def _candidates(share: list[_Part]) -> list[_Part]:
    return share[:: 1 + len(share) // MAX_TRADE_CANDIDATES]


def fill(trees: Sequence[Tree], budget: int, overhead: int = 0) -> list[list[Tree]]:
    """Return the trees of each micro-batch, with at most `budget` tokens unless one sample or unit has more.

    `overhead` is what a micro-batch costs, in tokens. With one, trees may be cut so that fewer micro-batches do.
    """

    def cost(batches: list[list[Tree]]) -> int:
        return sum(overhead + sum(tree.tokens for tree in batch) for batch in batches)

    cuts = (1, 2, 4) if overhead else (1,)
    return min((_first_fit(trees, budget, largest_part=budget // cut) for cut in cuts), key=cost)


def _first_fit(trees: Sequence[Tree], budget: int, *, largest_part: int) -> list[list[Tree]]:
    """Cut the trees into parts, and put each part, from the largest down, into the first micro-batch with room."""
    parts = [(part.tokens, part) for tree in trees for part in tree.within(largest_part)]
    batches: list[list[Tree]] = []
    room: list[int] = []
    for size, part in sorted(parts, key=lambda sized: -sized[0]):
        index = next((index for index, left in enumerate(room) if left >= size), len(room))
        if index == len(room):
            batches.append([])
            room.append(budget)
        batches[index].append(part)
        room[index] -= size
    return batches


def pack(trees: Sequence[Tree], multiple: int, replay_routes: bool = False) -> PackedBatch:
    """Lay the trees out as one micro-batch, whose length is a multiple of `multiple` and never 0."""
    samples = [sample for tree in trees for sample in tree.samples]
    padding = -sum(tree.tokens for tree in trees) % multiple if trees else multiple
    tokens, segments, slots = _lay_out(trees, padding)

    # The hidden state of one token predicts the next.
    positions = [np.empty(0, dtype=np.int64)]
    targets: list[NDArray[np.integer]] = [np.empty(0, dtype=np.int64)]
    grids = {}
    for sample, its_slots in zip(samples, slots, strict=True):
        trajectory = sample.trajectory
        is_predicted = trajectory.loss_mask[1:]
        positions.append(its_slots[:-1][is_predicted])
        targets.append(trajectory.token_ids[1:][is_predicted])
        for image in trajectory.images:
            start = int(its_slots[image.start])
            grids[start] = Grid(start, image.rows, image.columns, image.pixels)

    routes = _routes(samples, slots, len(tokens)) if replay_routes else None
    if routes is not None:
        # The batch has its own copy, so the samples' routes can be freed.
        samples = [replace(sample, trajectory=replace(sample.trajectory, routes=None)) for sample in samples]
    return PackedBatch(
        tokens=tokens,
        segments=segments,
        samples=samples,
        positions=np.concatenate(positions),
        targets=np.concatenate(targets),
        routes=routes,
        images=list(grids.values()),
        slots=() if routes is None else slots,
    )


def prediction_rows(samples: Sequence[Sample], *, among: Sequence[Sample]) -> NDArray[np.int64]:
    """Return the indices of the predictions of `samples`, among those of all samples in a micro-batch."""
    rows_by_id = {}
    start = 0
    for sample in among:
        stop = start + sample.trajectory.sampled_tokens
        rows_by_id[id(sample)] = np.arange(start, stop)
        start = stop
    return np.concatenate([np.zeros(0, np.int64), *(rows_by_id[id(sample)] for sample in samples)])


def _lay_out(trees: Sequence[Tree], padding: int) -> tuple[NDArray[np.int32], list[Segment], list[NDArray[np.int64]]]:
    """Lay the trees out level by level, after a segment of `padding` tokens.

    Return the tokens, their segments, and for each sample the slot in the batch of each of its tokens.
    """
    shared = [count for tree in trees for count in tree.shared]
    ids = [sample.trajectory.token_ids for tree in trees for sample in tree.samples]
    slots = [np.empty(len(tokens), dtype=np.int64) for tokens in ids]
    runs = [np.zeros(padding, dtype=np.int32)]
    segments = [Segment(padding)] if padding else []
    length = padding

    roots = [index for index, count in enumerate(shared) if count == 0]
    # Each entry is a range of samples, how many of their tokens are laid out, and the segment in which those end.
    pending: deque[tuple[int, int, int, int | None]] = deque()
    pending.extend((start, stop, 0, None) for start, stop in itertools.pairwise([*roots, len(shared)]))
    while pending:
        start, stop, done, parent = pending.popleft()
        # The segment ends at the first token at which one of the samples branches off.
        branching = [index for index in range(start + 1, stop) if shared[index] < len(ids[index])]
        end = min((shared[index] for index in branching), default=len(ids[start]))
        for its_slots in slots[start:stop]:
            # A sample that is a prefix of the others may end inside the segment.
            its_slots[done:end] = np.arange(length, length + len(its_slots[done:end]))
        if branching:
            bounds = [start, *(index for index in branching if shared[index] == end), stop]
            pending.extend((first, last, end, len(segments)) for first, last in itertools.pairwise(bounds))
        segments.append(Segment(end - done, parent))
        runs.append(ids[start][done:end])
        length += end - done
    return np.concatenate(runs), segments, slots


def _routes(samples: list[Sample], slots: list[NDArray[np.int64]], length: int) -> NDArray[np.int16] | None:
    """Return the batch's expert routes. A shared token takes the route of one sample in which the engine read it."""
    routes = None
    for sample, its_slots in zip(samples, slots, strict=True):
        reported = sample.trajectory.routes
        if reported is None:
            continue
        if routes is None:
            routes = np.full((length, *reported.shape[1:]), -1, dtype=np.int16)
        is_known = reported[:, 0, 0] >= 0
        routes[its_slots[is_known]] = reported[is_known]
    return routes
