"""The trainer and the engines share this code, which sizes images and turns their pixels into patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_bridges.architecture import VisionShape
from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import read_json

LONGEST_SIDE = 4096
"""In tokens. vLLM's vision encoder has no angles for patches beyond."""


@dataclass(frozen=True)
class ImageFormat:
    """How a model resizes and normalises images. The defaults are those of every Qwen3.5 release."""

    shape: VisionShape
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    least_pixels: int = 1 << 16
    most_pixels: int = 1 << 24

    @classmethod
    def read(cls, folder: Path, shape: VisionShape) -> "ImageFormat":
        """Read the image processor's settings. transformers has saved them in two files, and prefers the newer."""
        path = folder / "processor_config.json"
        values = read_json(path).get("image_processor") if path.exists() else None
        if values is None:
            path = folder / "preprocessor_config.json"
            values = read_json(path) if path.exists() else {}
        try:
            size = values.get("size") or {}
            return cls(
                shape,
                tuple(np.broadcast_to(values.get("image_mean", cls.mean), 3).astype(float).tolist()),
                tuple(np.broadcast_to(values.get("image_std", cls.deviation), 3).astype(float).tolist()),
                int(values.get("min_pixels") or size.get("shortest_edge") or cls.least_pixels),
                int(values.get("max_pixels") or size.get("longest_edge") or cls.most_pixels),
            )
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"{path} does not describe an image processor ({error}). Restore it.") from None

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that an image is resized to. A quarter turn only swaps them."""
        cell, sides = self.shape.cell, (height, width)
        most = max(1, self.most_pixels // cell**2)
        counts = [round(side / cell) for side in sides]
        if math.prod(counts) * cell**2 > self.most_pixels:
            shrink = math.sqrt(height * width / self.most_pixels)
            counts = [math.floor(side / shrink / cell) for side in sides]
        elif math.prod(counts) * cell**2 < self.least_pixels:
            grow = math.sqrt(self.least_pixels / (height * width))
            counts = [math.ceil(side * grow / cell) for side in sides]
        # Rounding up, of a thin strip above all, can pass the limit again.
        short = max(1, min(*counts, math.isqrt(most)))
        long = min(max(counts), most // short, LONGEST_SIDE)
        return (short, long) if height <= width else (long, short)

    def patches(self, pixels: Tensor) -> Tensor:
        """`[height, width, 3]` in uint8 -> `[patches, 3 * frames * patch * patch]` in float32, token by token."""
        patch, merge = self.shape.patch, self.shape.merge
        channels = zip(pixels.unbind(-1), self.mean, self.deviation, strict=True)
        values = torch.stack([(channel / 255 - mean) / deviation for channel, mean, deviation in channels])
        values = values.unflatten(2, (-1, merge, patch)).unflatten(1, (-1, merge, patch)).permute(1, 4, 2, 5, 0, 3, 6)
        # The vision encoder reads video, so it takes a still image as so many equal frames.
        return values.flatten(0, 3)[:, :, None].expand(-1, -1, self.shape.frames, -1, -1).flatten(1)


@dataclass(frozen=True)
class Grid:
    """An image in a run of tokens, of which it takes `rows * columns` from `start` on."""

    start: int
    rows: int
    columns: int
    pixels: NDArray[np.uint8]
    """`[rows * cell, columns * cell, 3]`."""

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


def position_steps(length: int, images: Sequence[Grid]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """How far each token moves the position on, `[tokens]`, and what it adds to that on each axis, `[3, tokens]`.

    An image's tokens share one position and add their row and column. Text goes on after its longer side.
    """
    steps, offsets = np.ones(length, dtype=np.int64), np.zeros((3, length), dtype=np.int64)
    for image in images:
        steps[image.start : image.stop] = 0
        steps[image.stop - 1] = max(image.rows, image.columns)
        offsets[1:, image.start : image.stop] = np.divmod(np.arange(image.rows * image.columns), image.columns)
    return steps, offsets
