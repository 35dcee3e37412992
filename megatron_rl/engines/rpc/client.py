"""A client's end of its connection to one engine."""

import asyncio
import contextlib
import itertools
import threading
from typing import Any

from megatron_rl.records import Generation, Request
from model_bridges.errors import RunError, UserError


class EngineLost(RunError):
    """An engine has ended or stopped answering. Another one can take its requests."""


class EngineClient:
    """Calls wait until the engine is up. When it ends, or is silent for `timeout` seconds, they fail."""

    def __init__(self, connection: Any, whereabouts: str, timeout: float) -> None:
        self.connection, self._whereabouts, self._timeout = connection, whereabouts, timeout
        self.failure: Exception | None = None
        self.sampled = 0
        """Tokens for this client, as of the last heartbeat."""
        self.ended = asyncio.Event()
        self._loop, self._ids = asyncio.get_running_loop(), itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._unsent: dict[int, Request] = {}
        threading.Thread(target=self._read, daemon=True).start()

    async def generate(self, request: Request) -> Generation:
        key, reply = self._expect()
        if not self._unsent:
            # What is asked in one turn of the event loop travels, and is batched, together.
            self._loop.call_soon(self._flush)
        self._unsent[key] = request
        return await reply

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Any other method of the `RequestScheduler`. It is sent at once."""
        key, reply = self._expect()
        self._send((key, method, arguments))
        return reply

    def drop(self, failure: Exception) -> None:
        if self.failure is None:
            self.failure = type(failure)(f"{failure} {self._whereabouts}")
            self._resolve(dict.fromkeys(self._waiting, self.failure))
            self.close()
            self.ended.set()

    def close(self) -> None:
        self.connection.close()

    def _expect(self) -> tuple[int, asyncio.Future[Any]]:
        key, reply = next(self._ids), self._loop.create_future()
        if self.failure:
            reply.set_exception(self.failure)
        else:
            self._waiting[key] = reply
        return key, reply

    def _flush(self) -> None:
        self._send((None, "add", (self._unsent,)))
        self._unsent = {}

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # The reading thread reports an engine's death, with its cause.
            self.connection.send(message)

    def _read(self) -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            try:
                while isinstance(message := self._receive(), dict | int):
                    if isinstance(message, int):
                        self.sampled = message
                    else:
                        self._loop.call_soon_threadsafe(self._resolve, message)
            except (EOFError, OSError):
                message = RunError("The engine's process ended; the system may have killed it for lack of memory.")
            failure = message if isinstance(message, UserError) else EngineLost(str(message))
            self._loop.call_soon_threadsafe(self.drop, failure)

    def _receive(self) -> Any:
        if self.connection.poll(self._timeout):
            return self.connection.recv()
        return RunError(f"The engine has been silent for rollout.engine_timeout ({self._timeout:g} s).")

    def _resolve(self, replies: dict[int, Any]) -> None:
        for key, value in replies.items():
            if (reply := self._waiting.pop(key, None)) and not reply.done():
                (reply.set_exception if isinstance(value, Exception) else reply.set_result)(value)
