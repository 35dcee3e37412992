"""The built-in digit tasks show handwritten digits to read or to add, after those of groundlight's r1_vlm."""

import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from megatron_rl.config import DataConfig
from megatron_rl.data.pictures import Drawing, Picture
from megatron_rl.data.row_images import folder_of, image_column, listed_images
from megatron_rl.data.rows import Row, RowError, as_text, lookup
from megatron_rl.data.table import Table
from model_bridges.errors import UserError

type Glyph = tuple[str, Callable[[], Image.Image]]
"""A digit, and how to get one writer's picture of it."""

DIGITS = tuple("0123456789")
TASKS: dict[str, tuple[str, Callable[[list[str]], str]]] = {
    "builtin:read_digits": ("Read the digits in the image from left to right, and put them in \\boxed{}.", "".join),
    "builtin:add_digits": (
        "Add up the digits in the image, and put their sum in \\boxed{}.",
        lambda digits: str(sum(map(int, digits))),
    ),
}


def digit_table(name: str, split: str, config: DataConfig, glyphs: list[Glyph]) -> Table:
    """One split of a digit task. A fifth of the glyphs is held out, so no evaluated stroke was trained on."""
    settings, (question, solve) = config.digits, TASKS[name]
    if len(glyphs) < 5:
        raise UserError(f"data.digits.source: {settings.source} has {len(glyphs)} digit(s). It needs at least 5.")
    random.Random(0).shuffle(glyphs)
    held_out = len(glyphs) // 5
    glyphs = glyphs[held_out:] if split == "train" else glyphs[:held_out]

    def row(index: int) -> Row:
        generator, count = random.Random(f"{split} {index}"), settings.counts[index % len(settings.counts)]
        chosen = [glyphs[index // len(settings.counts)], *generator.choices(glyphs, k=count - 1)]
        width, height = size = (settings.canvas or count * settings.side, settings.canvas or settings.side)
        corner = generator.randint(0, width - count * settings.side), generator.randint(0, height - settings.side)
        draw = functools.partial(_drawn, [] if settings.blank else chosen, settings.side, size, corner)
        image = Drawing(f"{split} {index}", size, draw)
        return {"prompt": settings.question or question, "image": image, "answer": solve([n for n, _ in chosen])}

    return Table(f"{name} row", range(1, len(glyphs) * len(settings.counts) + 1), row)


def bundled_glyphs() -> list[Glyph]:
    """The 1,797 digits of 8 x 8 pixels that Alpaydin and Kaynak collected, as scikit-learn ships them."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UserError("The digit sets need `pip install scikit-learn`, or your own data.digits.source.") from None
    digits = load_digits()
    inked = (255 - digits.images * (255 / 16)).round().astype(np.uint8)
    return [
        (str(n), functools.partial(Image.fromarray, pixels)) for n, pixels in zip(digits.target, inked, strict=True)
    ]


def folder_glyphs(folder: Path, config: DataConfig) -> list[Glyph]:
    """The files in all folders that are named after a digit."""
    files = (file for file in sorted(folder.rglob("[0-9]/*")) if file.suffix.lower() in Image.registered_extensions())
    shown = (file for file in files if not file.name.startswith("."))
    return [(file.parent.name, functools.partial(_load, file, str(file), config, folder)) for file in shown]


def table_glyphs(tables: Sequence[Table], config: DataConfig) -> list[Glyph]:
    glyphs: list[Glyph] = []
    for table, folder in zip(tables, map(folder_of, tables), strict=True):
        for index in range(len(table)):
            row, origin = table.row(index), table.origin(index)
            try:
                label, images = as_text(lookup(row, "label")), listed_images(row, image_column(row, None))
            except RowError as error:
                raise UserError(f"{origin} {error}") from None
            if label not in DIGITS or len(images) != 1:
                raise UserError(f"data.digits.source: {origin} needs one `image`, and a `label` from 0 to 9.")
            glyphs.append((label, functools.partial(_load, images[0], origin, config, folder)))
    return glyphs


def _load(value: object, origin: str, config: DataConfig, folder: Path) -> Image.Image:
    return Picture(value, origin, config, folder).full


def _drawn(glyphs: list[Glyph], side: int, size: tuple[int, int], corner: tuple[int, int]) -> Image.Image:
    """Draw the glyphs in a row from `corner` on. The background takes the colour of the first glyph's corner."""
    squares = [load().convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for _, load in glyphs]
    image = Image.new("RGB", size, squares[0].getpixel((0, 0)) if squares else "white")
    for index, square in enumerate(squares):
        image.paste(square, (corner[0] + index * side, corner[1]))
    return image
