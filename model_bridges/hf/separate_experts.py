"""`Fused` shows MoE checkpoints that store each expert on its own as fused tensors, which the weight tables expect."""

import re
from collections.abc import Collection

import torch
from torch import Tensor

from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import Tensors, TensorSpec
from model_bridges.mapping import Piece
from model_bridges.slices import TensorSlice

_SEPARATE = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def place_in_fused(name: str, shape: tuple[int, ...]) -> Piece | None:
    """Where one expert's matrix lies in the fused tensor; None for any other tensor."""
    if (match := _SEPARATE.fullmatch(name)) is None or len(shape) != 2:
        return None
    expert, first_row = int(match[2]), shape[0] * (match[3] == "up")
    box = (range(expert, expert + 1), range(first_row, first_row + shape[0]), range(shape[1]))
    return Piece(f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj", box, slices.whole(shape))


def box_in_fused(piece: Piece, box: TensorSlice) -> TensorSlice:
    """Where a slice of the expert's own matrix lies in the fused tensor."""
    return (piece.box[0], *slices.carry(box, piece.local, piece.box[1:]))


class Fused:
    def __init__(self, stored: Tensors, wanted: Collection[str]) -> None:
        """Only the `wanted` tensors are fused; those that are passed through stay as they are."""
        self._stored, self.specs = stored, dict(stored.specs)
        self._parts: dict[str, dict[str, Piece]] = {}
        for name, spec in stored.specs.items():
            if (piece := place_in_fused(name, spec.shape)) and piece.name in wanted:
                self._parts.setdefault(piece.name, {})[name] = piece
                del self.specs[name]
        for fused, parts in self._parts.items():
            shape = tuple(max(piece.box[dim].stop for piece in parts.values()) for dim in range(3))
            if sum(slices.volume(piece.box) for piece in parts.values()) != slices.volume(slices.whole(shape)):
                raise UserError(f"The model lacks some of the experts' tensors for {fused}: is a shard missing?")
            first = stored.specs[next(iter(parts))]
            self.specs[fused] = TensorSpec(shape, first.dtype, first.file)

    def read(self, name: str, box: TensorSlice) -> Tensor:
        if name not in self._parts:
            return self._stored.read(name, box)
        result = None
        for part, piece in self._parts[name].items():
            if piece.box[0].start in box[0] and (common := slices.overlap(piece.box, box)):
                values = self._stored.read(part, slices.carry(common, piece.box, piece.local))
                result = torch.empty(slices.shape_of(box), dtype=values.dtype) if result is None else result
                result[slices.within(common, box)] = values
        assert result is not None
        return result
