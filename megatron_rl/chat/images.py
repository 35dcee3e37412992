"""The image processor turns the images in messages into placeholder tokens, and places their pixels there."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_rl.config import DataConfig
from megatron_rl.data.pictures import Picture
from megatron_rl.records import Message, PlacedImage, image_parts
from model_bridges.errors import UserError
from model_bridges.hf.images import ImageFormat


class ImageProcessor:
    def __init__(self, image_format: ImageFormat, config: DataConfig) -> None:
        self.placeholder, area = image_format.shape.placeholder, image_format.shape.cell**2
        most = min(image_format.most_pixels, config.max_image_tokens * area)
        least = config.min_image_tokens * area if config.min_image_tokens else image_format.least_pixels
        self._format = replace(image_format, least_pixels=min(least, most), most_pixels=most)

    def expand(self, tokens: list[int], messages: Sequence[Message], origin: str) -> list[int]:
        """A chat template writes one placeholder for an image, and the model reads one for each of its tokens."""
        counts = [self._count(part["image"]) for part in image_parts(messages)]
        if (written := tokens.count(self.placeholder)) != len(counts):
            raise UserError(
                f"The chat template wrote {written} placeholder(s) for the {len(counts)} image(s) of {origin}. "
                "Use the model's own template and tokenizer."
            )
        sizes = iter(counts)
        return [token for token in tokens for _ in range(next(sizes) if token == self.placeholder else 1)]

    def place(self, tokens: list[int], messages: Sequence[Message], offset: int) -> tuple[PlacedImage, ...]:
        """`tokens` is what `expand` gave, which holds nothing that was sampled, and it follows `offset` others."""
        images, done = [], 0
        for part in image_parts(messages):
            images.append(replace(self._resized(part["image"]), start=offset + tokens.index(self.placeholder, done)))
            done = images[-1].stop - offset
        return tuple(images)

    def recorded(self, messages: Sequence[Message]) -> list[Message]:
        """With each image as the name of the file that `rollouts/` keeps it in."""

        def named(part: dict[str, Any]) -> dict[str, Any]:
            is_image = part.get("type") == "image"
            return {"type": "image", "file": self._resized(part["image"]).file} if is_image else part

        return [m | {"content": list(map(named, m["content"]))} if image_parts([m]) else m for m in messages]

    def _count(self, picture: Picture) -> int:
        rows, columns = self._format.grid(*picture.size)
        return rows * columns

    def _resized(self, picture: Picture) -> PlacedImage:
        return picture.resized(self._format.grid, self._format.shape.cell)
