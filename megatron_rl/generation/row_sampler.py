"""`RowSampler` keeps a bounded number of rows in flight on all ranks, and hands the finished ones to rank 0."""

import asyncio
import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from megatron_rl.engines.router import Router
from model_bridges.errors import RunError, UserError
from model_bridges.runtime import distributed

POLL_SECONDS = 0.25
"""The ranks meet at least this often. A finished row's place stays empty until they do."""
REFILL_SHARE = 0.25
"""They meet sooner once this share of each rank's rows has finished, so that short responses keep the engines full.

Refilling each place at once would put a prefill into most of an engine's steps.
"""
MAX_CONSECUTIVE_FAILURES = 16
"""After this many rows have failed with no success between them, no further row is started."""
logger = logging.getLogger(__name__)


class _RankReport(NamedTuple):
    """What a rank tells the others at each poll."""

    in_flight: int
    succeeded: int
    failures: list[UserError | RunError]
    tokens: int
    has_no_engine: bool


class Row(Protocol):
    """A finished row. It must be picklable."""

    @property
    def number(self) -> int: ...


class RowSampler[R: Row]:
    """Samples the rows with the given numbers, for `generate` and `eval`. The constructor and `poll` are collective.

    A row goes to a rank that has room, and leaves as soon as it is finished, so a long response delays no other row.
    A row that fails is left out, and the others go on.

    Args:
        sample: Samples the row of a number. It returns None to leave the row out.
        rows: The numbers, which are the same on all ranks.
        router: Reaches the engines that `sample` uses. If it uses none, rank 0 samples all rows.
        rows_in_flight: The most rows that are under way on all ranks together.
    """

    def __init__(
        self,
        sample: Callable[[int], Coroutine[Any, Any, R | None]],
        rows: Iterator[int],
        router: Router | None,
        *,
        rows_in_flight: int,
    ) -> None:
        self._sample = sample
        self._rows = rows
        self._router = router
        self._sampling_ranks = [0]
        if router:
            # Of the ranks that share one engine, only the first sends it requests.
            has_engine = any(router.pool.slot(number) is not None for number in range(distributed.size()))
            self._sampling_ranks = [rank for rank, samples in enumerate(distributed.gather(has_engine)) if samples]
        self._rows_per_rank = math.ceil(rows_in_flight / len(self._sampling_ranks))
        self._tasks: set[asyncio.Task[R | None]] = set()
        self._consecutive_failures = 0
        self.is_stopping = False
        """Whether failures have ended the job. No further row is started."""
        self.is_done = False
        """Whether no row is in flight, and none will be started."""
        self.first_failure: UserError | RunError | None = None
        self.failed_rows = 0
        self.tokens = 0
        """The number of tokens that the present engines have sampled."""

    async def poll(self) -> list[R]:
        """Wait briefly, and start rows in place of the finished ones. Rank 0 gets those, and the others get none."""
        await self._wait_for_free_places()
        finished, failures = self._take_finished()
        tokens = self._router.sampled if self._router else 0
        has_no_engine = self._router is not None and self._router.starved
        report = _RankReport(len(self._tasks), len(finished), failures, tokens, has_no_engine)
        reports = await distributed.in_thread(distributed.gather, report)
        self.tokens = sum(report.tokens for report in reports)
        self._note_failures(reports)
        started = 0 if self.is_stopping else self._start_rows(reports)
        self.is_done = not started and not any(report.in_flight for report in reports)

        senders = {(rank, 0) for rank, report in enumerate(reports) if report.succeeded}
        received = await distributed.in_thread(distributed.send_pairwise, senders, lambda _: finished)
        if self._router and any(report.has_no_engine for report in reports):
            await self._router.restore()
        return sorted(itertools.chain.from_iterable(received), key=lambda row: row.number)

    def cancel(self) -> None:
        """Give up this rank's rows in flight."""
        for task in self._tasks:
            # asyncio would print the error of a row that has failed since the last poll, unless it is read.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            task.cancel()

    async def _wait_for_free_places(self) -> None:
        """Wait until `REFILL_SHARE` of this rank's rows have finished, but no longer than `POLL_SECONDS`."""
        unfinished = self._tasks
        most_unfinished = (1 - REFILL_SHARE) * len(self._tasks)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                while len(unfinished) > most_unfinished:
                    _, unfinished = await asyncio.wait(unfinished, return_when=asyncio.FIRST_COMPLETED)

    def _take_finished(self) -> tuple[list[R], list[UserError | RunError]]:
        """Return this rank's finished rows and failures. An error that is not one of ours is raised."""
        finished = []
        failures: list[UserError | RunError] = []
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            try:
                row = task.result()
            except (UserError, RunError) as error:
                failures.append(error)
                continue
            if row is not None:
                finished.append(row)
        return finished, failures

    def _note_failures(self, reports: Sequence[_RankReport]) -> None:
        """Count the failed rows, and decide whether to stop. A `RunError` is not one row's fault, so it stops."""
        failures = [failure for report in reports for failure in report.failures]
        self.failed_rows += len(failures)
        self._consecutive_failures += len(failures)
        if any(report.succeeded for report in reports):
            self._consecutive_failures = 0
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            self.is_stopping = True
        for failure in failures:
            if isinstance(failure, RunError) and not isinstance(self.first_failure, RunError):
                self.first_failure = failure
                self.is_stopping = True
            elif self.first_failure is None:
                self.first_failure = failure
                if distributed.rank() == 0:
                    logger.warning("%s\nA row that fails is left out, and the others go on.", failure)

    def _start_rows(self, reports: Sequence[_RankReport]) -> int:
        """Deal the next rows out to the ranks that have room, in turn. Return how many all ranks have started."""
        free_places = [
            rank
            for place in range(self._rows_per_rank)
            for rank in self._sampling_ranks
            if place >= reports[rank].in_flight
        ]
        dealt = list(zip(free_places, self._rows, strict=False))
        for rank, number in dealt:
            if rank == distributed.rank():
                self._tasks.add(asyncio.create_task(self._sample(number)))
        return len(dealt)
