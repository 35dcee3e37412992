"""Keep held-out rows out of training: split `data.holdout` off, and remove the rows that both splits have."""

import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from megatron_rl.config import DataConfig
from megatron_rl.data.dataset import TableDataset
from megatron_rl.data.sources import Split
from megatron_rl.data.tasks import TaskSet, load_tasks
from model_bridges.errors import UserError

_SPLIT_SEED = 0x401D
"""The split does not follow the run's seed, so that runs with different seeds are evaluated on the same rows."""
logger = logging.getLogger(__name__)


def held_out_rows(count: int, holdout: float, source: str) -> list[int]:
    """Return the sorted indices of the held-out rows among the `count` rows of `source`.

    `holdout` is a number of rows, or a share below 1. Each row gets a random sort key that depends only on its index,
    so appending rows to a file changes the choice among the earlier ones as little as possible.
    """
    held_out_count = int(holdout) if holdout >= 1 else max(1, round(holdout * count))
    if held_out_count >= count:
        raise UserError(
            f"data.holdout={holdout:g} leaves none of the {count:,} rows of {source} to train on. Lower it."
        )
    sort_keys = np.random.PCG64(_SPLIT_SEED).random_raw(count)
    return sorted(sort_keys.argsort(kind="stable")[:held_out_count].tolist())


def split_off[D: TableDataset](rows: D, holdout: float) -> dict[Split, D]:
    """Divide `rows` into both splits, as `data.holdout` says."""
    held_out = held_out_rows(len(rows), holdout, rows.source)
    return {
        "train": rows.subset(np.setdiff1d(np.arange(len(rows)), held_out)),
        "eval": rows.subset(held_out, source=f"the data.holdout of {rows.source}"),
    }


def load_splits(data: DataConfig, splits: Sequence[Split]) -> dict[Split, TaskSet]:
    """Load those of `splits` that the config sets. Without `data.eval`, `data.holdout` splits the eval rows off."""
    if data.holdout and data.train is not None and data.eval is None:
        subsets = split_off(load_tasks(data.train, data, "train"), data.holdout)
        return {split: subsets[split] for split in splits}
    sources = {split: getattr(data, split) for split in splits}
    return {split: load_tasks(source, data, split) for split, source in sources.items() if source is not None}


def holds_rows_out(splits: Mapping[Split, TableDataset]) -> bool:
    """Return whether a data set is evaluated, and on another source than it trains on."""
    if "eval" not in splits:
        return False
    return "train" not in splits or not _is_same_source(splits["train"], splits["eval"])


def without_held_out[D: TableDataset](train: D, held_out: D, variant_of: Callable[[D, int], Hashable]) -> D:
    """Return `train` without the tasks that `held_out` has too, unless both are the same source.

    `variant_of` takes a set and a row's index, and returns what defines that row's task besides its prompt.
    """
    if _is_same_source(train, held_out):
        return train
    left_out = _overlapping_rows(train, held_out, variant_of)
    if not left_out:
        return train
    if len(left_out) == len(train):
        raise UserError(
            f"Every prompt of {train.source} is also in {held_out.source}, so nothing is left to train on. Use "
            "data.holdout instead of data.eval, or set eval.exclude_from_training=false to train on them anyway."
        )
    logger.info(
        "%s rows of %s are left out of training, since %s has their prompts. The first is %s.",
        f"{len(left_out):,}",
        train.source,
        held_out.source,
        train.origin(min(left_out)),
    )
    return train.subset(np.setdiff1d(np.arange(len(train)), left_out))


def without_held_out_tasks(train: TaskSet, held_out: TaskSet, *, prompt_is_the_task: bool) -> TaskSet:
    """Apply `without_held_out` to the tasks of RL.

    `prompt_is_the_task` is false for an environment that may build its problem from a row's other columns.
    """
    return without_held_out(train, held_out, functools.partial(_task_variant, prompt_is_the_task=prompt_is_the_task))


def _is_same_source(one: TableDataset, other: TableDataset) -> bool:
    """Return whether the config names one source for both, however it spells the path."""
    return Path(one.source).expanduser().resolve() == Path(other.source).expanduser().resolve()


def _overlapping_rows[D: TableDataset](train: D, held_out: D, variant_of: Callable[[D, int], Hashable]) -> list[int]:
    """Return the indices of the training rows that count as one of the held-out tasks."""
    shared_prompts = np.intersect1d(train.prompt_hashes, held_out.prompt_hashes).tolist()

    def variants_by_prompt(rows: D) -> dict[int, dict[int, Hashable]]:
        """Return `{prompt hash: {row index: variant}}` for the rows whose prompts both sets have."""
        variants: dict[int, dict[int, Hashable]] = {prompt: {} for prompt in shared_prompts}
        for row in np.flatnonzero(np.isin(rows.prompt_hashes, shared_prompts)).tolist():
            variants[int(rows.prompt_hashes[row])][row] = variant_of(rows, row)
        return variants

    held_out_variants = variants_by_prompt(held_out)
    overlapping = []
    for prompt, variants in variants_by_prompt(train).items():
        # A prompt such as "Play the game." stands for many tasks, of which only the equal ones overlap.
        is_one_task = len(set(variants.values())) == 1
        evaluated = set(held_out_variants[prompt].values())
        overlapping += [row for row, variant in variants.items() if is_one_task or variant in evaluated]
    return overlapping


def _task_variant(tasks: TaskSet, index: int, *, prompt_is_the_task: bool) -> int:
    """Return a hash of a task's system messages and answer, or of all its columns if those may shape the problem."""
    task = tasks[index]
    if not prompt_is_the_task:
        return hash(repr(task.columns))
    system_messages = [message["content"] for message in task.messages if message["role"] == "system"]
    return hash(repr((system_messages, task.answer)))
