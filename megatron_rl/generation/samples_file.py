"""`SamplesFile` is the file to which `eval` appends each prompt's samples as soon as they are scored."""

from pathlib import Path
from typing import Self


class SamplesFile:
    """A new JSONL file. Prompts finish in any order, and leaving the context puts them in the order of the data.

    Only one rank uses it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._spans: dict[int, tuple[int, int]] = {}
        """The offset and the size in bytes of each prompt's lines, by the prompt's number."""

    def __enter__(self) -> Self:
        self._file = self.path.open("x+b")
        return self

    def append(self, number: int, lines: bytes) -> None:
        """Write one prompt's lines. They are in the file even if the process is killed next."""
        offset = self._file.tell()
        self._file.write(lines)
        self._file.flush()
        self._spans[number] = (offset, len(lines))

    def __exit__(self, *_: object) -> None:
        with self._file:
            if not self._spans:
                self.path.unlink()
            elif list(self._spans) != sorted(self._spans):
                self._sort()

    def _sort(self) -> None:
        partial = self.path.with_suffix(".partial")
        with partial.open("wb") as file:
            for _, (offset, size) in sorted(self._spans.items()):
                self._file.seek(offset)
                file.write(self._file.read(size))
        partial.replace(self.path)
