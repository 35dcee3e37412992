"""These engines are run by `serve`. Rank 0 finds them and syncs them; every rank sends them requests."""

import asyncio
import contextlib
import itertools
import logging
import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.config import RolloutConfig
from megatron_rl.engines import messages
from megatron_rl.engines.pool import surviving
from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.engines.registry import Registry
from megatron_rl.engines.rpc import network
from megatron_rl.engines.rpc.client import EngineClient, EngineLost
from megatron_rl.weight_sync import transports
from megatron_rl.weight_sync.plan import Feed
from megatron_rl.weight_sync.transports import ByFolder
from model_bridges.errors import RunError, UserError
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

logger = logging.getLogger(__name__)


class Server(EngineClient):
    address: str
    terms: dict[str, Any]


class Remote:
    def __init__(self, spec: EngineSpec, rollout: RolloutConfig, output_dir: Path) -> None:
        self._rollout, self._terms, self._registry = rollout, spec.terms(), Registry(output_dir)
        self._servers: dict[str, Server] = {}
        self._joining: dict[str, asyncio.Task[Server | None]] = {}
        self._buffers: list[Tensor] = []
        self._broadcast: transports.Broadcast | None = None
        self._members: list[Server] = []
        self._has_discovered, self._place = False, transports.place()
        self._folder = self._registry.folder / "weights"

    def slot(self, group: int) -> int | None:
        return group if group % distributed.size() == distributed.rank() else None

    async def discover(self) -> list[EngineClient]:
        """At the start this waits for every server that answers; later, only if none is left."""
        if distributed.rank():
            return []
        deadline, first = time.monotonic() + self._rollout.engine_timeout, not self._has_discovered
        self._has_discovered = True
        for attempt in itertools.count():
            self._servers = {address: server for address, server in self._servers.items() if not server.failure}
            for address in self._rollout.servers or self._registry.addresses():
                if address not in self._servers and address not in self._joining:
                    self._joining[address] = asyncio.create_task(self._join(address))
            if self._joining:
                await asyncio.wait(self._joining.values(), timeout=None if first else 0.02)
            for address in [address for address, task in self._joining.items() if task.done()]:
                if server := self._joining.pop(address).result():
                    logger.info("Sampling on %s at %s.", server.terms["kind"], address)
                    self._servers[address] = server
                elif first and not attempt:
                    logger.warning("No server of this release answers at %s. Another machine's needs --host.", address)
            if self._servers:
                break
            if time.monotonic() > deadline:
                where = ", ".join(self._rollout.servers) or self._registry.folder
                raise RunError(f"No rollout server came up within rollout.engine_timeout; looked in {where}.")
            if not attempt:
                logger.info("Waiting for a rollout server. `megatron-rl serve` with this config starts them.")
            await asyncio.sleep(1)
        return list(self._servers.values())

    def feeds(self) -> list[Feed]:
        return [(None, [0])]

    async def prepare(self, clients: Sequence[EngineClient], size: int) -> list[Tensor]:
        if not self._buffers:
            self._buffers = [
                torch.empty(size, dtype=torch.uint8, device=distributed.device() if self._place else "cpu")
                for _ in range(2)
            ]
        before = self._members
        while True:
            await self._attach([client for client in clients if isinstance(client, Server) and not client.failure])
            # A broadcast would wait for one that was lost just now, and take the others with it.
            if not any(server.failure for server in self._members):
                break
        if self._members and self._members != before:
            logger.info("Weights go to %d server(s) by %s.", len(self._members), self._transport())
        return self._buffers

    async def deliver(self, buffer: Tensor, entries: Sequence[Entry]) -> None:
        bucket, clients = buffer[: entries[-1].end], self._members
        if all(client.failure for client in clients):
            return
        if self._broadcast is None:
            path = transports.bucket_file(self._folder, entries)
            try:
                await distributed.in_thread(lambda: path.write_bytes(bucket.cpu().numpy().data))
            except OSError as error:
                raise RunError(f"Cannot write the weights to {path.parent}: {error.strerror}.") from None
            await surviving(client.call(messages.Load(list(entries))) for client in clients)
            path.unlink()
            return
        try:
            loads = [client.call(messages.Load(list(entries))) for client in clients]
            await asyncio.gather(distributed.in_thread(self._broadcast.exchange, bucket), *loads)
        except (EngineLost, RuntimeError) as error:
            # The others are waiting in the same group. They give up, and join again for the next attempt.
            for client in clients:
                client.drop(EngineLost(f"The weights' broadcast broke off: {str(error)[:300].rstrip('.')}."))
            self._close_broadcast()

    async def serving(self, synced: Sequence[EngineClient]) -> list[EngineClient]:
        addresses = distributed.gather([client.address for client in synced if isinstance(client, Server)])[0]
        if distributed.rank():
            missing = [at for at in addresses if at not in self._servers or self._servers[at].failure]
            joined = await asyncio.gather(*map(self._connect, missing))
            self._servers |= {server.address: server for server in joined if server}
        return [self._servers[address] for address in addresses if address in self._servers]

    def close(self) -> None:
        for task in self._joining.values():
            task.cancel()
        for server in self._servers.values():
            server.close()
        if self._broadcast:
            self._broadcast.close()
        if distributed.rank() == 0:
            shutil.rmtree(self._registry.folder / "weights", ignore_errors=True)

    def status(self) -> str:
        return f"{len(self._joining)} server(s) are starting"

    async def _attach(self, servers: list[Server]) -> None:
        changed, self._members = servers != self._members, servers
        if changed:
            self._close_broadcast()
        if not servers:
            return
        if self._transport() == "folder":
            # A new name each time, which no cache of a network file system can know.
            shutil.rmtree(self._registry.folder / "weights", ignore_errors=True)
            self._folder = self._registry.folder / "weights" / uuid.uuid4().hex
            self._folder.mkdir(parents=True)
            await surviving(server.call(messages.Attach(ByFolder(str(self._folder)))) for server in servers)
        elif changed:
            hosts = [server.connection.local_host for server in servers]
            host = next((name for name in hosts if name != "::1" and not name.startswith("127.")), hosts[0])
            *firsts, end = itertools.accumulate((server.terms["workers"] for server in servers), initial=1)
            self._broadcast = transports.Broadcast.open(host, end - 1)
            commands = [messages.Attach(self._broadcast.handle(first)) for first in firsts]
            await surviving(map(Server.call, servers, commands))

    def _transport(self) -> str:
        wanted, places = self._rollout.transport, [self._place, *(server.terms["place"] for server in self._members)]
        by_nccl = all(places) and len(set(places)) == len(places)
        if wanted == "broadcast" and any(places) and not by_nccl:
            raise UserError(
                "NCCL needs the trainer and each server on a GPU of its own. Divide the GPUs with "
                "CUDA_VISIBLE_DEVICES, or set rollout.transport=folder."
            )
        return wanted if wanted != "auto" else "broadcast" if by_nccl else "folder"

    def _close_broadcast(self) -> None:
        if self._broadcast:
            # Not awaited: NCCL may wait for a member that is gone.
            distributed.in_thread(self._broadcast.close)
        self._broadcast = None

    async def _connect(self, address: str) -> Server | None:
        timeout = self._rollout.engine_timeout
        try:
            channel = await distributed.in_thread(network.connect, address, self._registry.token, timeout)
        except (OSError, EOFError) as error:
            if isinstance(error, ConnectionRefusedError) and distributed.rank() == 0:
                self._registry.forget(address)
            return None
        server = Server(channel, f"That is the server at {address}.", timeout)
        server.address = address
        return server

    async def _join(self, address: str) -> Server | None:
        with contextlib.suppress(EngineLost):
            if server := await self._connect(address):
                server.terms = await server.call(messages.Describe())
                for name in self._terms.keys() - {"kind", "device", "workers"}:
                    if server.terms.get(name) != self._terms[name]:
                        raise UserError(
                            f"The rollout server at {address} was started with {name}={server.terms.get(name)}, and "
                            f"this run needs {self._terms[name]}. Give `serve` the same release, config and overrides."
                        )
                return server
        return None
