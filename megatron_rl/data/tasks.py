"""`TaskSet`, the data set for RL and evaluation, and the warnings about its rows."""

import copy
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_rl.config import DataConfig
from megatron_rl.data.dataset import TableDataset
from megatron_rl.data.sources import Split, open_source
from megatron_rl.data.table import Table
from megatron_rl.data.table_scan import TableScan
from megatron_rl.records import Task
from model_bridges.errors import UserError

_DUPLICATE_WARNING_RATIO = 1.25
"""A set gets a warning if it has at least this many rows per distinct prompt."""


class TaskSet(TableDataset, Sequence[Task]):
    """A data set as a sequence of tasks, each of which is built when it is asked for.

    The constructor reads every row once, so that a bad row stops the run at its start and not hours later. It does not
    tokenize prompts or decode images.
    """

    def __init__(self, source: str, split: Split, tables: Sequence[Table], config: DataConfig) -> None:
        super().__init__(source, split, tables)
        self._scans = [TableScan(table, config) for table in tables]
        self._system_prompt: str | None = None
        self.lengths = np.concatenate([scan.lengths for scan in self._scans], dtype=np.int64)
        """Each prompt's length in bytes, which is an upper bound on its tokens apart from the chat template's."""
        self.prompt_hashes = np.concatenate([scan.prompt_hashes for scan in self._scans], dtype=np.int64)
        """They are comparable only within this process."""
        self.answer_columns = _unique(name for scan in self._scans for name in scan.answer_columns)
        for scan in self._scans:
            self.first_with_media = scan.first_with_media | self.first_with_media
            for remark, origin in scan.remarks.items():
                self.remarks.setdefault(remark, origin)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        table_number, row_index = self._locate(int(self._row_ids[index]))
        return self._add_system_prompt(self._scans[table_number].task(row_index))

    def examples(self) -> list[Task]:
        """Return the source's first task of each shape, meaning each combination of columns and message roles.

        Rewards and chat templates accept or refuse all rows of one shape alike, so checking these is enough.
        """
        tasks = [scan.task(index) for scan in self._scans for index in scan.first_of_shape.values()]
        return [self._add_system_prompt(task) for task in tasks]

    def longest(self, count: int) -> list[int]:
        """Return the indices of the `count` longest prompts, longest first."""
        return np.argsort(-self.lengths, kind="stable")[:count].tolist()

    def describe(self) -> str:
        """Return a line for the log that names the files and columns that were read."""
        prompts = ", ".join(_unique(name for scan in self._scans for name in scan.prompt_columns))
        answers = ", ".join(self.answer_columns) or "none"
        return f"{self._describe_rows()}. Prompts: {prompts}. Answers: {answers}."

    def subset(self, indices: ArrayLike, *, source: str | None = None) -> Self:
        kept = np.asarray(indices, dtype=np.int64)
        view = super().subset(kept, source=source)
        view.lengths = self.lengths[kept]
        return view

    def with_system_prompt(self, text: str) -> Self:
        """Return a view in which every task without a system message has this one."""
        view = copy.copy(self)
        view.lengths = self.lengths + len(text.encode())
        view._system_prompt = text
        return view

    def _selection_checksum(self, indices: NDArray[np.int64]) -> int:
        return zlib.crc32(indices.tobytes())

    def _add_system_prompt(self, task: Task) -> Task:
        if self._system_prompt is None or any(message["role"] == "system" for message in task.messages):
            return task
        return replace(task, messages=[{"role": "system", "content": self._system_prompt}, *task.messages])


def load_tasks(source: str, config: DataConfig, split: Split) -> TaskSet:
    """Open a source and check all of its rows. A problem raises `UserError`, which names the file and the row."""
    tables = [table for table in open_source(source, split, config) if len(table) > 0]
    tasks = TaskSet(source, split, tables, config)
    first = tasks[0]
    if config.answer_key and not tasks.answer_columns:
        raise UserError(
            f"{first.origin} has no answer in `{config.answer_key}` (data.answer_key), nor have the rows after it. "
            f"Its columns: {', '.join(first.columns)}."
        )
    tasks.check_media_keys(config)
    return tasks


def data_warnings(train: TaskSet, held_out: TaskSet | None) -> list[str]:
    """Return warnings about what is valid in the data but probably unintended: duplicates, unread columns, overlap."""
    advice = "An epoch shows a prompt that often, so set the run's length with train.steps, not train.epochs."
    warnings = _warnings_for_set(train, duplicate_advice=advice)
    if held_out is None:
        return warnings
    advice = "Repeats slow the evaluation, and weigh more in it; to sample again, use eval.samples."
    warnings += _warnings_for_set(held_out, duplicate_advice=advice)

    shared = np.flatnonzero(np.isin(held_out.prompt_hashes, train.prompt_hashes))
    if len(shared) > 0:
        warnings.append(
            f"Training and evaluation data overlap: {len(shared):,} of the {len(held_out):,} prompts in "
            f"{held_out.source} are also in {train.source}, the first at {held_out[shared[0]].origin}. "
            "Scores on them are not held out."
        )
    return warnings


def _warnings_for_set(tasks: TaskSet, *, duplicate_advice: str) -> list[str]:
    warnings = []
    distinct = len(np.unique(tasks.prompt_hashes))
    if len(tasks) >= _DUPLICATE_WARNING_RATIO * distinct:
        warnings.append(
            f"{tasks.source} has many duplicates: {len(tasks):,} rows hold {distinct:,} distinct prompts, "
            f"each {len(tasks) / distinct:.1f} times on average. {duplicate_advice}"
        )
    warnings += [f"{origin} {remark}." for remark, origin in tasks.remarks.items()]
    return warnings


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
