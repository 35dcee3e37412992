"""The main program of an engine's process. It ends when the trainer does, however that happens."""

import contextlib
import gc
import os
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from megatron_rl.rollout.protocol import Backend, Launch
from model_bridges.errors import RunError, UserError
from model_bridges.optional import hide_unusable_packages


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection, inbox = Connection(descriptor), queue.SimpleQueue[Any]()
    threading.Thread(target=_read, args=(connection, inbox), daemon=True).start()
    try:
        _serve(_start(inbox.get()), connection, inbox)
    except UserError as error:
        connection.send(error)
    except BaseException as error:
        traceback.print_exc()
        connection.send(RunError(f"The engine failed with {type(error).__name__}: {str(error)[:500].rstrip('.')}."))
    _end()


def _start(launch: Launch) -> Backend:
    hide_unusable_packages()
    if launch.kind == "vllm":
        from megatron_rl.rollout.vllm_backend import VllmBackend

        return VllmBackend(launch)
    from megatron_rl.rollout.transformers_backend import TransformersBackend

    return TransformersBackend(launch)


def _serve(backend: Backend, connection: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    # Decoding makes small objects at a great rate, and each full collection would walk all of the libraries' own.
    gc.freeze()
    gc.set_threshold(50_000)
    while True:
        while not (backend.busy() and inbox.empty()):
            key, method, arguments = inbox.get()
            value = getattr(backend, method)(*arguments)
            if key is not None:
                connection.send({key: value})
        if finished := backend.step():
            connection.send(finished)


def _read(connection: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv())
    _end()


def _end() -> None:
    """With vLLM's workers, which are in this process group."""
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]))
