"""This module lets another thread raise an error in the main one, where code that blocks holds up the event loop."""

import signal
import threading
from collections import deque
from collections.abc import Callable

_SIGNAL = signal.SIGURG
"""Nothing else here uses it, and a process without a handler ignores it."""
_checks: deque[Callable[[], None]] = deque()


def allow() -> None:
    """This has an effect only on the main thread, which alone may handle signals."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(_SIGNAL, _run_checks)


def run_on_main_thread(check: Callable[[], None]) -> None:
    """`check` runs as soon as Python does there, also out of a sleep or a read. What it raises is raised there."""
    if check not in _checks:
        _checks.append(check)
    signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)


def _run_checks(*_: object) -> None:
    while _checks:
        _checks.popleft()()
