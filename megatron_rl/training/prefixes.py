"""This module finds the prefixes that samples have in common, from their tokens and images alone."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron_rl.algorithms.samples import Sample
from megatron_rl.records import PlacedImage

MAX_DEPTH = 6
"""Each level of a tree is another call of the delta rule in every layer."""
FIRST_IMAGE = 1 << 30
"""Images are numbered from here, above every token."""


@dataclass(frozen=True)
class Tree:
    """A prefix tree: samples that start with the same tokens, sorted by their tokens.

    The samples of one `Sample.unit` make one `Tree` even if they start differently. That tree is never cut.
    """

    samples: Sequence[Sample]
    shared: Sequence[int]
    """How many tokens each sample shares with the one before it. That is 0 for the first."""

    @property
    def is_indivisible(self) -> bool:
        return self.samples[0].unit is not None

    @property
    def tokens(self) -> int:
        return sum(sample.trajectory.tokens for sample in self.samples) - sum(self.shared)

    @property
    def images(self) -> list[PlacedImage]:
        """The images that are encoded. An image in a shared prefix counts once."""
        pairs = zip(self.samples, self.shared, strict=True)
        return [image for sample, shared in pairs for image in sample.trajectory.images if image.start >= shared]

    def part(self, start: int, stop: int) -> "Tree":
        """Return the tree of `samples[start:stop]`."""
        return Tree(self.samples[start:stop], [0, *self.shared[start + 1 : stop]])

    def within(self, budget: int) -> Iterator["Tree"]:
        """Yield parts of at most `budget` tokens, or of one sample or unit. Each computes the prefix for itself."""
        if self.is_indivisible:
            yield self
            return
        start = 0
        used = 0
        for index, (sample, shared) in enumerate(zip(self.samples, self.shared, strict=True)):
            length = len(sample.trajectory.token_ids)
            used += length - shared
            if used > budget and index > start and length > shared:
                yield self.part(start, index)
                start = index
                used = length
        yield self.part(start, len(self.samples))


def find_trees(samples: Sequence[Sample], shortest: int | None) -> list[Tree]:
    """Group `samples` into prefix trees.

    A prompt is always shared. Any other prefix is shared if that saves at least `shortest` tokens. With None, nothing
    is shared. The samples of a unit share prefixes only with each other.
    """
    trees = _sorted_trees([sample for sample in samples if sample.unit is None], shortest)
    for members in split_into_units([sample for sample in samples if sample.unit is not None]):
        parts = _sorted_trees(members, shortest)
        ordered = [sample for part in parts for sample in part.samples]
        trees.append(Tree(ordered, [count for part in parts for count in part.shared]))
    return trees


def split_into_units(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Return the smallest sets of samples that must stay together. A sample without a `unit` is one by itself."""
    units: dict[Hashable, list[Sample]] = {}
    for index, sample in enumerate(samples):
        key = index if sample.unit is None else (sample.group, sample.unit)
        units.setdefault(key, []).append(sample)
    return list(units.values())


def _sorted_trees(samples: Sequence[Sample], shortest: int | None) -> list[Tree]:
    if shortest is None or not samples:
        return [Tree([sample], [0]) for sample in samples]
    contents = _contents(samples)
    # The closing byte sorts a sample after those that continue it, so it needs no tokens of its own.
    order = sorted(range(len(samples)), key=lambda index: contents[index].astype(">u4").tobytes() + b"\xff")
    ordered = [samples[index] for index in order]
    common = [0, *(common_length(contents[a], contents[b]) for a, b in itertools.pairwise(order))]
    shared = _worth_sharing(ordered, common, shortest)
    roots = [index for index, count in enumerate(shared) if count == 0]
    return [Tree(ordered[start:stop], shared[start:stop]) for start, stop in itertools.pairwise([*roots, len(ordered)])]


def _worth_sharing(samples: Sequence[Sample], common: Sequence[int], shortest: int) -> list[int]:
    """Return how many tokens each sorted sample shares with the one before, of the `common` ones that it could."""
    shared = list(common)
    # Each entry is a range of samples, the tokens that all of them share, and the depth of the tree there.
    pending = [(0, len(samples), 0, 0)]
    while pending:
        start, stop, prefix, depth = pending.pop()
        branching = [i for i in range(start + 1, stop) if common[i] < len(samples[i].trajectory.token_ids)]
        if not branching:
            continue
        point = min(common[index] for index in branching)
        forks = [index for index in branching if common[index] == point]
        completes_prompt = prefix < samples[start].trajectory.prompt_tokens <= point
        if depth < MAX_DEPTH and (point - prefix >= shortest or completes_prompt):
            prefix = point
            depth += 1
        for fork in forks:
            shared[fork] = prefix
        pending += [(first, last, prefix, depth) for first, last in itertools.pairwise([start, *forks, stop])]
    return shared


def _contents(samples: Sequence[Sample]) -> list[NDArray[np.int32]]:
    """Return each sample's tokens, with a number for each distinct image in place of its placeholders.

    So samples with different images differ, and never branch inside an image.
    """
    digests = sorted({image.digest for sample in samples for image in sample.trajectory.images})
    numbers = {digest: FIRST_IMAGE + index for index, digest in enumerate(digests)}
    contents = []
    for sample in samples:
        trajectory = sample.trajectory
        tokens = trajectory.token_ids.copy() if trajectory.images else trajectory.token_ids
        for image in trajectory.images:
            tokens[image.start : image.stop] = numbers[image.digest]
        contents.append(tokens)
    return contents


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """Return how many tokens two sequences have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
