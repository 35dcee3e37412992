"""Video preprocessing as transformers' processor does it: which frames are taken, their size, and their timestamps.

The vision encoder reads a video in pairs of frames, and no pair attends to another. Each pair has its own positions in
the sequence, as an image has. So once its frames are chosen, a video is a series of images with two frames each.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from model_bridges.architecture import VisionShape
from model_bridges.hf.token_grid import token_grid

VIDEO_MARKER = "<|vision_start|><|video_pad|><|vision_end|>"
"""What a chat template writes for a video."""


@dataclass(frozen=True)
class VideoFormat:
    """How a model samples, resizes and normalises videos. The defaults are those of the Qwen3.5 releases."""

    shape: VisionShape
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    least_pixels: int = 1 << 12
    """A video whose frames have fewer pixels in total is scaled up."""
    most_pixels: int = 3 << 23
    """A video whose frames have more pixels in total is scaled down."""
    least_frames: int = 4
    most_frames: int = 768
    most_frame_tokens: int | None = None
    """The most tokens in one pair of frames, if the processor has `cap_pixels_per_frame`."""

    def frame_indices(self, total: int, *, wanted: int) -> list[int]:
        """Return evenly spaced indices into `total` frames: `wanted` of them, as far as the limits allow."""
        count = min(max(wanted, self.least_frames), self.most_frames, total)
        return np.linspace(0, total - 1, count).round().astype(int).tolist()

    def pairs[T](self, frames: Sequence[T]) -> list[list[T]]:
        """Group frames as the encoder reads them. The last frame is repeated to fill its pair."""
        size = self.shape.frames
        padded = [*frames, *[frames[-1]] * (-len(frames) % size)]
        return [padded[start : start + size] for start in range(0, len(padded), size)]

    def prompt_text(self, timestamps: Sequence[float]) -> str:
        """Return what replaces a video's marker: a marker for each pair of frames, after the pair's mean time."""
        return "".join(f"<{(pair[0] + pair[-1]) / 2:.1f} seconds>{VIDEO_MARKER}" for pair in self.pairs(timestamps))

    def grid(self, frames: int, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of tokens that each pair of a video's frames is resized to."""
        cell = self.shape.cell
        most_pixels = self.most_pixels
        if self.most_frame_tokens is not None:
            per_frame = min(self.most_frame_tokens * cell**2, self.most_pixels // frames)
            most_pixels = min(most_pixels, max(per_frame, int(self.least_pixels * 1.05)) * frames)
        shorter_side = min(height, width)
        if shorter_side < cell:
            height = int(height * (cell / shorter_side))
            width = int(width * (cell / shorter_side))

        padded_frames = frames + -frames % self.shape.frames
        return token_grid(
            height,
            width,
            cell=cell,
            frames=padded_frames,
            least_pixels=self.least_pixels,
            most_pixels=most_pixels,
            max_tokens=self.most_pixels // (padded_frames * cell**2),
        )

    def resize(self, frame: NDArray[np.uint8], rows: int, columns: int) -> NDArray[np.uint8]:
        """Resize `[height, width, 3]` to a grid of tokens. transformers uses torch for videos, and not Pillow."""
        size = (rows * self.shape.cell, columns * self.shape.cell)
        channels_first = torch.from_numpy(frame.copy()).permute(2, 0, 1)
        resized = F.interpolate(channels_first[None], size, mode="bicubic", antialias=True)
        return resized[0].permute(1, 2, 0).numpy()
