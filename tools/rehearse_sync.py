#!/usr/bin/env python
"""Count the bytes that a recipe's colocated weight sync moves over each rank's link, without weights or GPUs.

It makes the real plan of the sync for every rank, and checks that the ranks' plans agree.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer

from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from megatron_rl.planning.layouts import layout_of
from megatron_rl.planning.planner import NODE
from megatron_rl.run.starting import without_weights
from megatron_rl.weight_sync import check
from megatron_rl.weight_sync.plan import Round, SyncPlan
from model_bridges import slices
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.mapping import ExpertParallel, Rule, is_experts, source_shapes
from model_bridges.model.layout import Layout
from model_bridges.slices import TensorSlice

ELEMENT_BYTES = 2
"""Weights are synced in bf16."""


@dataclass
class Counts:
    """The bytes that one sync moves."""

    filled: Counter[int] = field(default_factory=Counter)
    """By rank: the bytes that reach its engine worker."""
    sent: Counter[int] = field(default_factory=Counter)
    """By rank: the bytes that it sends to other nodes."""
    received: Counter[int] = field(default_factory=Counter)
    """By rank: the bytes that it receives from other nodes."""
    within_nodes: int = 0
    """The bytes that pass between ranks of the same node, in total."""
    busiest: Counter[int] = field(default_factory=Counter)
    """By bucket: the most bytes that cross one rank's link in one direction. All ranks wait for that link."""


class Transfer(NamedTuple):
    """A region of a tensor that a rank sends to `peer`, or receives from it. The peer may be the rank itself."""

    name: str
    region: TensorSlice
    peer: int
    is_outgoing: bool


