"""A `PrefixTreeBatch` packs sequences as segments of tokens that continue their parents, so prefixes are shared.

Attention, the convolution and the delta rule all take what a token may see from this one description.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from model_bridges.hf.images import Grid, position_steps
from model_bridges.runtime import distributed


@dataclass(frozen=True)
class Segment:
    length: int
    parent: int | None = None


@dataclass(frozen=True)
class Spans:
    """Consecutive runs of tokens."""

    lengths: list[int]
    host_offsets: torch.Tensor
    offsets: torch.Tensor
    """`[runs + 1]`, int32, on the device."""

    @classmethod
    def of(cls, lengths: list[int]) -> "Spans":
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(lengths, offsets, distributed.upload(offsets))


@dataclass(frozen=True)
class Level:
    """The segments at one depth. They are adjacent, and their recurrent states can be computed together."""

    spans: Spans
    parents: torch.Tensor | None
    """`[segments]`: each one's parent, counted within the level above."""


class PrefixTreeBatch:
    def __init__(
        self, tokens: NDArray[np.integer], segments: Sequence[Segment], conv_width: int = 1, images: Sequence[Grid] = ()
    ) -> None:
        """The segments lie in `tokens` one after another, sorted by depth. Each image lies within one."""
        self.spans = Spans.of([segment.length for segment in segments])
        starts = self.spans.host_offsets.numpy()
        paths: list[NDArray[np.int64]] = []
        depths: list[int] = []
        for index, segment in enumerate(segments):
            indices = np.arange(starts[index], starts[index + 1])
            paths.append(indices if segment.parent is None else np.concatenate([paths[segment.parent], indices]))
            depths.append(0 if segment.parent is None else depths[segment.parent] + 1)
        assert depths == sorted(depths)
        assert starts[-1] == len(tokens)

        self.tokens = distributed.upload(tokens.astype(np.int64))
        self.images = images
        self.positions = distributed.upload(_positions(paths, self.spans.lengths, images))
        """`[tokens]`, or `[tokens, 3]` where there are images."""
        self.levels = _levels(segments, depths)
        self.context = Spans.of([len(path) for path in paths])
        """What each segment attends to: its ancestors, then itself."""
        self.context_tokens = distributed.upload(np.concatenate(paths)) if depths[-1] else None
        """The tokens of `context`; None where that is all tokens in order."""

        taps = _taps(paths, self.spans.lengths, conv_width)
        self.taps = distributed.upload(taps)
        """`[width, tokens]`: the token `lag` places back along each token's path, or -1."""
        lags, readers = np.nonzero((taps >= 0) & (taps != np.arange(len(tokens)) - np.arange(conv_width)[:, None]))
        self.far_taps = distributed.upload(np.stack([conv_width - 1 - lags, readers, taps[lags, readers]]))
        """`[3, n]`: the filter's column, reader and source of the taps that jump to a segment elsewhere."""

    def __len__(self) -> int:
        return len(self.tokens)

    def in_context(self, x: torch.Tensor) -> torch.Tensor:
        """`[tokens, ...]` -> the rows of `context`."""
        return x if self.context_tokens is None else x.index_select(0, self.context_tokens)


def _positions(paths: list[NDArray[np.int64]], lengths: list[int], images: Sequence[Grid]) -> NDArray[np.int64]:
    if not images:
        return np.concatenate([np.arange(len(path) - n, len(path)) for path, n in zip(paths, lengths, strict=True)])
    steps, offsets = position_steps(sum(lengths), images)
    ends = np.concatenate([steps[path].cumsum()[len(path) - n :] for path, n in zip(paths, lengths, strict=True)])
    return np.ascontiguousarray((ends - steps + offsets).T)


def _levels(segments: Sequence[Segment], depths: list[int]) -> list[Level]:
    levels = []
    for depth in range(depths[-1] + 1):
        members = [segment for segment, its_depth in zip(segments, depths, strict=True) if its_depth == depth]
        parents = None
        if depth:
            parents = distributed.upload(np.array([segment.parent for segment in members]) - depths.index(depth - 1))
        levels.append(Level(Spans.of([segment.length for segment in members]), parents))
    return levels


def _taps(paths: list[NDArray[np.int64]], lengths: list[int], width: int) -> NDArray[np.int32]:
    columns = []
    for path, length in zip(paths, lengths, strict=True):
        reach = np.concatenate([np.full(width - 1, -1), path[-(length + width - 1) :]])
        columns.append(np.stack([reach[len(reach) - length - lag : len(reach) - lag] for lag in range(width)]))
    return np.concatenate(columns, axis=1).astype(np.int32)
