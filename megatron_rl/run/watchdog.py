"""The watchdog ends a job in which a rank has died, frozen or stopped making progress, and names that rank.

Each rank posts its state to the launcher's store from a thread, and reads the others'. Time is counted in beats, so a
job that is suspended as a whole does not take that for a fault.
"""

import asyncio
import contextlib
import json
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from typing import Self

import torch.distributed as dist

from megatron_rl.utils import interrupts
from model_bridges.errors import RankLostError, RunError, UserError
from model_bridges.runtime import distributed

UNSTICK_SECONDS = 5
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    """What a rank posts about itself."""

    beat: int
    meetings: int
    """The number of collectives that it has made."""
    passes: int
    """The number of its forward passes, and of the pieces of checkpoints that it has written."""
    waiting: bool
    """Whether it is inside a collective."""
    process: str
    place: str
    """The file and line that it is executing."""
    failure: str = ""
    """An error that it cannot share through a collective, because the other ranks wait for it in another."""


class Watchdog:
    """Watches all ranks from two threads, for as long as the context lasts. All ranks enter and leave together."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._period = min(1.0, timeout / 10) * (1 + distributed.size() / 128)
        """The seconds per beat. It grows with the job, since every rank reads every other's status."""
        self._beat = 0
        self._passes = 0
        self._last_progress = 0
        """The beat at which any rank last made progress."""
        self._expecting_progress = False
        self._seen: dict[int, tuple[int, Status]] = {}
        """Each rank's last status, and our beat when it was new."""
        self._was_stuck: Status | None = None
        self._failure = ""
        self.on_failure: Callable[[str], object] | None = None
        """Called once, from the watchdog's thread, with any rank's `announce_failure`. It must not block."""
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._exchange, self._judge)]

    def __enter__(self) -> Self:
        interrupts.allow()
        for thread in self._threads if distributed.size() > 1 else self._threads[1:]:
            thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Stop watching. This is collective."""
        if distributed.size() == 1:
            self._stop.set()
            self._threads[1].join()
            return
        silent = None
        if isinstance(error, RuntimeError) and not isinstance(error, UserError | RunError):
            # A broken collective says only that some peer has gone.
            time.sleep(6 * self._period)
            silent = self._silent(beats=4)
        self._stop.set()
        if silent:
            raise RankLostError(f"{silent} has ended, so the job stops. The same command resumes it.") from None
        if error is None:
            self._threads[0].join()
            # The store may be in rank 0's process.
            distributed.barrier()

    def count_pass(self, *_: object) -> None:
        self._passes += 1

    def announce_failure(self, message: str) -> None:
        """Have every rank call its `on_failure`, whatever its main thread is waiting for."""
        self._failure = message

    @contextlib.contextmanager
    def expecting_progress(self) -> Iterator[None]:
        """Treat a lack of progress as a fault inside the block. Loading and exporting a model show none."""
        self._expecting_progress = True
        self._last_progress = self._beat
        try:
            yield
        finally:
            self._expecting_progress = False

    def _exchange(self) -> None:
        """Post this rank's status and read all others. This blocks if the store is frozen, so another thread judges."""
        keys = [f"alive/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{rank}" for rank in range(distributed.size())]
        with contextlib.suppress(dist.DistError):
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            while not self._stop.is_set():
                status = self._status()
                stuck = self._was_stuck
                if stuck and (stuck.meetings, stuck.passes) == (status.meetings, status.passes):
                    # A rank that judges a moment later must still name the place from which this one was freed.
                    status = replace(stuck, beat=status.beat)
                store.set(keys[distributed.rank()], json.dumps(astuple(status)))
                for rank, posted in enumerate(store.multi_get(keys) if store.check(keys) else ()):
                    self._note(rank, Status(*json.loads(posted)))
                self._stop.wait(self._period)

    def _note(self, rank: int, status: Status) -> None:
        _, last = self._seen.get(rank, (0, None))
        if last is None or (status.meetings, status.passes) != (last.meetings, last.passes):
            self._last_progress = self._beat
        if last is None or status.beat != last.beat:
            self._seen[rank] = self._beat, status

    def _judge(self) -> None:
        """Count the beats, and end the job if a rank is silent or none makes progress."""
        limit = self._timeout / self._period
        while not self._stop.wait(self._period):
            self._beat += 1
            if distributed.size() == 1:
                self._note(0, self._status())
            self._pass_failure_on()
            silent = self._silent(limit)
            if silent:
                self._end(f"{silent} has been silent for parallel.timeout ({self._timeout:g} s): it is dead or frozen.")
            if self._expecting_progress and self._seen and self._beat - self._last_progress > limit + 3:
                rank = min(self._seen, key=lambda rank: (self._seen[rank][1].waiting, self._seen[rank][1].meetings))
                self._unstick_or_end(
                    rank,
                    f"No rank has made progress for parallel.timeout ({self._timeout:g} s). {self._name(rank)} is "
                    f"stuck, or furthest behind, at {self._seen[rank][1].place}.",
                )

    def _pass_failure_on(self) -> None:
        failures = [status.failure for _, (_, status) in sorted(dict(self._seen).items()) if status.failure]
        if failures and self.on_failure:
            on_failure = self.on_failure
            self.on_failure = None
            on_failure(failures[0])

    def _silent(self, beats: float) -> str | None:
        """Name a rank that has posted nothing new for `beats` beats, if there is one."""
        seen = dict(self._seen)
        silent = [rank for rank, (beat, _) in seen.items() if self._beat - beat > beats]
        if silent and self._beat - seen[distributed.rank()][0] > beats - 2:
            # Not even our own status comes back, so it is the store that is gone.
            return f"{self._name(0)}, or its machine,"
        return self._name(silent[0]) if silent else None

    def _name(self, rank: int) -> str:
        return f"Rank {rank} ({self._seen[rank][1].process})"

    def _status(self) -> Status:
        # An update or a collective may run in a thread that the main one awaits.
        working = [thread for thread in threading.enumerate() if thread.name == distributed.WORKER]
        # Kept in a variable, the table would hold this very frame, and so the other threads' frames after they end.
        frame = sys._current_frames().get((working or [threading.main_thread()])[-1].ident or 0)
        stack = traceback.StackSummary.extract(traceback.walk_stack(frame), limit=8, lookup_lines=False)
        waiting = any("torch/distributed" in frame.filename or "p2p_communication" in frame.filename for frame in stack)
        place = f"{stack[0].filename}:{stack[0].lineno}" if stack else "an unknown place"
        process = f"process {os.getpid()} on {socket.gethostname()}"
        return Status(
            self._beat, distributed.meetings, self._passes + distributed.writes, waiting, process, place, self._failure
        )

    def _unstick_or_end(self, rank: int, message: str) -> None:
        """Raise an error in a rank that is stuck in Python, so that the run can save. If that fails, end the job."""

        def fail() -> None:
            raise RankLostError(message)

        def fail_again() -> None:
            """Fail the event loop's next task too. The other responses' calls would each block the loop in turn."""
            if asyncio._get_running_loop() and asyncio.current_task():
                fail()

        _, stuck = self._seen[rank]
        self._was_stuck = stuck if rank == distributed.rank() else None
        deadline = time.monotonic() + UNSTICK_SECONDS
        interrupt = fail
        while not stuck.waiting and time.monotonic() < deadline:
            if rank == distributed.rank() and (interrupt is fail or self._status().place == stuck.place):
                interrupts.run_on_main_thread(interrupt)
                interrupt = fail_again
            if self._stop.wait(0.002) or not self._expecting_progress:
                return
        self._end(message)

    def _end(self, message: str) -> None:
        """End this process, with its engines and sandboxes. The main thread cannot be interrupted in a collective."""
        # The launcher ends the other ranks when the first one exits, so few of them repeat the message.
        time.sleep(0 if distributed.rank() < 2 else 5)
        logger.error("%s The job stops; the same command resumes it.", message)
        os._exit(1)
