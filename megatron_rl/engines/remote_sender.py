"""This module chooses which ranks send weights to the rollout servers, and by which transport.

If all servers are sharded alike, each of their workers has one sender rank. That rank gathers the slices that the
worker holds, and sends them to that worker of every server. Otherwise rank 0 sends whole tensors to all workers.
Either way, only rank 0 sends commands to the servers.
"""

import logging
import uuid
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.engines import messages
from megatron_rl.engines.discovery import Server
from megatron_rl.engines.rpc.client import EngineGroup, EngineLost, surviving
from megatron_rl.weight_sync import buckets, transports
from megatron_rl.weight_sync.plan import Destination, held_by_worker_of
from megatron_rl.weight_sync.transports.devices import nccl_device_id
from megatron_rl.weight_sync.transports.interface import ServerSender, Topology, TransportBroken
from model_bridges.errors import UserError
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

logger = logging.getLogger(__name__)


class RemoteWeightSender:
    """Sends weight buckets to rollout servers, over the transport that `rollout.transport` names.

    The methods are collective. Rank 0 passes its servers, and the other ranks pass none.
    """

    def __init__(self, transport: str, folder: Path) -> None:
        self._configured_transport = transport
        self._senders = {name: sender_type(folder) for name, sender_type in transports.SERVER_SENDERS.items()}
        self._sender: ServerSender | None = None
        """The transport of the present attempt. It is None if there is no server, or once it has broken."""
        self._servers: list[Server] = []
        """The servers of the present attempt."""
        self._destinations = _whole_from_rank_0()
        self._destinations_have_changed = True
        self._buffers: list[Tensor] = []

    def destinations(self, servers: Sequence[Server]) -> list[Destination]:
        """Choose the sender ranks. The same list object comes back until the choice changes."""
        wanted = _choose_destinations(servers)
        change = wanted if servers and wanted != self._destinations else None
        change = distributed.broadcast(change)
        if change:
            self._destinations = change
            self._destinations_have_changed = True
            self._buffers = []
        return self._destinations

    async def prepare(self, servers: Sequence[Server], size: int) -> list[Tensor]:
        """Connect the transport to the live servers, and return the buffers of `size` bytes to fill in turn."""
        if not self._buffers:
            device = distributed.device() if nccl_device_id() else "cpu"
            # A second buffer lets rank 0 gather the next bucket while one travels. Several sender ranks wait for each
            # other after each bucket, so they could not use it.
            count = 1 if self._is_sharded else 2
            self._buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(count)]
        while True:
            await self._connect([server for server in servers if not server.failure])
            # A broadcast would wait for a server that was lost just now, and the others would time out with it.
            has_lost_one = any(server.failure for server in self._servers)
            if not distributed.broadcast(has_lost_one):
                return self._buffers

    async def deliver(self, buffer: Tensor, entries: Sequence[Entry]) -> None:
        """Have the servers load the bucket of `entries`, of which `buffer` holds this rank's share."""
        takes_part = self._is_sharded or distributed.rank() == 0
        if self._sender is None or not takes_part:
            return
        held = held_by_worker_of(distributed.rank(), self._destinations)
        bucket = buffer[: buckets.share_bytes(entries, held)]
        try:
            await self._sender.send(bucket, entries, EngineGroup(self._servers))
        except TransportBroken as error:
            # The servers give up on this sync, and join again for the next attempt.
            for server in self._servers:
                server.drop(EngineLost(f"{error} A server that took part must join again."))
            self._sender = None
            self._disconnect()

    def close(self) -> None:
        """Close the transports. Not collective."""
        for sender in self._senders.values():
            sender.close()

    @property
    def _sender_ranks(self) -> list[int]:
        return [ranks[0] for _, ranks in self._destinations]

    @property
    def _is_sharded(self) -> bool:
        return len(self._destinations) > 1

    async def _connect(self, servers: list[Server]) -> None:
        """Choose the transport, open its sending ends, and have the servers open theirs."""
        devices_by_rank = distributed.gather(nccl_device_id())
        transport = None
        with distributed.raise_on_all_ranks():
            if servers:
                transport = self._choose_transport([devices_by_rank[rank] for rank in self._sender_ranks], servers)
        # Only rank 0 knows the servers.
        transport, topology = distributed.broadcast((transport, self._topology(servers)))
        self._servers = servers
        self._destinations_have_changed = False

        if topology.has_changed:
            self._disconnect()
        self._sender = self._senders[transport] if transport else None
        handles_by_server = self._sender.connect(topology) if self._sender else []
        with distributed.raise_on_all_ranks():
            # The other ranks have no servers, and a transport that stays connected gives no handles.
            pairs = zip(servers, handles_by_server, strict=False)
            await surviving(server.call(messages.Attach(handles)) for server, handles in pairs)

        if topology.has_changed and servers:
            sender_count = len(topology.sender_ranks)
            what = f"each worker's slices, from {sender_count} ranks" if self._is_sharded else "whole, from rank 0"
            logger.info("Weights go to %d server(s) by %s: %s.", len(servers), transport, what)

    def _disconnect(self) -> None:
        for sender in self._senders.values():
            sender.disconnect()

    def _topology(self, servers: list[Server]) -> Topology:
        return Topology(
            sender_ranks=self._sender_ranks,
            receivers_by_server=[1 if self._is_sharded else server.settings["workers"] for server in servers],
            host=_reachable_host(servers),
            has_changed=self._destinations_have_changed or servers != self._servers,
            attempt_id=uuid.uuid4().hex,
        )

    def _choose_transport(self, sender_devices: Sequence[str | None], servers: Sequence[Server]) -> str:
        """Resolve `auto`, and refuse a broadcast that NCCL cannot make. The devices are from `nccl_device_id`."""
        devices = [*sender_devices, *(server.settings["nccl_device"] for server in servers)]
        nccl_works = all(devices) and len(set(devices)) == len(devices)
        if self._configured_transport == "auto":
            return "broadcast" if nccl_works else "folder"
        # Without any GPU, gloo makes the broadcast.
        if self._configured_transport == "broadcast" and any(devices) and not nccl_works:
            raise UserError(
                "NCCL needs the trainer and each server on a GPU of its own. Divide the GPUs with "
                "CUDA_VISIBLE_DEVICES, or set rollout.transport=folder."
            )
        return self._configured_transport


def _whole_from_rank_0() -> list[Destination]:
    return [(None, [0])]


def _choose_destinations(servers: Sequence[Server]) -> list[Destination]:
    """Give each worker a sender rank, if all servers are sharded alike and the trainer has enough ranks."""
    held_by_worker = servers[0].held if servers else None
    if not held_by_worker or any(server.held != held_by_worker for server in servers):
        return _whole_from_rank_0()
    workers = len(held_by_worker)
    ranks = distributed.size()
    if workers > ranks:
        return _whole_from_rank_0()
    # The sender ranks are spread evenly over the nodes, so that every node's link carries a share.
    return [(held, [worker * ranks // workers]) for worker, held in enumerate(held_by_worker)]


def _reachable_host(servers: Sequence[Server]) -> str:
    """Return this machine's address on its connections to the servers. Loopback is the last choice."""
    hosts = [server.connection.local_host for server in servers]
    for host in hosts:
        if host != "::1" and not host.startswith("127."):
            return host
    return hosts[0] if hosts else ""
