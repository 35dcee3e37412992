"""The trainer's end of one engine process."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from megatron_rl.rollout.protocol import Generation, Launch, Request
from model_bridges.errors import RunError

LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
"""An engine that saw these would try to join the trainer's process group."""


class EngineProcess:
    """Starts at once. Calls wait until the engine is up, and fail when its process ends."""

    def __init__(self, launch: Launch, log: Path, environment: Mapping[str, str]) -> None:
        self._log, self._loop = log, asyncio.get_running_loop()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._unsent: dict[int, Request] = {}
        self._ids = itertools.count()
        self._failure: Exception | None = None
        self._connection, theirs = Pipe()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
        log.parent.mkdir(parents=True, exist_ok=True)
        with theirs, log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "megatron_rl.rollout.serving", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=inherited | {"PYTHONPATH": os.pathsep.join(sys.path), **environment},
                start_new_session=True,
            )
        self._send(launch)
        threading.Thread(target=self._read, daemon=True).start()

    async def generate(self, request: Request) -> Generation:
        key, reply = self._expect()
        if not self._unsent:
            # What is asked in one turn of the event loop travels, and is batched, together.
            self._loop.call_soon(self._flush)
        self._unsent[key] = request
        return await reply

    async def call(self, method: str, *arguments: Any) -> Any:
        """Any other method of the `Backend`."""
        key, reply = self._expect()
        self._send((key, method, arguments))
        return await reply

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _expect(self) -> tuple[int, asyncio.Future[Any]]:
        if self._failure:
            raise self._failure
        key = next(self._ids)
        self._waiting[key] = self._loop.create_future()
        return key, self._waiting[key]

    def _flush(self) -> None:
        self._send((None, "add", (self._unsent,)))
        self._unsent = {}

    def _send(self, message: Any) -> None:
        # The reading thread reports an engine's death, with its cause.
        with contextlib.suppress(ConnectionError):
            self._connection.send(message)

    def _read(self) -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            try:
                while isinstance(message := self._connection.recv(), dict):
                    self._loop.call_soon_threadsafe(self._resolve, message)
            except (EOFError, OSError):
                message = RunError("The engine's process ended; the system may have killed it for lack of memory.")
            self._loop.call_soon_threadsafe(self._fail, type(message)(f"{message} The engine's log is {self._log}."))

    def _resolve(self, replies: dict[int, Any]) -> None:
        for key, value in replies.items():
            if not (reply := self._waiting.pop(key)).done():
                reply.set_result(value)

    def _fail(self, failure: Exception) -> None:
        self._failure = failure
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(failure)