def owned(table: Sequence[Rule], layout: Layout, blocks: int, rank: int, ranks: int) -> dict[str, list[TensorSlice]]:
    """Return the regions that a trainer rank can send, as `ShardedWeights.parts` would.

    Megatron puts tensor and expert parallelism innermost in the order of the ranks, and the pipeline outermost.
    """
    local_blocks = layout.blocks_on(rank // (ranks // layout.pp), blocks)
    parts: dict[str, list[TensorSlice]] = {}
    for rule in table:
        group_size = layout.ep if isinstance(rule, ExpertParallel) else layout.tp
        group_rank = rank % group_size
        is_primary = not rule.duplicate and (rule.dim is not None or group_rank == 0)
        if is_primary and _block_of(rule, blocks) in local_blocks:
            for piece in rule.pieces(group_rank, group_size):
                parts.setdefault(piece.name, []).append(piece.region)
    return parts


def _block_of(rule: Rule, blocks: int) -> int:
    """Return the block whose pipeline stage holds a parameter. The final norm and the head go with the last one."""
    if rule.parameter.startswith("decoder.layers."):
        layer = int(rule.parameter.split(".")[2])
        return layer // 2
    return 0 if rule.parameter.startswith("embedding.") else blocks - 1


def held(spec: HFModelConfig, worker: int, workers: int, expert_parallel: bool) -> check.Held:
    """Return the regions that one of an engine's workers holds.

    vLLM shards each tensor in the same dimension as the trainer. The exception is that, without expert parallelism, it
    shards every expert's intermediate size.
    """
    table = spec.table()
    dims = {check.bare_name(source.name): rule.dim for rule in table for source in rule.sources}
    regions: dict[str, list[TensorSlice]] = {}
    for name, sections in check.SentTensors.of(spec, table).sections.items():
        dim = dims[name]
        if is_experts(name) and not expert_parallel:
            dim = 1 if name.endswith("gate_up_proj") else 2
        if dim is None:
            regions[name] = [section.region for section in sections]
        else:
            regions[name] = [check.share(section, dim, worker, workers) for section in sections]
    return regions


def rehearse(config: Config, spec: HFModelConfig, ranks: int, node: int = NODE) -> Counts:
    """Plan one sync on nodes of `node` ranks each, and count its bytes.

    Raise a `RuntimeError` unless each worker gets exactly the bytes that it holds, and every sender and its receiver
    list the same transfers in the same order.
    """
    table = spec.table()
    layout = layout_of(config.parallel)
    workers = config.rollout.tp
    parts = [owned(table, layout, spec.architecture.blocks, rank, ranks) for rank in range(ranks)]
    worker_regions = [held(spec, worker, workers, config.rollout.expert_parallel) for worker in range(workers)]
    destinations = [(worker_regions[worker], range(worker, ranks, workers)) for worker in range(workers)]
    plan = SyncPlan(source_shapes(table), lambda _: torch.bfloat16, parts, destinations, node)

    counts = Counts()
    # For each (sender, receiver), a running hash of its transfers as each end sees them.
    senders_view: dict[tuple[int, int], int] = {}
    receivers_view: dict[tuple[int, int], int] = {}
    for rank in range(ranks):
        for bucket, work in enumerate(plan.rounds(rank)):
            transfers = list(_transfers(work))
            _count_bucket(counts, transfers, rank=rank, bucket=bucket, node=node)
            for name, region, peer, is_outgoing in transfers:
                if peer == rank:
                    continue
                view = senders_view if is_outgoing else receivers_view
                pair = (rank, peer) if is_outgoing else (peer, rank)
                view[pair] = hash((view.get(pair), bucket, name, region))
        regions = worker_regions[rank % workers].values()
        wanted = ELEMENT_BYTES * sum(slices.volume(region) for of_tensor in regions for region in of_tensor)
        if counts.filled[rank] != wanted:
            raise RuntimeError(f"Rank {rank} gets {counts.filled[rank]} bytes, and its worker holds {wanted}.")
    if senders_view != receivers_view:
        raise RuntimeError("Two ranks disagree about what passes between them.")
    return counts


def _count_bucket(counts: Counts, transfers: list[Transfer], *, rank: int, bucket: int, node: int) -> None:
    """Add one rank's transfers for one bucket to `counts`."""
    sent = 0
    received = 0
    filled = 0
    for _, region, peer, is_outgoing in transfers:
        size = ELEMENT_BYTES * slices.volume(region)
        crosses_nodes = peer // node != rank // node
        if not is_outgoing:
            filled += size
            if crosses_nodes:
                received += size
        elif peer == rank:
            filled += size
        elif crosses_nodes:
            sent += size
        else:
            counts.within_nodes += size
    counts.filled[rank] += filled
    counts.sent[rank] += sent
    counts.received[rank] += received
    counts.busiest[bucket] = max(counts.busiest[bucket], sent, received)


def _transfers(work: Round) -> Iterator[Transfer]:
    """Yield everything that a rank sends and receives for one bucket, in order."""
    for read in work.reads:
        for move in read.moves:
            yield Transfer(read.name, move.region, move.peer, is_outgoing=True)
    for moves, is_outgoing in ((work.from_owners, False), (work.forwarded_out, True), (work.forwarded_in, False)):
        for move in moves:
            if move.entry:
                yield Transfer(move.entry.name, move.region, move.peer, is_outgoing)


def main(
    config: Path,
    gpus: Annotated[int, typer.Option()],
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
    link: Annotated[float, typer.Option(help="GB/s from one GPU to another node.")] = 40,
) -> None:
    """Print the gigabytes that each rank moves in a sync, and the projected time on the links between nodes."""
    settings = load_config(config, overrides or ())
    with without_weights(settings.model.path) as folder:
        counts = rehearse(settings, HFModelConfig.read(folder), gpus)
    rows = {"into a worker": counts.filled, "to other nodes": counts.sent, "from other nodes": counts.received}
    for label, by_rank in rows.items():
        print(f"GB {label}, per rank: {min(by_rank.values()) / 1e9:.1f} to {max(by_rank.values()) / 1e9:.1f}")
    print(f"GB within nodes, in total: {counts.within_nodes / 1e9:.1f}")
    print(f"{len(counts.busiest)} buckets. Projected seconds on the links: {counts.busiest.total() / link / 1e9:.1f}")


if __name__ == "__main__":
    typer.run(main)
