"""Rotary angles from position ids, which in a packed batch are not the tokens' indices."""

import torch
from torch import Tensor

from model_bridges import world
from model_bridges.architecture import RotaryShape


class Rotary:
    def __init__(self, shape: RotaryShape) -> None:
        self.frequencies = torch.tensor(shape.frequencies, dtype=torch.float32, device=world.device())
        self.scale = shape.scale

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`[tokens]` -> cosines and sines, `[tokens, pairs]` in float32."""
        angles = positions[:, None].float() * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale
