"""Recorded trajectories keep their images and frames as PNG files of the pixels that the model saw, each once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, NonNegativeInt

from megatron_rl.config import DataConfig
from megatron_rl.data.pictures import Picture, placed
from megatron_rl.records import PlacedImage, Trajectory
from model_bridges.architecture import VisionShape
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.runtime import distributed


class ImageLine(BaseModel):
    file: str | list[str]
    """A path from the folder of the file that names it. A video's pair of frames has a list, with one per frame."""
    start: NonNegativeInt


def write_images(folder: Path, images: Sequence[PlacedImage]) -> list[dict[str, Any]]:
    """Write the images that `folder` does not have yet, and return a line's `images` field."""
    lines = []
    for image in images:
        frames = image.pixels if image.is_video else image.pixels[None]
        for file, pixels in zip(image.files, frames, strict=True):
            _write_png(folder / file, pixels)
        lines.append(ImageLine(file=image.files if image.is_video else image.files[0], start=image.start))
    return [line.model_dump() for line in lines]


def _write_png(path: Path, pixels: NDArray[np.uint8]) -> None:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{distributed.rank()}.partial")  # Several ranks may have the same image.
        Image.fromarray(pixels).save(partial, "PNG", compress_level=1)
        partial.replace(path)


class ImageReader:
    """Reads the images of a recording, each of them once."""

    def __init__(self, source: HFCheckpoint) -> None:
        self._source = source
        self._read: dict[str, PlacedImage] = {}
        self._shape: VisionShape | None = None
        """The vision encoder's sizes. They are read when the first image needs them."""

    @property
    def has_images(self) -> bool:
        """Whether any line so far has had an image."""
        return bool(self._read)

    def attach(self, trajectory: Trajectory, lines: Sequence[ImageLine], origin: str, folder: Path) -> None:
        """Read the images that a line names, check their positions, and give them to its trajectory."""
        images = [replace(self._image(folder, line.file, origin), start=line.start) for line in lines]
        for end, image in zip([0, *(image.stop for image in images)], images, strict=False):
            if image.start < end or image.stop > len(trajectory.token_ids):
                problem = "overlaps the one before, or runs past token_ids"
            elif trajectory.loss_mask[image.start : image.stop].any():
                problem = "lies where loss_mask is 1"
            else:
                continue
            raise UserError(f"{origin}: the image in tokens {image.start} to {image.stop - 1} {problem}. Fix `start`.")
        trajectory.images = tuple(images)

    def _image(self, folder: Path, file: str | list[str], origin: str) -> PlacedImage:
        key = repr((folder, file))
        if key not in self._read:
            if self._shape is None:
                self._shape = self._source.image_format(f"{origin} has an image").shape
            shape = self._shape
            if isinstance(file, str):
                pixels = _read_png(folder / file, origin, shape.cell)
            else:
                frames = [_read_png(folder / name, origin, shape.cell) for name in file]
                if len(frames) != shape.frames or len({frame.shape for frame in frames}) != 1:
                    raise UserError(f"{origin} has the frames {file}. Give {shape.frames} frames of the same size.")
                pixels = np.stack(frames)
            self._read[key] = placed(pixels, shape.cell)
        return self._read[key]


def _read_png(path: Path, origin: str, cell: int) -> NDArray[np.uint8]:
    if not path.is_file():
        raise UserError(f"{origin} has the image {path}, which is missing. Keep images/ beside the file.")
    pixels = Picture(path, origin, DataConfig()).pixels()
    height, width = pixels.shape[:2]
    if width % cell or height % cell:
        raise UserError(
            f"{origin} has the image {path} of {width} x {height} pixels. A recorded image is not resized, so make its "
            f"sides multiples of {cell}."
        )
    return pixels
