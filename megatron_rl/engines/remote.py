"""The pool of rollout servers, which `serve` runs. Rank 0 finds and syncs them, and every rank samples on them."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from megatron_rl.config import RolloutConfig
from megatron_rl.engines import messages
from megatron_rl.engines.discovery import Discovery, Server
from megatron_rl.engines.protocol import EngineSpec
from megatron_rl.engines.registry import Registry
from megatron_rl.engines.remote_sender import RemoteWeightSender
from megatron_rl.engines.rpc.client import EngineClient, EngineLost
from megatron_rl.weight_sync.check import Held
from megatron_rl.weight_sync.plan import Destination
from model_bridges.errors import UserError
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

SETTINGS_THAT_MAY_DIFFER = {"kind", "device", "workers"}
"""A server's other settings must equal the run's."""
JOIN_WAIT_SECONDS = 0.02
"""How long a later sync waits for servers that are still starting. They can join at the next one."""

logger = logging.getLogger(__name__)


class Remote:
    """The `EnginePool` of rollout servers. Servers may join or be lost at any time."""

    def __init__(self, spec: EngineSpec, rollout: RolloutConfig, output_dir: Path) -> None:
        registry = Registry(output_dir)
        self._discovery = Discovery(
            configured=rollout.servers,
            registry=registry,
            timeout=rollout.engine_timeout,
            prunes_registry=distributed.rank() == 0,
            kind="rollout server",
            label="the server",
            command="megatron-rl serve",
        )
        self._settings = spec.settings()
        self._servers: dict[str, Server] = {}
        """This rank's connections, by address."""
        self._joining: dict[str, asyncio.Task[Server | None]] = {}
        """On rank 0, the servers that have not answered yet, by address."""
        self._has_discovered = False
        self._sender = RemoteWeightSender(rollout.transport, registry.folder / "weights")

    def slot(self, group: int) -> int | None:
        return group if group % distributed.size() == distributed.rank() else None

    async def discover(self) -> list[EngineClient]:
        """Return the live servers on rank 0, and none on the other ranks.

        The first call waits for every server that answers. Later calls wait only if no server is left.
        """
        if distributed.rank() != 0:
            return []
        look = functools.partial(self._look_for_servers, is_first_call=not self._has_discovered)
        self._has_discovered = True
        return list(await self._discovery.wait_for_servers(look))

    def destinations(self) -> list[Destination]:
        servers = list(self._servers.values()) if distributed.rank() == 0 else []
        return self._sender.destinations(servers)

    async def prepare(self, clients: Sequence[EngineClient], size: int) -> list[Tensor]:
        servers = [client for client in clients if isinstance(client, Server)]
        return await self._sender.prepare(servers, size)

    async def deliver(self, buffer: Tensor, entries: Sequence[Entry]) -> None:
        await self._sender.deliver(buffer, entries)

    async def finish_delivering(self) -> None:
        """Keep the buffers and the connections for the next sync."""

    async def serving(self, synced: Sequence[EngineClient]) -> list[EngineClient]:
        """Connect every rank to the servers that rank 0 has synced, and return those that this rank reaches.

        This is collective.
        """
        synced_addresses = [client.address for client in synced if isinstance(client, Server)]
        addresses = distributed.broadcast(synced_addresses)
        if distributed.rank() != 0:
            missing = [address for address in addresses if not self._is_connected(address)]
            connected = await asyncio.gather(*(self._discovery.connect(address) for address in missing))
            self._servers |= {server.address: server for server in connected if server}
        return [self._servers[address] for address in addresses if address in self._servers]

    def name_of(self, client: EngineClient) -> str:
        assert isinstance(client, Server)
        return client.name

    def close(self) -> None:
        for task in self._joining.values():
            task.cancel()
        for server in self._servers.values():
            server.close()
        self._sender.close()

    def status(self) -> str:
        return f"{len(self._joining)} server(s) are starting"

    def _is_connected(self, address: str) -> bool:
        return address in self._servers and not self._servers[address].failure

    async def _look_for_servers(self, attempt: int, *, is_first_call: bool) -> list[Server]:
        """Forget the lost servers, add those that have come up, and return all live ones."""
        self._servers = {address: server for address, server in self._servers.items() if not server.failure}
        for address in self._discovery.addresses():
            if address not in self._servers and address not in self._joining:
                self._joining[address] = asyncio.create_task(self._join(address))
        if self._joining:
            await asyncio.wait(self._joining.values(), timeout=None if is_first_call else JOIN_WAIT_SECONDS)

        finished = [address for address, task in self._joining.items() if task.done()]
        for address in finished:
            server = self._joining.pop(address).result()
            if server:
                logger.info("Sampling on %s at %s.", server.settings["kind"], address)
                self._servers[address] = server
            elif is_first_call and attempt == 0:
                logger.warning(
                    "No server of this release answers at %s. If it is on another machine, give `serve` a --host.",
                    address,
                )
        return list(self._servers.values())

    async def _join(self, address: str) -> Server | None:
        """Connect to a server, and check that it fits this run. Return None if it does not answer."""
        server = await self._discovery.connect_and_describe(address)
        if server is None:
            return None
        for name, needed in self._settings.items():
            found = server.settings.get(name)
            if name not in SETTINGS_THAT_MAY_DIFFER and found != needed:
                server.close()
                raise UserError(
                    f"The rollout server at {address} was started with {name}={found}, and this run needs {needed}. "
                    "Give `serve` the same release, config and overrides."
                )
        if server.settings["workers"] > 1:
            try:
                server.held = messages.typed(await server.call(messages.Locate()), list[Held])
            except EngineLost:
                return None
        return server
