"""What the data sets of RL (`TaskSet`) and SFT (`SFTDataset`) have in common."""

import abc
import bisect
import copy
import itertools
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_rl.config import DataConfig
from megatron_rl.data.columns import find_columns
from megatron_rl.data.media import with_article
from megatron_rl.data.rows import Row, RowError, lookup
from megatron_rl.data.sources import Split
from megatron_rl.data.table import Table
from megatron_rl.utils.text import listing
from model_bridges.errors import UserError

_RENDERED_START = re.compile(r"\s*(<s>|<\|\w+\|>){0,2}<\|(\w+\|>(system|user)\b|(system|user)\|>)")
"""How a chat template starts: `<|im_start|>system` or `<|user|>`, after up to two other special tokens."""
_RENDERED_END = re.compile(r"(\|>assistant|<\|assistant\|>)(<\|\w+\|>)?\s*(<think>\s*(</think>\s*)?)?\Z")
"""How a chat template opens a reply: `<|im_start|>assistant` or `<|assistant|>`, perhaps followed by `<think>`."""
_RENDERED_END_CHARS = 100
"""How much of a prompt's end is searched for `_RENDERED_END`."""


class TableDataset(abc.ABC):
    """The rows of one source's tables as a single sequence, from which subsets can be taken without copying rows.

    Two kinds of number appear here. A row id counts through all rows of all tables, and never changes. An index counts
    the rows that this object has kept, and is what callers use.
    """

    def __init__(self, source: str, split: Split, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._first_row_ids = [0, *itertools.accumulate(map(len, tables))]
        row_count = self._first_row_ids[-1]
        if row_count == 0:
            raise UserError(f"data.{split}: {source} has no rows.")
        self._row_ids: NDArray[np.int64] = np.arange(row_count, dtype=np.int64)

        self.source = source
        """How messages name this set. It starts as the value of `data.train` or `data.eval`."""
        checksum = sum(number * table.checksum for number, table in enumerate(tables, 1)) % (1 << 32)
        self.fingerprint = f"{row_count:,} rows with the checksum {checksum:08x}"
        """Identifies the rows. A resumed run compares it with its checkpoint's, so even its wording must not change."""
        self.first_with_media: dict[str, str] = {}
        """The origin of a row with an image and of one with a video, by kind, if there are such rows."""
        self.remarks: dict[str, str] = {}
        """Warnings about what rows hold and the model does not get, each with the origin of the first such row."""
        self.prompt_hashes: NDArray[np.int64]
        """A hash of each row's prompt without its system message, by index. The subclass sets it."""

    def __len__(self) -> int:
        return len(self._row_ids)

    def origin(self, index: int) -> str:
        """Return how messages name a row, as in `train.jsonl line 7`."""
        table_number, row_index = self._locate(int(self._row_ids[index]))
        return self._tables[table_number].origin(row_index)

    def subset(self, indices: ArrayLike, *, source: str | None = None) -> Self:
        """Return a view of the rows at `indices`. `source` renames it in messages."""
        kept = np.asarray(indices, dtype=np.int64)
        view = copy.copy(self)
        view.source = source or self.source
        view._row_ids = self._row_ids[kept]
        view.prompt_hashes = self.prompt_hashes[kept]
        view.fingerprint = f"{len(kept):,} (selection {self._selection_checksum(kept):08x}) of {self.fingerprint}"
        return view

    @property
    def reason_for_images(self) -> str | None:
        """Why the rows need a vision encoder, as the start of an error message. None if they are only text."""
        return next((f"{origin} has {with_article(kind)}" for kind, origin in self.first_with_media.items()), None)

    def refuse_videos(self, reason: str) -> None:
        """Raise a `UserError` if a row has a video. `reason` says what cannot take one."""
        if "video" in self.first_with_media:
            raise UserError(f"{self.first_with_media['video']} has a video, and {reason}. Give its frames as images.")

    def check_media_keys(self, config: DataConfig) -> None:
        """Refuse a `data.image_key` or `data.video_key` that no row fills. Call this once all rows have been read."""
        for kind, key in (("image", config.image_key), ("video", config.video_key)):
            if key and kind not in self.first_with_media:
                table_number, row_index = self._locate(0)
                columns = ", ".join(self._tables[table_number].row(row_index))
                raise UserError(
                    f"No row of {self.source} has {with_article(kind)} in `{key}` (data.{kind}_key). "
                    f"Its columns: {columns}."
                )

    @abc.abstractmethod
    def _selection_checksum(self, indices: NDArray[np.int64]) -> int:
        """Return a subset's part of its fingerprint. RL and SFT differ here, and checkpoints store both kinds."""

    def _locate(self, row_id: int) -> tuple[int, int]:
        """Return the number of the table that holds a row, and the row's index in that table."""
        table_number = bisect.bisect(self._first_row_ids, row_id) - 1
        return table_number, row_id - self._first_row_ids[table_number]

    def _describe_rows(self) -> str:
        return f"{len(self):,} rows from {listing([table.name for table in self._tables])}"


def check_not_rendered(table: Table, config: DataConfig) -> None:
    """Refuse a table whose prompts all hold a chat template's text, unless `data.rendered_prompts` is set.

    One such prompt among others is accepted as ordinary text.
    """
    if config.rendered_prompts or len(table) == 0:
        return
    if all(_is_rendered(table.row(index), config) for index in range(len(table))):
        raise UserError(
            f"The prompts of {table.name} already hold a chat template's text, whose special tokens would be read as "
            "plain text. Set data.rendered_prompts=true to use them as they are, or give the messages instead."
        )


def _is_rendered(row: Row, config: DataConfig) -> bool:
    try:
        prompt_column = find_columns(row, config).prompt_columns(row)[0]
        prompt = lookup(row, prompt_column)
    except RowError:
        return False  # The check of each row reports this.
    if not isinstance(prompt, str):
        return False
    return bool(_RENDERED_START.match(prompt) and _RENDERED_END.search(prompt[-_RENDERED_END_CHARS:]))
