"""Readings of the GPU memory that this job can have: at the start of a run, and before a pass. Sizes are in bytes.

The driver says how much of a card is free, but not who holds the rest, since its process ids are not those of a
container. So a rank's own CUDA context is told from other programs by its usual size.
"""

import gc
import logging
import math
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megatron_rl.planning.costs import GIB
from megatron_rl.planning.memory import USABLE
from model_bridges.runtime import distributed

CONTEXT_BYTES = GIB / 2
"""The usual size of a rank's new CUDA context."""
CONTEXT_TOLERANCE = GIB / 2
"""How much larger a new context may be, before the excess counts as another program's."""
CONTEXT_GROWTH = 1.5 * GIB
"""How much a context may grow in a run, by the kernels that it loads. The next run in the process reuses those."""
SETTLING_SECONDS = 2
"""The time between two readings of a card on which something else holds memory."""
MAX_SETTLING_READINGS = 15

logger = logging.getLogger(__name__)


class CardId(NamedTuple):
    node_leader: int
    """The first rank of the card's node."""
    device: int


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What one rank sees of its card."""

    card: CardId
    total: float
    free: float
    allowed_fraction: float = 1
    """The limit that `torch.cuda.set_per_process_memory_fraction` has set."""


@dataclass(frozen=True, kw_only=True)
class _Card:
    """One of the job's GPUs."""

    id: CardId
    total: float
    held: float
    """The bytes that are in use, without the CUDA contexts of this job's ranks."""
    bytes_per_rank: float


_measured: list[_Card] = []
"""The job's cards, as this process last measured them."""


def measure() -> float | None:
    """Return the least GPU memory that any rank can have, or None on a CPU. This is collective.

    Call it before a run starts its engines or loads a model. Whatever is in use then is not the run's to plan with.
    """
    # The first reading creates this rank's context, which the other ranks on its card must see.
    if read_card() is None:
        return None
    distributed.barrier()
    _measured[:] = _settled_cards()

    tightest = min(_measured, key=lambda card: card.bytes_per_rank)
    if tightest.held:
        logger.warning(
            "GPU %d%s has %.1f GiB, of which %.1f GiB are already in use, so this run plans for %.1f GiB per rank. "
            "nvidia-smi lists the processes that hold memory.",
            tightest.id.device,
            f" of rank {tightest.id.node_leader}'s node" if distributed.size() > distributed.local_size() else "",
            tightest.total / GIB,
            tightest.held / GIB,
            tightest.bytes_per_rank / GIB,
        )
    return tightest.bytes_per_rank


def device_bytes() -> float | None:
    """Return the GPU memory that a rank plans with, or None on a CPU.

    That is the result of `measure`. `serve` does not measure, which would open a context on each GPU, and so it gets
    the whole card.
    """
    if _measured:
        return min(card.bytes_per_rank for card in _measured)
    if not torch.cuda.is_available():
        return None
    total = torch.cuda.get_device_properties(distributed.device()).total_memory
    return total * torch.cuda.get_per_process_memory_fraction() / distributed.ranks_per_device()


def available_bytes() -> float:
    """Return the bytes that this rank can still allocate, or infinity on a CPU.

    Memory that other processes hold on the GPU, such as an engine that is awake, is not available. Neither is the
    margin that a plan leaves.
    """
    planned = device_bytes()
    if planned is None or not torch.cuda.is_available():
        return math.inf
    free, total = torch.cuda.mem_get_info()
    margin = (1 - USABLE) * planned
    free_for_rank = free / distributed.ranks_per_device() - margin
    allowed = torch.cuda.get_per_process_memory_fraction() * total
    return min(allowed, free_for_rank + torch.cuda.memory_reserved()) - torch.cuda.memory_allocated()


def read_card() -> Reading | None:
    """Free what this process no longer uses of its GPU, and read the GPU's memory. Return None on a CPU."""
    if not torch.cuda.is_available():
        return None
    if torch.cuda.memory_reserved():
        gc.collect()
        torch.cuda.empty_cache()
    device = distributed.device()
    free, total = torch.cuda.mem_get_info(device)
    if getattr(torch.cuda.get_device_properties(device), "is_integrated", False):
        # This GPU shares the host's memory, and the driver counts the page cache as used.
        free = total
    return Reading(
        card=CardId(node_leader=distributed.rank() - distributed.local_rank(), device=device.index),
        total=total,
        free=free,
        allowed_fraction=torch.cuda.get_per_process_memory_fraction(),
    )


def _settled_cards() -> list[_Card]:
    """Read the job's cards until no more memory comes free. This is collective.

    After a restart, the engines of the attempt before may still be exiting.
    """
    cards = _read_cards()
    for _ in range(MAX_SETTLING_READINGS):
        held_before = sum(card.held for card in cards)
        if not held_before:
            break
        time.sleep(SETTLING_SECONDS)
        cards = _read_cards()
        if held_before - sum(card.held for card in cards) < CONTEXT_TOLERANCE:
            break
    return cards


def _read_cards() -> list[_Card]:
    """Return each of the job's cards, from the readings of the ranks that use it. This is collective."""
    by_card = defaultdict(list)
    for reading in distributed.gather(read_card()):
        assert reading is not None
        by_card[reading.card].append(reading)
    return [_card_from(readings) for readings in by_card.values()]


def _card_from(readings: list[Reading]) -> _Card:
    """Combine the readings of the ranks that share one card."""
    ranks = len(readings)
    card_id = readings[0].card
    total = readings[0].total
    held = total - min(reading.free for reading in readings) - ranks * CONTEXT_BYTES

    earlier = next((card for card in _measured if card.id == card_id), None)
    if earlier and held > earlier.held:
        held = max(earlier.held, held - ranks * CONTEXT_GROWTH)
    if held < ranks * CONTEXT_TOLERANCE:
        held = 0

    allowed = total * min(reading.allowed_fraction for reading in readings)
    return _Card(id=card_id, total=total, held=held, bytes_per_rank=min(allowed, total - held) / ranks)
