"""This rank's part of a pretrained model, with each parameter tied to the Hugging Face tensors that it comes from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from model_bridges import boxes
from model_bridges.boxes import Box
from model_bridges.layout import Layout
from model_bridges.mapping import Piece
from model_bridges.model import build_stages
from model_bridges.pretrained import Pretrained
from model_bridges.tensor_files import CHUNK

type Reader = Callable[[str, Box], Tensor]


@dataclass(frozen=True)
class Shard:
    parameter: nn.Parameter
    pieces: list[Piece]
    primary: bool
    """Of the ranks that together hold one copy of the model, this is the one that speaks for these pieces."""

    def views(self, flat: Tensor, start: int = 0) -> Iterator[tuple[str, Box, Tensor]]:
        """The parts of Hugging Face tensors in `flat`, which stands for the parameter's elements from `start` on.

        The distributed optimizer cuts each parameter at an arbitrary element, not between rows.
        """
        used = 0
        for run in boxes.from_flat(self.parameter.shape, start, start + len(flat)):
            block = flat[used : used + boxes.volume(run)].view(boxes.shape_of(run))
            used += boxes.volume(run)
            for piece in self.pieces:
                if common := boxes.overlap(run, piece.local):
                    box = boxes.carry(common, piece.local, piece.box)
                    yield piece.name, box, block[boxes.within(common, run)].view(boxes.shape_of(box))

    def fill(self, flat: Tensor, read: Reader, start: int = 0) -> None:
        # Padding belongs to no piece.
        flat.zero_()
        for name, box, view in self.views(flat, start):
            for part in boxes.cut(box, CHUNK):
                view[boxes.within(part, box)].copy_(read(name, part))


class ShardedModel:
    def __init__(self, source: Pretrained, layout: Layout, dtype: torch.dtype) -> None:
        """Build this rank's stages and read only their shards. The ranks must be arranged for the layout."""
        self.source, self.layout, self.dtype = source, layout, dtype
        self.architecture = source.architecture
        self.stages = build_stages(source.architecture, layout, dtype)
        self.groups, self.kernels = self.stages[0].build.groups, self.stages[0].build.kernels
        rules, tp = {rule.parameter: rule for rule in source.table}, self.groups.tp
        self.shards: list[Shard] = []
        for stage in self.stages:
            for name, parameter in stage.global_parameters():
                rule = rules[name]
                primary = not rule.duplicate and (rule.dim is not None or tp.rank() == 0)
                self.shards.append(Shard(parameter, list(rule.pieces(tp.rank(), tp.size())), primary))
        for shard in self.shards:
            shard.fill(shard.parameter.detach().view(-1), source.tensors.read)
