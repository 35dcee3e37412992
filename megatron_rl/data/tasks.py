"""A `TaskSet` is a data set as a sequence of tasks, checked in one pass and otherwise lazy."""

import bisect
import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from megatron_rl.config import DataConfig
from megatron_rl.data.pictures import Picture
from megatron_rl.data.plain_prompts import plain_prompts
from megatron_rl.data.row_images import IMAGE_NAMES, folder_of, image_column, listed_images, with_images
from megatron_rl.data.rows import (
    Row,
    RowError,
    find_prompt_column,
    lookup,
    message_text,
    read_answer,
    read_messages,
    without_nulls,
)
from megatron_rl.data.sources import Split, open_source
from megatron_rl.data.tables import MAX_ROW_CHARS, Table
from megatron_rl.records import Message, Task, image_parts
from model_bridges.errors import UserError

PIXELS_PER_CHARACTER = 256
CHARACTERS_PER_TOKEN = 4
"""Roughly, to rank prompts with images by length."""


class TaskSet(Sequence[Task]):
    """A data set's tasks. Every prompt is checked here, so a bad row stops the run at its start and not hours in."""

    def __init__(self, source: str, tables: Sequence[Table], config: DataConfig) -> None:
        self.source = source
        self._config = config
        self._tables = tables
        self._starts = [0, *itertools.accumulate(map(len, tables))]
        self._lengths = array("q")
        self.prompt_hashes = array("q")
        """A hash of each prompt without its system message. Comparable only within this process."""
        self.first_with_image: str | None = None
        self.first_lone_marker: str | None = None
        """The origins of the first row with an image, and of the first with `<image>` in its text and no image."""
        self._folders = [folder_of(table) for table in tables]
        self._prompt_keys = [self._scan(part) for part in range(len(tables))]

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        part = bisect.bisect(self._starts, index) - 1
        table, index = self._tables[part], index - self._starts[part]
        row = table.row(index)
        try:
            messages = without_nulls(read_messages(row, self._prompt_keys[part]))
            messages = self._with_images(messages, listed_images(row, image_column(row, self._config)), part, index)
            answer = read_answer(row, self._config.answer_key)
        except RowError as error:
            raise UserError(f"{table.origin(index)} {error}") from None
        if self._config.system_prompt and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        return Task(table.origin(index), messages, answer, row)

    def longest(self, n: int) -> list[int]:
        """The indices of the `n` prompts with the most characters, longest first."""
        return np.argsort(-np.asarray(self._lengths), kind="stable")[:n].tolist()

    def _with_images(self, messages: list[Message], listed: list[Any], part: int, index: int) -> list[Message]:
        origin = self._tables[part].origin(index)
        picture = functools.partial(Picture, origin=origin, config=self._config, folder=self._folders[part])
        return with_images(messages, listed, picture)

    def _scan(self, part: int) -> str:
        """Check and measure a table's prompts, and the headers of their images. Returns the prompts' column."""
        table, start, default_system = self._tables[part], len(self._lengths), self._config.system_prompt or ""
        try:
            key = self._config.prompt_key or find_prompt_column(table.row(0))
            if lookup(table.row(0), key) is None and self._config.prompt_key:
                raise RowError(f"has no prompt in `{key}` (data.prompt_key). Its columns: {', '.join(table.row(0))}.")
            image_names = [self._config.image_key] if self._config.image_key else IMAGE_NAMES
            if plain := plain_prompts(table, key, len(default_system), without=image_names):
                self._lengths.extend(plain.lengths)
                self.prompt_hashes.extend(hash((text.strip(),)) for text in plain.texts())
                return key
            for index, (row, listed) in enumerate(self._rows_and_images(table, key)):
                messages, system, text = read_messages(row, key), default_system, ""
                pictures = []
                for message in messages:
                    if message["role"] == "system":
                        system = message_text(message)
                    else:
                        text += message_text(message)
                if len(text) + len(system) > MAX_ROW_CHARS:
                    raise RowError(f"has a prompt over the limit of {MAX_ROW_CHARS:,} characters. Shorten it.")
                if listed or any(isinstance(message.get("content"), list) for message in messages):
                    pictures = [item["image"] for item in image_parts(self._with_images(messages, listed, part, index))]
                if pictures:
                    self.first_with_image = self.first_with_image or table.origin(index)
                elif "<image>" in text:
                    self.first_lone_marker = self.first_lone_marker or table.origin(index)
                identities = [picture.identity for picture in pictures]
                self._lengths.append(len(text) + len(system) + sum(map(self._characters, pictures)))
                self.prompt_hashes.append(hash((text.strip(), *identities)))
        except RowError as error:
            raise UserError(f"{table.origin(len(self._lengths) - start)} {error}") from None
        return key

    def _rows_and_images(self, table: Table, key: str) -> Iterator[tuple[Row, list[Any]]]:
        rows = table.rows_with(key)
        if table.arrow is None:
            return ((row, listed_images(row, image_column(row, self._config))) for row in rows)
        if (column := image_column(table.arrow.column_names, self._config)) is None:
            return ((row, []) for row in rows)
        return ((row, listed_images(other, column)) for row, other in zip(rows, table.rows_with(column), strict=True))

    def _characters(self, picture: Picture) -> int:
        most = CHARACTERS_PER_TOKEN * self._config.max_image_tokens
        return most if picture.is_remote else min(most, picture.size[0] * picture.size[1] // PIXELS_PER_CHARACTER + 1)


def load_tasks(source: str, config: DataConfig, split: Split) -> TaskSet:
    tables = [table for table in open_source(source, split, config) if len(table)]
    if not tables:
        raise UserError(f"data.{split}: {source} has no rows.")
    tasks = TaskSet(source, tables, config)
    first = tasks[0]
    if config.answer_key and all(task.answer is None for task in itertools.islice(tasks, 1000)):
        raise UserError(
            f"{first.origin} has no answer in `{config.answer_key}` (data.answer_key), nor have the rows after it. "
            f"Its columns: {', '.join(first.columns)}."
        )
    if config.image_key and tasks.first_with_image is None:
        raise UserError(
            f"No row of {source} has an image in `{config.image_key}` (data.image_key). "
            f"Its columns: {', '.join(first.columns)}."
        )
    return tasks


def data_warnings(train: TaskSet, eval: TaskSet | None) -> list[str]:
    """Warnings about what is legal in the data but probably not meant."""
    warnings = []
    for tasks, effect in (
        (train, "An epoch shows a prompt that often, so set the run's length with train.steps, not train.epochs."),
        (eval, "Repeats slow the evaluation and make it look surer than it is; to sample again, use eval.samples."),
    ):
        if tasks is not None and len(tasks) >= 1.25 * (distinct := len(np.unique(tasks.prompt_hashes))):
            warnings.append(
                f"{tasks.source} has many duplicates: {len(tasks):,} rows hold {distinct:,} distinct prompts, "
                f"each {len(tasks) / distinct:.1f} times on average. {effect}"
            )
        if tasks is not None and tasks.first_lone_marker:
            warnings.append(
                f"{tasks.first_lone_marker} has <image> in its prompt and no image, so the model reads that as text. "
                "If a column holds images, name it in data.image_key."
            )
    if eval is not None and len(shared := np.flatnonzero(np.isin(eval.prompt_hashes, train.prompt_hashes))):
        warnings.append(
            f"Training and evaluation data overlap: {len(shared):,} of the {len(eval):,} prompts in {eval.source} "
            f"are also in {train.source}, the first at {eval[shared[0]].origin}. Scores on them are not held out."
        )
    return warnings
