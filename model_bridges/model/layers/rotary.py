"""`Rotary` computes rotary angles from position ids, which in a packed batch are not the tokens' indices."""

import torch
from torch import Tensor

from model_bridges.architecture import RotaryShape
from model_bridges.runtime import distributed


class Rotary:
    def __init__(self, shape: RotaryShape) -> None:
        self.frequencies = torch.tensor(shape.frequencies, dtype=torch.float32, device=distributed.device())
        self.scale, self.axes = shape.scale, torch.tensor(shape.axes, dtype=torch.long, device=distributed.device())

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`[tokens]`, or `[tokens, 3]` with images -> cosines and sines, `[tokens, pairs]` in float32."""
        by_pair = positions[:, None] if positions.ndim == 1 else positions.index_select(1, self.axes)
        angles = by_pair.float() * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale
