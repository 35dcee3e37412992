"""A data set as a sequence of tasks, checked in one pass and otherwise lazy."""

import bisect
import itertools
from array import array
from collections.abc import Sequence
from typing import overload

import numpy as np

from megatron_rl.config import DataConfig
from megatron_rl.data.rows import (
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
from megatron_rl.records import Task
from model_bridges.errors import UserError


class TaskSet(Sequence[Task]):
    """Every prompt is checked here, so that a bad row stops the run at its start and not hours in."""

    def __init__(self, source: str, tables: Sequence[Table], config: DataConfig) -> None:
        self.source = source
        self._config = config
        self._tables = tables
        self._starts = [0, *itertools.accumulate(map(len, tables))]
        self._lengths = array("q")
        self.prompt_hashes = array("q")
        """Of each prompt without its system message. Comparable only within this process."""
        self._prompt_keys = [self._scan(table) for table in tables]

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
            answer = read_answer(row, self._config.answer_key)
        except RowError as error:
            raise UserError(f"{table.origin(index)} {error}") from None
        if self._config.system_prompt and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        return Task(table.origin(index), messages, answer, row)

    def longest(self, n: int) -> list[int]:
        """The indices of the `n` prompts with the most characters, longest first."""
        return np.argsort(-np.asarray(self._lengths), kind="stable")[:n].tolist()

    def _scan(self, table: Table) -> str:
        """Check and measure a table's prompts. Returns their column."""
        start, default_system = len(self._lengths), self._config.system_prompt or ""
        try:
            key = self._config.prompt_key or find_prompt_column(table.row(0))
            if lookup(table.row(0), key) is None and self._config.prompt_key:
                raise RowError(f"has no prompt in `{key}` (data.prompt_key). Its columns: {', '.join(table.row(0))}.")
            for row in table.rows_with(key):
                system, text = default_system, ""
                for message in read_messages(row, key):
                    if message["role"] == "system":
                        system = message_text(message)
                    else:
                        text += message_text(message)
                if len(text) + len(system) > MAX_ROW_CHARS:
                    raise RowError(f"has a prompt over the limit of {MAX_ROW_CHARS:,} characters. Shorten it.")
                self._lengths.append(len(text) + len(system))
                self.prompt_hashes.append(hash(text.strip()))
        except RowError as error:
            raise UserError(f"{table.origin(len(self._lengths) - start)} {error}") from None
        return key


def load_tasks(source: str, config: DataConfig, split: Split) -> TaskSet:
    tables = [table for table in open_source(source, split, config.prompt_key) if len(table)]
    if not tables:
        raise UserError(f"data.{split}: {source} has no rows.")
    tasks = TaskSet(source, tables, config)
    first = tasks[0]
    if config.answer_key and all(task.answer is None for task in itertools.islice(tasks, 1000)):
        raise UserError(
            f"{first.origin} has no answer in `{config.answer_key}` (data.answer_key), nor have the rows after it. "
            f"Its columns: {', '.join(first.columns)}."
        )
    return tasks


def data_warnings(train: TaskSet, eval: TaskSet | None) -> list[str]:
    """What is legal in the data but probably not meant."""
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
    if eval is not None and len(shared := np.flatnonzero(np.isin(eval.prompt_hashes, train.prompt_hashes))):
        warnings.append(
            f"Training and evaluation data overlap: {len(shared):,} of the {len(eval):,} prompts in {eval.source} "
            f"are also in {train.source}, the first at {eval[shared[0]].origin}. Scores on them are not held out."
        )
    return warnings
