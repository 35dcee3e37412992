"""The main program of an engine's process. It ends when its parent does, however that happens.

Each client has a thread that reads its messages into one inbox. The main thread alone runs the model and replies.
"""

import contextlib
import gc
import importlib
import itertools
import os
import pkgutil
import queue
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path

from megatron_rl.engines import messages
from megatron_rl.engines.messages import Add, Call, Failure
from megatron_rl.engines.protocol import Backend, EngineSpec
from megatron_rl.engines.rpc import network
from megatron_rl.engines.scheduler import Client, RequestScheduler
from megatron_rl.utils import preemption
from model_bridges.errors import UserError
from model_bridges.runtime.optional import hide_unusable_packages, importing

BACKENDS = {
    "vllm": "megatron_rl.engines.vllm.backend:VllmBackend",
    "vllm_follower": "megatron_rl.engines.vllm.follower:Follower",
    "transformers": "megatron_rl.engines.transformers.backend:TransformersBackend",
}
"""The class for each `EngineSpec.kind`. Only the one that is needed is imported."""
PRELOADED_MODULES = {
    "vllm": ("megatron_rl.engines.vllm.worker", "vllm.models.qwen3_5"),
    "transformers": ("transformers.models.qwen3_5.modeling_qwen3_5",),
}
"""Modules that a backend would import only once it knows its model."""
UNUSED_PACKAGES = ("scipy", "sklearn")
"""Packages that the libraries import if they find them, and that an engine never needs."""
HEARTBEAT_SECONDS = 1.0
"""The time between the counts of its sampled tokens, by which a client also tells a busy engine from a stuck one."""
REPLIES_PER_MESSAGE = 16
"""Sampling masks and routes make replies large. Several small messages then arrive sooner than a single one."""

type Inbox = queue.SimpleQueue[tuple[Client, Add | Call]]


def main(parent_descriptor: int, listener_descriptor: int | None = None) -> None:
    """Run an engine for the parent process. With a listening socket, also serve clients on the network."""
    # An engine must outlive a job scheduler's signal, until the trainer has saved.
    preemption.ignore_signals()
    os.set_inheritable(parent_descriptor, False)
    parent = Client(Connection(parent_descriptor))
    clients: list[Client] = [parent]
    inbox: Inbox = queue.SimpleQueue()
    start_message = Future[messages.Start]()

    def read_parent() -> None:
        try:
            start_message.set_result(messages.receive(parent.connection, messages.Start))
            _read_into(inbox, parent)
        finally:
            _kill_process_group()

    def read_network_client(channel: network.Channel) -> None:
        client = Client(channel)
        clients.append(client)
        _read_into(inbox, client)
        clients.remove(client)

    # These variables select the engine's GPUs, so nothing may have touched CUDA yet.
    introduction = messages.receive(parent.connection, messages.Introduce)
    os.environ.update(introduction.variables)
    threading.Thread(target=read_parent, daemon=True).start()
    _preload_backend(introduction.kind)

    start = start_message.result()
    _redirect_output(Path(start.log))
    if listener_descriptor is not None:
        os.set_inheritable(listener_descriptor, False)
        listener = socket.socket(fileno=listener_descriptor)
        threading.Thread(target=network.accept_forever, args=(listener, start.token, read_network_client)).start()

    try:
        scheduler = RequestScheduler(_create_backend(start.spec), start.spec)
        _serve(scheduler, clients, inbox)
    except UserError as error:
        _send(parent, Failure(str(error), by_user=True))
    except BaseException as error:
        traceback.print_exc()
        failure = f"The engine failed with {type(error).__name__}: {str(error)[:500].rstrip('.')}."
        for client in list(clients):
            _send(client, Failure(failure, by_user=False))
    _kill_process_group()


def _preload_backend(kind: str) -> None:
    """Import a backend's libraries. A spare process does this before it knows its model.

    An error is ignored here. It comes again in `_create_backend`, and is reported then.
    """
    with contextlib.suppress(Exception), importing(without=UNUSED_PACKAGES):
        hide_unusable_packages()
        backend_module = BACKENDS[kind].partition(":")[0]
        for name in (backend_module, *PRELOADED_MODULES.get(kind, ())):
            importlib.import_module(name)


def _redirect_output(log: Path) -> None:
    """Append the output of this process and of its future children to `log`."""
    with log.open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())


def _create_backend(spec: EngineSpec) -> Backend:
    """Build the model, without its weights, from a temporary folder that holds the spec's config files."""
    hide_unusable_packages()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in spec.files.items():
            Path(folder, name).write_bytes(content)
        backend_class = pkgutil.resolve_name(BACKENDS[spec.kind])
        return backend_class(spec, Path(folder))


def _serve(scheduler: RequestScheduler, clients: list[Client], inbox: Inbox) -> None:
    """Handle messages and sample, for ever. Messages go first, so that new requests join the running batch."""
    # Decoding makes small objects at a great rate, and each full collection would walk all of the libraries' objects.
    gc.freeze()
    gc.set_threshold(50_000)
    last_heartbeat = 0.0
    while True:
        if scheduler.busy and inbox.empty():
            for client, generations in scheduler.step().items():
                for replies in itertools.batched(generations.items(), REPLIES_PER_MESSAGE):
                    _send(client, messages.Finished(dict(replies)))
        else:
            _handle_next_message(scheduler, inbox)
        if time.monotonic() > last_heartbeat + HEARTBEAT_SECONDS:
            last_heartbeat = time.monotonic()
            # The list is copied, since the reading threads change it.
            for client in list(clients):
                _send(client, messages.Heartbeat(scheduler.sampled_for(client)))


def _handle_next_message(scheduler: RequestScheduler, inbox: Inbox) -> None:
    """Handle one message, unless none comes within a heartbeat's time."""
    try:
        client, message = inbox.get(timeout=HEARTBEAT_SECONDS)
    except queue.Empty:
        return
    if isinstance(message, Add):
        scheduler.add(client, message.whole())
    else:
        _send(client, scheduler.answer(client, message))


def _read_into(inbox: Inbox, client: Client) -> None:
    """Queue a client's messages until it disconnects, or sends one that cannot be read."""
    with contextlib.suppress(EOFError, OSError):
        try:
            while True:
                inbox.put((client, messages.receive(client.connection, Add | Call)))
        except messages.Unreadable as error:
            print(f"A client is disconnected. {error}", file=sys.stderr)
    client.is_open = False


def _send(client: Client, message: messages.Message) -> None:
    with contextlib.suppress(OSError):  # Its reading thread notices a client that has gone.
        messages.send(client.connection, message)


def _kill_process_group() -> None:
    """End this process together with vLLM's workers, which are in its process group."""
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
