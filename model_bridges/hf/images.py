"""Image preprocessing that the trainer and the engines share: target sizes, patches and position ids."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_bridges.architecture import VisionShape
from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import read_json
from model_bridges.hf.token_grid import token_grid
from model_bridges.hf.videos import VideoFormat


@dataclass(frozen=True)
class ImageFormat:
    """How a model resizes and normalises images. The defaults are those of every Qwen3.5 release."""

    shape: VisionShape
    video: VideoFormat
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    least_pixels: int = 1 << 16
    """Smaller images are scaled up to this area."""
    most_pixels: int = 1 << 24
    """Larger images are scaled down to this area."""

    @classmethod
    def read(cls, folder: Path, shape: VisionShape) -> "ImageFormat":
        """Read the settings of the image processor and the video processor from a model's folder."""
        with _processor_settings(folder, "image_processor", "preprocessor_config.json") as values:
            size = values.get("size") or {}
            mean = _per_channel(values.get("image_mean", cls.mean))
            deviation = _per_channel(values.get("image_std", cls.deviation))
            least_pixels = int(values.get("min_pixels") or size.get("shortest_edge") or cls.least_pixels)
            most_pixels = int(values.get("max_pixels") or size.get("longest_edge") or cls.most_pixels)
        with _processor_settings(folder, "video_processor", "video_preprocessor_config.json") as values:
            size = values.get("size") or {}
            is_capped = values.get("cap_pixels_per_frame")
            video = VideoFormat(
                shape,
                mean=_per_channel(values.get("image_mean", mean)),
                deviation=_per_channel(values.get("image_std", deviation)),
                least_pixels=int(size.get("shortest_edge") or VideoFormat.least_pixels),
                most_pixels=int(size.get("longest_edge") or VideoFormat.most_pixels),
                least_frames=int(values.get("min_frames") or VideoFormat.least_frames),
                most_frames=int(values.get("max_frames") or VideoFormat.most_frames),
                most_frame_tokens=int(values.get("max_video_tokens") or 768) if is_capped else None,
            )
        return cls(shape, video, mean=mean, deviation=deviation, least_pixels=least_pixels, most_pixels=most_pixels)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of tokens that an image of this size in pixels is resized to.

        Rotating the image by 90 degrees only swaps the two numbers.
        """
        cell = self.shape.cell
        return token_grid(
            height,
            width,
            cell=cell,
            frames=1,
            least_pixels=self.least_pixels,
            most_pixels=self.most_pixels,
            max_tokens=self.most_pixels // cell**2,
        )

    def patches(self, pixels: Tensor) -> Tensor:
        """Normalise an image or a pair of frames, and split it into patches, with each token's next to each other.

        `pixels` is uint8 `[height, width, 3]` or `[frames, height, width, 3]`. The result is float32
        `[patches, 3 * frames * patch * patch]`.
        """
        patch = self.shape.patch
        merge = self.shape.merge
        is_video = pixels.ndim == 4
        colours = self.video if is_video else self
        frames = pixels if is_video else pixels[None]
        channels = zip(frames.unbind(-1), colours.mean, colours.deviation, strict=True)
        values = torch.stack([(channel / 255 - mean) / deviation for channel, mean, deviation in channels])
        # [3, frames, rows, merge, patch, columns, merge, patch]
        values = values.unflatten(3, (-1, merge, patch)).unflatten(2, (-1, merge, patch))
        # [rows, columns, merge, merge, 3, frames, patch, patch]
        values = values.permute(2, 5, 3, 6, 0, 1, 4, 7)
        # A still image is repeated as equal frames.
        return values.flatten(0, 3).expand(-1, -1, self.shape.frames, -1, -1).flatten(1)


@contextlib.contextmanager
def _processor_settings(folder: Path, name: str, own_file: str) -> Iterator[Any]:
    """Yield the settings of one of a model's processors. A bad value inside the block becomes a `UserError`."""
    # transformers has saved them in two different files, and prefers the newer one.
    path = folder / "processor_config.json"
    values = read_json(path).get(name) if path.exists() else None
    if values is None:
        path = folder / own_file
        values = read_json(path) if path.exists() else {}
    try:
        yield values
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path} does not describe the {name.replace('_', ' ')} ({error}). Restore it.") from None


def _per_channel(value: Any) -> tuple[float, ...]:
    """Return three floats, from either one number or three."""
    return tuple(np.broadcast_to(value, 3).astype(float).tolist())


@dataclass(frozen=True)
class Grid:
    """A resized image within a sequence, where it occupies `rows * columns` tokens from index `start`."""

    start: int
    rows: int
    columns: int
    pixels: NDArray[np.uint8]
    """`[rows * cell, columns * cell, 3]`. A video's pair of frames has a first axis of 2."""

    @property
    def stop(self) -> int:
        """Return the index of the first token after the image."""
        return self.start + self.rows * self.columns


def position_steps(length: int, images: Sequence[Grid]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return `steps` `[tokens]` and `offsets` `[3, tokens]`, from which multimodal RoPE's position ids follow.

    A token's position on each axis is the sum of the steps before it, plus its offset. A text token is a step of 1.
    An image's tokens share one position, and their offsets are their row and column. The text after an image continues
    beyond the image's longer side.
    """
    steps = np.ones(length, dtype=np.int64)
    offsets = np.zeros((3, length), dtype=np.int64)
    for image in images:
        steps[image.start : image.stop] = 0
        steps[image.stop - 1] = max(image.rows, image.columns)
        rows, columns = np.divmod(np.arange(image.rows * image.columns), image.columns)
        offsets[1, image.start : image.stop] = rows
        offsets[2, image.start : image.stop] = columns
    return steps, offsets
