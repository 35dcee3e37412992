"""This module divides a step's samples into mini-batches, and each into this rank's micro-batches."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import TrainConfig
from megatron_rl.planning.projection import MICRO_BATCH_OVERHEAD_TOKENS
from megatron_rl.training import exchange, packing
from megatron_rl.training.flops import flops
from megatron_rl.training.packing import PackedBatch
from megatron_rl.training.prefixes import find_trees, split_into_units
from model_bridges.model.sharded import ShardedModel
from model_bridges.runtime import distributed

SHORTEST_PREFIX = {"cuda": 256, "npu": 256, "cpu": 8}
"""By device type. Sharing fewer tokens saves less than another level in the tree costs."""


@dataclass(frozen=True)
class MicroBatches:
    """The micro-batches of one mini-batch."""

    batches: list[PackedBatch]
    """This rank's micro-batches. Every rank has the same number."""
    tokens: int
    """The tokens that all ranks compute together."""
    flops: float
    """The operations of all ranks together."""

    def __add__(self, other: "MicroBatches") -> "MicroBatches":
        return MicroBatches(self.batches + other.batches, self.tokens + other.tokens, self.flops + other.flops)


def split_into_mini_batches(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    """Split `samples` into at most `count` mini-batches. Groups stay whole, unless there are fewer than `count`."""
    units = [list(members) for _, members in itertools.groupby(samples, lambda sample: sample.group)]
    if len(units) < count:
        units = split_into_units(samples)
    count = min(count, len(units))
    batches = []
    for index in range(count):
        its_units = units[len(units) * index // count : len(units) * (index + 1) // count]
        batches.append([sample for unit in its_units for sample in unit])
    return batches


def shortest_prefix(config: TrainConfig) -> int | None:
    """Return the fewest tokens that are worth sharing on this device, or None if no prefix is shared."""
    return SHORTEST_PREFIX[distributed.device().type] if config.share_prefixes else None


def pack_micro_batches(
    samples: Sequence[Sample], model: ShardedModel, config: TrainConfig, max_tokens: int | None = None
) -> MicroBatches:
    """Divide a mini-batch among the data-parallel ranks, and pack this rank's share.

    This is collective, and all ranks pass the same samples. `max_tokens` replaces the config's size of a micro-batch.
    """
    layout = model.layout
    device_type = distributed.device().type
    shortest = shortest_prefix(config)
    cost = functools.partial(
        flops,
        model.architecture,
        train_vision=model.spec.train_vision,
        has_lm_head=model.source.has_lm_head,
        is_frozen=model.spec.lora is not None,
    )

    blocks = layout.blocks_on(model.groups.pp.rank(), model.architecture.blocks)
    assignments = distributed.gather(exchange.RankAssignment(model.groups.dp.rank(), blocks))
    replicas = [assignment.replica for assignment in assignments]
    shares = packing.divide(exchange.all_gather_trees(samples, shortest), model.groups.dp.size(), cost, replicas)

    # A pipeline gains from more micro-batches.
    overhead = MICRO_BATCH_OVERHEAD_TOKENS if layout.pp == 1 and device_type != "cpu" else 0
    # No name holds the fetched samples, so that each micro-batch's can be freed once it is packed.
    unpacked = packing.fill(
        find_trees(exchange.fetch(shares, assignments), shortest), max_tokens or config.micro_batch_tokens, overhead
    )
    local_tokens = sum(tree.tokens for trees in unpacked for tree in trees)
    local_flops = sum(cost(tree) for trees in unpacked for tree in trees)
    counts, tokens, work = zip(*distributed.gather((len(unpacked), local_tokens, local_flops)), strict=True)
    # A rank with fewer micro-batches than the others runs empty ones.
    unpacked += [[]] * (layout.micro_batches(max(counts)) - len(unpacked))

    # A packed batch holds a copy of its samples' routes, so each one's originals go before the next is packed.
    batches = []
    while unpacked:
        batches.append(packing.pack(unpacked.pop(0), layout.tp * layout.cp, config.replay_routes))
    return MicroBatches(batches, sum(tokens) // layout.model_ranks, sum(work) / layout.model_ranks)
