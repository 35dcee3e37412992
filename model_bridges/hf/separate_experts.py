"""Read MoE checkpoints that store each expert separately as if their experts were fused.

The weight tables expect two tensors per layer: `experts.gate_up_proj` `[experts, 2 * width, hidden]` and
`experts.down_proj` `[experts, hidden, width]`. Some checkpoints have three matrices per expert instead.
"""

import re
from collections.abc import Collection

from torch import Tensor

from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import Tensors, TensorSpec
from model_bridges.mapping import Piece
from model_bridges.runtime import io_threads
from model_bridges.slices import TensorSlice

_EXPERT_MATRIX = re.compile(r"(?P<prefix>.*\.experts)\.(?P<expert>\d+)\.(?P<projection>gate|up|down)_proj\.weight")
"""Matches the name of one expert's matrix, such as `model.layers.0.mlp.experts.7.up_proj.weight`."""


def piece_in_fused(name: str, shape: tuple[int, ...]) -> Piece | None:
    """Return where one expert's matrix lies in its fused tensor, or None if `name` is any other tensor."""
    match = _EXPERT_MATRIX.fullmatch(name)
    if match is None or len(shape) != 2:
        return None
    rows, columns = shape
    expert = int(match["expert"])
    fused_name = "down_proj" if match["projection"] == "down" else "gate_up_proj"
    # The up projection follows the gate projection.
    first_row = rows if match["projection"] == "up" else 0
    region = (range(expert, expert + 1), range(first_row, first_row + rows), range(columns))
    return Piece(f"{match['prefix']}.{fused_name}", region, slices.whole(shape))


def region_in_fused(piece: Piece, region: TensorSlice) -> TensorSlice:
    """Return where a region of one expert's matrix lies in the fused tensor. `piece` is from `piece_in_fused`."""
    expert = piece.region[0]
    return (expert, *slices.carry(region, piece.local, piece.region[1:]))


class FusedExpertTensors:
    """A view of `stored` in which separate experts appear as fused tensors.

    Only the fused tensors named in `wanted` are formed. Experts that are merely passed through stay separate.
    """

    def __init__(self, stored: Tensors, wanted: Collection[str]) -> None:
        self._stored = stored
        self.specs = dict(stored.specs)
        self._pieces: dict[str, dict[str, Piece]] = {}
        """For each fused tensor, the stored matrices that it is made of, by name."""
        for name, spec in stored.specs.items():
            piece = piece_in_fused(name, spec.shape)
            if piece is not None and piece.name in wanted:
                self._pieces.setdefault(piece.name, {})[name] = piece
                del self.specs[name]
        for fused_name, pieces in self._pieces.items():
            regions = [piece.region for piece in pieces.values()]
            shape = tuple(max(region[dim].stop for region in regions) for dim in range(3))
            if sum(map(slices.volume, regions)) != slices.volume(slices.whole(shape)):
                raise UserError(f"The model lacks some of the experts' tensors for {fused_name}: is a shard missing?")
            first = stored.specs[next(iter(pieces))]
            self.specs[fused_name] = TensorSpec(shape, first.dtype, first.file)

    def read(self, name: str, region: TensorSlice) -> Tensor:
        """Read a region of a tensor, assembling it from the experts' matrices if necessary."""
        if name not in self._pieces:
            return self._stored.read(name, region)
        result = None
        for stored_name, piece in self._pieces[name].items():
            expert = piece.region[0].start
            if expert not in region[0]:
                continue
            common = slices.overlap(piece.region, region)
            if common is None:
                continue
            values = self._stored.read(stored_name, slices.carry(common, piece.region, piece.local))
            if result is None:
                # The dtype that is read may differ from the spec's.
                result = io_threads.empty(slices.shape_of(region), values.dtype)
            result[slices.within(common, region)] = values
            del values  # The next matrix can then reuse its memory.
        assert result is not None
        return result
