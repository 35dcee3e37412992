"""The built-in image tasks: read or add handwritten digits. They follow those of groundlight's r1_vlm."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from megatron_rl.config import DataConfig
from megatron_rl.data.pictures import Drawing, Picture
from megatron_rl.data.row_media import column_media, find_media_column
from megatron_rl.data.rows import Row, RowError, as_text, lookup
from megatron_rl.data.table import Table
from model_bridges.errors import UserError

_DIGITS = tuple("0123456789")
_HOLD_OUT_ONE_IN = 5


@dataclass(frozen=True, kw_only=True)
class Glyph:
    """One handwritten digit, whose image is loaded only when it is needed."""

    digit: str
    load: Callable[[], Image.Image]


@dataclass(frozen=True, kw_only=True)
class DigitTask:
    question: str
    solve: Callable[[list[str]], str]
    """Return the answer for an image with these digits, from left to right."""


TASKS = {
    "builtin:read_digits": DigitTask(
        question="Read the digits in the image from left to right, and put them in \\boxed{}.",
        solve="".join,
    ),
    "builtin:add_digits": DigitTask(
        question="Add up the digits in the image, and put their sum in \\boxed{}.",
        solve=lambda digits: str(sum(map(int, digits))),
    ),
}


def digit_table(name: str, split: str, config: DataConfig, glyphs: list[Glyph]) -> Table:
    """Return one split of a digit task, with one row for each first glyph and each of `data.digits.counts`.

    A fifth of the glyphs is held out, so evaluation shows no handwriting that was trained on.
    """
    settings = config.digits
    task = TASKS[name]
    if len(glyphs) < _HOLD_OUT_ONE_IN:
        raise UserError(
            f"data.digits.source: {settings.source} has {len(glyphs)} digit(s). It needs at least {_HOLD_OUT_ONE_IN}."
        )
    random.Random(0).shuffle(glyphs)
    held_out = len(glyphs) // _HOLD_OUT_ONE_IN
    glyphs = glyphs[held_out:] if split == "train" else glyphs[:held_out]

    def row(index: int) -> Row:
        row_name = f"{split} {index}"
        generator = random.Random(row_name)
        first_glyph, count_index = divmod(index, len(settings.counts))
        count = settings.counts[count_index]
        chosen = [glyphs[first_glyph], *generator.choices(glyphs, k=count - 1)]

        width = settings.canvas or count * settings.side
        height = settings.canvas or settings.side
        left = generator.randint(0, width - count * settings.side)
        top = generator.randint(0, height - settings.side)
        visible = [] if settings.blank else chosen
        draw = functools.partial(_draw_glyphs, visible, side=settings.side, size=(width, height), left=left, top=top)
        return {
            "prompt": settings.question or task.question,
            "image": Drawing(name=row_name, size=(width, height), draw=draw),
            "answer": task.solve([glyph.digit for glyph in chosen]),
        }

    row_count = len(glyphs) * len(settings.counts)
    return Table(name=name, numbers=range(1, row_count + 1), row=row)


def bundled_glyphs() -> list[Glyph]:
    """Return the 1,797 digits of 8 x 8 pixels that Alpaydin and Kaynak collected, as scikit-learn ships them."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UserError("The digit sets need `pip install scikit-learn`, or your own data.digits.source.") from None
    dataset = load_digits()
    # The set stores the amount of ink, from 0 to 16.
    black_on_white = (255 - dataset.images * (255 / 16)).round().astype(np.uint8)
    return [
        Glyph(digit=str(digit), load=functools.partial(Image.fromarray, pixels))
        for digit, pixels in zip(dataset.target, black_on_white, strict=True)
    ]


def folder_glyphs(folder: Path, config: DataConfig) -> list[Glyph]:
    """Return the images in all subfolders that are named after a digit, such as `7/a.png`."""
    glyphs = []
    for file in sorted(folder.rglob("[0-9]/*")):
        if file.suffix.lower() in Image.registered_extensions() and not file.name.startswith("."):
            load = functools.partial(_load_image, file, str(file), config, folder)
            glyphs.append(Glyph(digit=file.parent.name, load=load))
    return glyphs


def table_glyphs(tables: Sequence[Table], config: DataConfig) -> list[Glyph]:
    """Return the digits of tables that have an `image` and a `label` in each row."""
    glyphs = []
    for table in tables:
        for index in range(len(table)):
            row = table.row(index)
            origin = table.origin(index)
            try:
                label = as_text(lookup(row, "label"))
                images = column_media(row, find_media_column("image", row, key=None), "image")
            except RowError as error:
                raise UserError(f"{origin} {error}") from None
            if label not in _DIGITS or len(images) != 1:
                raise UserError(f"data.digits.source: {origin} needs one `image`, and a `label` from 0 to 9.")
            load = functools.partial(_load_image, images[0], origin, config, table.folder)
            glyphs.append(Glyph(digit=label, load=load))
    return glyphs


def _load_image(value: object, origin: str, config: DataConfig, folder: Path) -> Image.Image:
    return Picture(value, origin, config, folder).full


def _draw_glyphs(glyphs: list[Glyph], *, side: int, size: tuple[int, int], left: int, top: int) -> Image.Image:
    """Draw the glyphs side by side, on a background that has the colour of the first glyph's corner."""
    squares = [glyph.load().convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for glyph in glyphs]
    background = squares[0].getpixel((0, 0)) if squares else "white"
    image = Image.new("RGB", size, background)
    for index, square in enumerate(squares):
        image.paste(square, (left + index * side, top))
    return image
