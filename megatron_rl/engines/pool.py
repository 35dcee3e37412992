"""A pool knows how a rank's engines start and how weights reach them. `Colocated` runs them on the trainer's GPUs."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from megatron_rl.engines import children, messages, process
from megatron_rl.engines.placement import Placement
from megatron_rl.engines.rpc.client import EngineClient, EngineGroup, surviving
from megatron_rl.weight_sync.check import Held
from megatron_rl.weight_sync.plan import Destination
from megatron_rl.weight_sync.transports.ipc import IpcSender
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

logger = logging.getLogger(__name__)


class EnginePool(Protocol):
    """Starts or finds a rank's engines, and brings weights to them.

    The methods are collective unless they say otherwise. An engine that is lost on the way is skipped, and its client
    keeps the `failure`.
    """

    def slot(self, group: int) -> int | None:
        """Return a number that selects the group's engine, or None if another rank samples it. Not collective."""

    async def discover(self) -> list[EngineClient]:
        """Return the engines that this rank is to sync, once they are up. Lost ones are replaced or left out."""

    def destinations(self) -> list[Destination]:
        """Return which ranks' buffers must get which slices. The same list object comes back until that changes."""

    async def prepare(self, clients: Sequence[EngineClient], size: int) -> list[Tensor]:
        """Open the transport for buckets of up to `size` bytes, and return the buffers to fill in turn."""

    async def deliver(self, buffer: Tensor, entries: Sequence[Entry]) -> None:
        """Have the engines load the bucket that is in `buffer`."""

    async def finish_delivering(self) -> None:
        """Free what the transport need not keep until the next sync. The engines allocate their cache after this."""

    async def serving(self, synced: Sequence[EngineClient]) -> list[EngineClient]:
        """Return the engines to which this rank sends requests after a sync."""

    def name_of(self, client: EngineClient) -> str:
        """Return a name that tells a user where an engine is. Every rank has the same name for it. Not collective."""

    def close(self) -> None:
        """End this rank's engines, or its connections to them. Not collective."""

    def status(self) -> str:
        """Say what the engines are doing while they start. Not collective, and safe in any thread."""


class Colocated:
    """The `EnginePool` of engines on the trainer's GPUs. The constructor starts them, and is collective.

    Of each `rollout.tp` consecutive ranks, the first is the leader: it runs the engine's processes and sends them
    requests. In a sync, each rank gathers the slices of the worker on its own GPU, which reads them from its buffer.
    """

    def __init__(self, placement: Placement, logs: Path, timeout: float) -> None:
        self._placement = placement
        self._logs = logs
        self._timeout = timeout
        self._was_up = False
        """Whether the engines have come up once."""
        self._held: list[Held | None] = [None]
        """What each of an engine's workers holds. None stands for everything."""
        self._destinations: list[Destination] = []
        self._attached: set[EngineClient] = set()
        """The engines that have mapped the sync's buffers."""
        count = placement.processes if placement.leads else 0
        self.processes = [self._start(index) for index in range(count)]
        children.dismiss_spares()
        self._sender = IpcSender(placement.tp)

    def slot(self, group: int) -> int | None:
        tp = self._placement.tp
        leaders = distributed.size() // tp
        slot, leader = divmod(group, leaders)
        return slot if leader * tp == distributed.rank() else None

    async def discover(self) -> list[EngineClient]:
        await self._bring_up()
        if self.processes and self._placement.tp > 1 and not self._was_up:
            answer = await self.processes[0].call(messages.Locate())
            self._held = list(messages.typed(answer, list[Held]))
        self._was_up = True
        return list(self.processes)

    def destinations(self) -> list[Destination]:
        if not self._destinations:
            # All engines are sharded as rank 0's is.
            held_by_worker = distributed.broadcast(self._held if distributed.rank() == 0 else [])
            workers = len(held_by_worker)
            self._destinations = [
                (held, range(worker, distributed.size(), workers)) for worker, held in enumerate(held_by_worker)
            ]
        return self._destinations

    async def prepare(self, clients: Sequence[EngineClient], size: int) -> list[Tensor]:
        buffer, handles = self._sender.share(size)
        new_clients = [client for client in clients if client not in self._attached]
        await surviving(client.call(messages.Attach(handles)) for client in new_clients)
        self._attached = set(clients)
        return [buffer]

    async def deliver(self, buffer: Tensor, entries: Sequence[Entry]) -> None:
        await self._sender.send(buffer, entries, EngineGroup(self._attached))

    async def finish_delivering(self) -> None:
        if self._placement.keeps_sync_buffer:
            return
        attached = self._attached
        self._attached = set()
        with self._sender.withdrawing():
            await surviving(client.call(messages.Detach()) for client in attached)

    async def serving(self, synced: Sequence[EngineClient]) -> list[EngineClient]:
        return list(synced)

    def name_of(self, client: EngineClient) -> str:
        index = next(index for index, engine in enumerate(self.processes) if engine is client)
        device = f"{distributed.device()} on {socket.gethostname()}"
        return f"the engine of rank {distributed.rank()} ({device}, log {self._log_file(index)})"

    def close(self) -> None:
        for engine in self.processes:
            engine.close()
        self._sender.close()

    def status(self) -> str:
        return self.processes[0].last_words() if self.processes else ""

    async def _bring_up(self) -> None:
        """Wait until the engines are up. A lost one is started again only now, when the trainer has made room."""
        if self._was_up:
            self._restart_lost()
            await surviving(self._describe())
            return
        # A first start gets a second try, since engines that start together may race for a port.
        await surviving(self._describe())
        for engine in self.processes:
            if engine.failure:
                logger.warning("%s It is started once more.", engine.failure)
        self._restart_lost()
        # A second failure ends the run.
        answers = await asyncio.gather(*self._describe())
        if answers and answers[0]["description"]:
            logger.info("%s", answers[0]["description"])

    def _describe(self) -> list[asyncio.Future[Any]]:
        """Ask each engine for its settings. It answers once it is up."""
        return [engine.call(messages.Describe()) for engine in self.processes]

    def _restart_lost(self) -> None:
        self.processes = [
            self._start(index) if engine.failure else engine for index, engine in enumerate(self.processes)
        ]

    def _start(self, index: int) -> process.EngineProcess:
        gpus = process.local_gpus(self._placement.tp)
        return process.EngineProcess(self._placement.spec, gpus, self._log_file(index), timeout=self._timeout)

    def _log_file(self, index: int) -> Path:
        return self._logs / f"engine_{distributed.rank()}_{index}.log"
