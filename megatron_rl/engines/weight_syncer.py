"""`WeightSyncer` sends the trainer's weights to engines, and checks that they arrived."""

import asyncio
import itertools
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from megatron_rl.engines import messages
from megatron_rl.engines.pool import EnginePool
from megatron_rl.engines.rpc.client import EngineClient, surviving
from megatron_rl.weight_sync import exchange
from megatron_rl.weight_sync.plan import Destination, Round
from model_bridges.errors import RunError
from model_bridges.mapping import is_added_head, is_mtp
from model_bridges.runtime import distributed
from model_bridges.weights import Weights


class WeightSyncer:
    """Gathers the weights a bucket at a time, and has the pool deliver each bucket to its engines.

    The trainer may have an MTP layer that engines without speculative decoding lack. `sends_mtp` says if they have it.
    """

    def __init__(self, pool: EnginePool, *, seed: int, sends_mtp: bool) -> None:
        self._pool = pool
        self._seed = seed
        self._sends_mtp = sends_mtp
        self._job_id = uuid.uuid4().hex
        self._destinations: list[Destination] = []
        self._rounds: list[Round] = []
        """This rank's work for each bucket. It is planned again only when the pool's destinations change."""
        self.bytes_per_worker = 0
        """The most that one of the engines' workers receives in a sync."""

    async def sync(self, weights: Weights, version: int, clients: Sequence[EngineClient]) -> None:
        """Wake this rank's `clients`, replace every weight, and compare checksums. Collective.

        An engine that is lost on the way is skipped, and keeps its `failure`.
        """
        destinations = self._pool.destinations()
        if not self._rounds or destinations is not self._destinations:
            self._plan(weights, destinations)
        with distributed.raise_on_all_ranks():
            await surviving(client.call(messages.Begin(self._job_id)) for client in clients)
        with distributed.raise_on_all_ranks():
            buffers = await self._pool.prepare(clients, max(work.size for work in self._rounds))

        local_checksums, deliveries = await self._send_buckets(weights, buffers)
        del buffers  # The pool may free them.
        with distributed.raise_on_all_ranks():
            await self._pool.finish_delivering()
        weights.finish_reading()
        checksums = Counter[str]()
        for of_rank in distributed.gather(local_checksums):
            checksums.update(of_rank)
        with distributed.raise_on_all_ranks():
            # Only now may a failed delivery be raised, since other ranks were waiting for this rank's slices.
            await asyncio.gather(*deliveries)
            await self._commit(clients, checksums, version)

    def _plan(self, weights: Weights, destinations: list[Destination]) -> None:
        """Divide the weights into buckets, and work out this rank's part in each. This is collective."""
        names = [name for name in weights.shapes if not is_added_head(name)]
        if not self._sends_mtp:
            names = [name for name in names if not is_mtp(name)]
        self._destinations = destinations
        self._rounds = exchange.plan_rounds(weights, names, destinations)
        self.bytes_per_worker = distributed.all_max(sum(work.size for work in self._rounds))

    async def _send_buckets(
        self, weights: Weights, buffers: Sequence[Tensor]
    ) -> tuple[Counter[str], list[asyncio.Task[None]]]:
        """Fill and deliver every bucket. Return this rank's share of the checksums, and the finished deliveries."""
        checksums = Counter[str]()
        deliveries: list[asyncio.Task[None]] = []

        async def wait_for_last_delivery() -> None:
            await asyncio.gather(*deliveries[-1:], return_exceptions=True)

        for work, buffer in zip(self._rounds, itertools.cycle(buffers)):
            if len(buffers) == 1:
                # The only buffer is still being read. With a second one, a bucket travels while the next is gathered.
                await wait_for_last_delivery()
            for name, checksum in exchange.fill(buffer, weights, work):
                checksums[name] += checksum
            distributed.synchronize()
            await wait_for_last_delivery()
            delivery = self._pool.deliver(buffer, work.bucket)
            deliveries.append(asyncio.Task(delivery, loop=asyncio.get_running_loop(), eager_start=True))
        await wait_for_last_delivery()
        return checksums, deliveries

    async def _commit(self, clients: Sequence[EngineClient], checksums: Mapping[str, int], version: int) -> None:
        """Have each engine compare its weights with `checksums`, and sample from them with a new seed."""
        seeds = np.random.SeedSequence([self._seed, version, distributed.rank()]).generate_state(len(clients))
        commits = [
            client.call(messages.Commit(dict(checksums), seed, version))
            for client, seed in zip(clients, seeds.tolist(), strict=True)
        ]
        wrong = next(filter(None, await surviving(commits)), None)
        if wrong:
            raise RunError(
                f"After the weight sync, {len(wrong)} of the engine's tensors differ from the trainer's: "
                f"{', '.join(wrong[:5])}. Sampling from them would train the wrong policy. Check rollout.vllm for "
                "an option that stores weights in another form. For FP8, set rollout.quantization instead."
            )
