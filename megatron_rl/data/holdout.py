"""Keep held-out rows out of RL training: split `data.holdout` off, and remove the rows that both splits have."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron_rl.config import DataConfig
from megatron_rl.data.dataset import TableDataset
from megatron_rl.data.sources import Split
from megatron_rl.data.tasks import TaskSet, load_tasks
from megatron_rl.records import Task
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


def load_splits(data: DataConfig, splits: Sequence[Split]) -> dict[Split, TaskSet]:
    """Load those of `splits` that the config sets. Without `data.eval`, `data.holdout` splits the eval rows off."""
    if data.holdout and data.train is not None and data.eval is None:
        tasks = load_tasks(data.train, data, "train")
        held_out = held_out_rows(len(tasks), data.holdout, data.train)
        subsets: dict[Split, TaskSet] = {
            "train": tasks.subset(np.setdiff1d(np.arange(len(tasks)), held_out)),
            "eval": tasks.subset(held_out, source=f"the data.holdout of {data.train}"),
        }
        return {split: subsets[split] for split in splits}
    sources = {split: getattr(data, split) for split in splits}
    return {split: load_tasks(source, data, split) for split, source in sources.items() if source is not None}


def is_same_source(one: TableDataset, other: TableDataset) -> bool:
    """Return whether the config names one source for both, however it spells the path."""
    return Path(one.source).expanduser().resolve() == Path(other.source).expanduser().resolve()


def without_held_out(train: TaskSet, held_out: TaskSet, *, prompt_is_the_task: bool) -> TaskSet:
    """Return `train` without the tasks that `held_out` has too, unless both are the same source.

    `prompt_is_the_task` is false for an environment that may build its problem from a row's other columns.
    """
    if is_same_source(train, held_out):
        return train
    left_out = _overlapping_rows(train, held_out, prompt_is_the_task=prompt_is_the_task)
    if not left_out:
        return train
    if len(left_out) == len(train):
        raise UserError(
            f"Every prompt of {train.source} is also in {held_out.source}, so nothing is left to train on. Use "
            "data.holdout instead of data.eval, or name the same source in both keys to evaluate on the training rows."
        )
    logger.info(
        "%s rows of %s are left out of training, since %s has their prompts. The first is %s.",
        f"{len(left_out):,}",
        train.source,
        held_out.source,
        train[min(left_out)].origin,
    )
    return train.subset(np.setdiff1d(np.arange(len(train)), left_out))


def _overlapping_rows(train: TaskSet, held_out: TaskSet, *, prompt_is_the_task: bool) -> list[int]:
    """Return the indices of the training rows that count as one of the held-out tasks."""
    shared_prompts = np.intersect1d(train.prompt_hashes, held_out.prompt_hashes).tolist()
    train_variants = _variants_by_prompt(train, shared_prompts, prompt_is_the_task=prompt_is_the_task)
    held_out_variants = _variants_by_prompt(held_out, shared_prompts, prompt_is_the_task=prompt_is_the_task)
    overlapping = []
    for prompt, variants in train_variants.items():
        # A prompt such as "Play the game." stands for many tasks, of which only the equal ones overlap.
        is_one_task = len(set(variants.values())) == 1
        evaluated = set(held_out_variants[prompt].values())
        overlapping += [row for row, variant in variants.items() if is_one_task or variant in evaluated]
    return overlapping


def _variants_by_prompt(tasks: TaskSet, prompts: list[int], *, prompt_is_the_task: bool) -> dict[int, dict[int, int]]:
    """Return `{prompt hash: {row index: variant}}` for the rows with one of these prompt hashes.

    A variant is a hash of what defines a task besides its prompt.
    """
    variants: dict[int, dict[int, int]] = {prompt: {} for prompt in prompts}
    for row in np.flatnonzero(np.isin(tasks.prompt_hashes, prompts)).tolist():
        task = tasks[row]
        details = _system_messages_and_answer(task) if prompt_is_the_task else task.columns
        prompt = int(tasks.prompt_hashes[row])
        variants[prompt][row] = hash(repr(details))
    return variants


def _system_messages_and_answer(task: Task) -> tuple[list[object], str | None]:
    system_messages = [message["content"] for message in task.messages if message["role"] == "system"]
    return system_messages, task.answer
