"""This module opens a data file as text, unpacked if its name says that it is compressed."""

import io
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from model_bridges.errors import UserError

MAX_ROW_CHARS = 8_000_000
COMPRESSED = (".gz", ".bz2", ".zst")


def kind_of(path: Path) -> str:
    """The suffix that says what the file holds."""
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()


def open_text(path: Path) -> io.TextIOWrapper:
    stream = io.BufferedReader(pa.input_stream(str(path)))
    return io.TextIOWrapper(stream, "utf-16" if stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def lines_of(path: Path) -> Iterator[str]:
    """Lines that end in `\\n` whatever they ended in. One over the limit is refused before the rest of it is read."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARS:
                raise UserError(f"{path} line {number} is over the limit of {MAX_ROW_CHARS:,} characters. Shorten it.")
            yield line
