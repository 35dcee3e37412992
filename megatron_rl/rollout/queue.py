"""The queue holds the groups that are being sampled on all ranks, and returns them in the order of their start."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from megatron_rl.engines.router import Router
from megatron_rl.records import Group, Trajectory
from megatron_rl.rollout.collector import Collector, Prompt, Sampling
from megatron_rl.rollout.metadata import all_gather_metadata
from megatron_rl.utils import preemption, progress
from model_bridges.errors import RunError, UserError
from model_bridges.runtime import distributed

POLL_SECONDS = 1.0
STILL_POLLS = 10
"""Once a stop is asked for, the wait ends after this many polls without a new token or a finished group."""

type Rollout = asyncio.Task[list[Trajectory]]
type OnEarlyGroups = Callable[[list[Group]], Awaitable[None]]
"""A collective function that works on some finished groups while others are still being sampled."""


class RolloutQueue:
    """A queue of groups, which every rank fills with the same prompts. Each group is sampled by one rank.

    Taking the groups that finish first would favour short responses, so they leave in the order of their start.
    """

    def __init__(self, collector: Collector, router: Router) -> None:
        self._collector = collector
        self._router = router
        self._queue: deque[tuple[Prompt, Rollout | None]] = deque()
        """Each prompt with its task, or with None if another rank samples it."""

    def __len__(self) -> int:
        return len(self._queue)

    def start(self, number: int, prompt: Prompt, sampling: Sampling, seed: Sequence[int]) -> None:
        """Start sampling a group, on the rank that `number` selects in turn.

        A resumed run must give the same numbers, so that it rounds its sums alike.
        """
        slot = self._router.pool.slot(number)
        task = None
        if slot is not None:
            task = asyncio.create_task(self._collector.rollout(self._router, slot, prompt, sampling, seed))
            # Only the first of many failures is raised. asyncio would print the others, unless they are read.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._queue.append((prompt, task))

    async def take(self, count: int, first: int = 0, on_early_groups: OnEarlyGroups | None = None) -> list[Group]:
        """Wait for the next `count` groups, and return them numbered from `first`. This is collective.

        Of a group that another rank sampled, a rank gets only the metadata.
        """
        entries = [self._queue.popleft() for _ in range(count)]
        local_tasks = {index: task for index, (_, task) in enumerate(entries) if task}
        groups: dict[int, Group] = {}

        async def gather_new_groups() -> list[Group]:
            finished = {
                index: task.result()
                for index, task in local_tasks.items()
                if index not in groups and _has_succeeded(task)
            }
            gathered = await distributed.in_thread(all_gather_metadata, finished)
            for index, trajectories in gathered.items():
                prompt, _ = entries[index]
                groups[index] = prompt.group(first + index, trajectories)
            return [groups[index] for index in sorted(gathered)]

        async def pass_on_new_groups() -> None:
            if on_early_groups is None:
                return
            new_groups = await gather_new_groups()
            if new_groups:
                await on_early_groups(new_groups)

        await wait_on_all_ranks(self._router, list(local_tasks.values()), after_poll=pass_on_new_groups)
        await gather_new_groups()
        return [groups[index] for index in range(count)]


def _has_succeeded(task: Rollout) -> bool:
    return task.done() and task.exception() is None


class _RankStatus(NamedTuple):
    """What a rank tells the others at each poll."""

    failure: BaseException | None
    finished_tasks: int
    total_tasks: int
    tokens: int
    has_no_engine: bool
    is_asked_to_stop: bool
    must_stop_now: bool


async def wait_on_all_ranks[T](
    router: Router, tasks: Sequence[asyncio.Task[T]], *, after_poll: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Wait until every rank's `tasks` are done, or raise on all ranks if one fails. This is collective.

    The ranks exchange their status about once a second, since replacing a lost engine needs all of them.
    """
    tokens_at_start = router.sampled
    previous_counts = None
    still_polls = 0
    while True:
        if tasks:
            await asyncio.wait(tasks, timeout=POLL_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
        statuses = await distributed.in_thread(distributed.gather, _status(router, tasks, tokens_at_start))
        if any(status.must_stop_now for status in statuses):
            # Even finished groups are given up, since the signal may have ended their tools and sandboxes.
            raise preemption.Stopped
        failures = [status.failure for status in statuses if status.failure]
        if failures:
            raise failures[0]

        finished = sum(status.finished_tasks for status in statuses)
        total = sum(status.total_tasks for status in statuses)
        tokens = sum(status.tokens for status in statuses)
        progress.report(f"{finished}/{total} prompts, {tokens:,} tokens")
        if tokens or finished:
            progress.milestone("The first tokens came")
        if finished == total:
            return

        stands_still = (finished, tokens) == previous_counts
        previous_counts = (finished, tokens)
        is_asked_to_stop = any(status.is_asked_to_stop for status in statuses)
        still_polls = still_polls + 1 if stands_still and is_asked_to_stop else 0
        if still_polls >= STILL_POLLS:
            raise preemption.Stopped
        if any(status.has_no_engine for status in statuses):
            await router.restore()
        if after_poll:
            await after_poll()


def _status[T](router: Router, tasks: Sequence[asyncio.Task[T]], tokens_at_start: int) -> _RankStatus:
    """Return this rank's status. An error that is not one of ours is raised here, with its traceback."""
    finished = [task for task in tasks if task.done()]
    failure = next(filter(None, (task.exception() for task in finished)), None)
    if failure and not isinstance(failure, UserError | RunError):
        raise failure
    return _RankStatus(
        failure=failure,
        finished_tasks=len(finished),
        total_tasks=len(tasks),
        # A lost engine takes its count with it.
        tokens=max(0, router.sampled - tokens_at_start),
        has_no_engine=router.starved,
        is_asked_to_stop=preemption.stop_requested(),
        must_stop_now=preemption.stop_is_urgent(),
    )
