"""These time limits stand still while the engine or the sandbox is awaited, so that their load changes no score."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar


class Limit:
    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self._timeout, self._left, self._pauses, self._open = timeout, seconds, 0, True

    @property
    def expired(self) -> bool:
        return self._timeout.expired()

    def _pause(self, change: int) -> None:
        """Start (+1) or end (-1) a pause. They are counted, as an episode may wait for several things at once."""
        self._pauses += change
        if self._open and not self.expired:
            now, deadline = asyncio.get_running_loop().time(), self._timeout.when()
            self._left = self._left if deadline is None else deadline - now
            self._timeout.reschedule(None if self._pauses else now + self._left)


_limits: ContextVar[tuple[Limit, ...]] = ContextVar("limits", default=())


@contextlib.asynccontextmanager
async def limit(seconds: float) -> AsyncIterator[Limit]:
    """Cancels the block when its time is up, and goes on after it. The caller then looks at `expired`."""
    time_limit = Limit(timeout := asyncio.timeout(seconds), seconds)
    token = _limits.set((*_limits.get(), time_limit))
    try:
        async with timeout:
            yield time_limit
    except TimeoutError:
        if not time_limit.expired:
            raise
    finally:
        time_limit._open = False
        _limits.reset(token)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    limits = _limits.get()
    for time_limit in limits:
        time_limit._pause(1)
    try:
        yield
    finally:
        for time_limit in limits:
            time_limit._pause(-1)
