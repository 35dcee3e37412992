#!/usr/bin/env python
"""Plan a recipe's colocated weight sync for every rank, without weights, and count the bytes of each rank and link."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
import typer

from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from megatron_rl.planning.planner import NODE, layout_of
from megatron_rl.run.starting import without_weights
from megatron_rl.weight_sync import check
from megatron_rl.weight_sync.plan import Move, Round, SyncPlan
from model_bridges import slices
from model_bridges.hf.checkpoint import HFModelSpec
from model_bridges.mapping import ExpertParallel, Rule, source_shapes
from model_bridges.model.layout import Layout
from model_bridges.slices import TensorSlice

BYTES = 2


@dataclass
class Counts:
    """Bytes, by rank."""

    filled: Counter[int] = field(default_factory=Counter)
    sent: Counter[int] = field(default_factory=Counter)
    """To other nodes."""
    received: Counter[int] = field(default_factory=Counter)
    """From other nodes."""
    within_nodes: int = 0
    busiest: Counter[int] = field(default_factory=Counter)
    """By bucket: the most that crosses one rank's link in one direction. The ranks wait for that."""


def owned(table: Sequence[Rule], layout: Layout, blocks: int, rank: int, ranks: int) -> dict[str, list[TensorSlice]]:
    """As Megatron orders the ranks: tensor and expert parallelism innermost, and the pipeline outermost."""
    stages, parts = layout.stages(blocks), dict[str, list[TensorSlice]]()
    for rule in table:
        words = rule.parameter.split(".")
        block = (
            int(words[2]) // 2 if words[:2] == ["decoder", "layers"] else 0 if words[0] == "embedding" else blocks - 1
        )
        stage = next(index for index, own in enumerate(stages) if block in own)
        size = layout.ep if isinstance(rule, ExpertParallel) else layout.tp
        is_primary = not rule.duplicate and (rule.dim is not None or rank % size == 0)
        if is_primary and stage % layout.pp == rank // (ranks // layout.pp):
            for piece in rule.pieces(rank % size, size):
                parts.setdefault(piece.name, []).append(piece.box)
    return parts


def held(spec: HFModelSpec, worker: int, workers: int, expert_parallel: bool) -> check.Held:
    """vLLM cuts each tensor in the dimension that the trainer does, except for the experts."""
    table, found = spec.table(), dict[str, list[TensorSlice]]()
    dims = {check.bare_name(source.name): rule.dim for rule in table for source in rule.sources}
    for name, sections in check.sections(table, spec.architecture).items():
        dim = dims[name]
        if ".experts." in name and not expert_parallel:
            dim = 1 if name.endswith("gate_up_proj") else 2
        found[name] = [own.box if dim is None else check.share(own, dim, worker, workers) for own in sections]
    return found


def rehearse(config: Config, spec: HFModelSpec, ranks: int, node: int = NODE) -> Counts:
    """Raises unless each byte of each buffer has one sender, whose list for that peer is the receiver's."""
    table, layout, tp = spec.table(), layout_of(config.parallel), config.rollout.tp
    parts = [owned(table, layout, spec.architecture.blocks, rank, ranks) for rank in range(ranks)]
    feeds = [(held(spec, own, tp, config.rollout.expert_parallel), range(own, ranks, tp)) for own in range(tp)]
    plan = SyncPlan(source_shapes(table), lambda _: torch.bfloat16, parts, feeds, node)
    counts, sent_lists, received_lists = Counts(), dict[tuple[int, int], int](), dict[tuple[int, int], int]()
    for rank in range(ranks):
        for index, work in enumerate(plan.rounds(rank)):
            sent = received = filled = 0
            for name, move, is_sent in _moves(work):
                size, is_far = BYTES * slices.volume(move.box), move.peer // node != rank // node
                filled += size * (not is_sent or move.peer == rank)
                sent, received = sent + size * (is_far and is_sent), received + size * (is_far and not is_sent)
                counts.within_nodes += size * (is_sent and not is_far and move.peer != rank)
                if move.peer != rank:
                    lists, pair = (sent_lists, (rank, move.peer)) if is_sent else (received_lists, (move.peer, rank))
                    lists[pair] = hash((lists.get(pair), index, name, move.box))
            counts.filled[rank] += filled
            counts.sent[rank] += sent
            counts.received[rank] += received
            counts.busiest[index] = max(counts.busiest[index], sent, received)
        wanted = BYTES * sum(slices.volume(box) for boxes in feeds[rank % tp][0].values() for box in boxes)
        if counts.filled[rank] != wanted:
            raise RuntimeError(f"Rank {rank} gets {counts.filled[rank]} bytes, and its worker holds {wanted}.")
    if sent_lists != received_lists:
        raise RuntimeError("Two ranks disagree about what passes between them.")
    return counts


def _moves(work: Round) -> Iterator[tuple[str, Move, bool]]:
    yield from ((read.name, move, True) for read in work.reads for move in read.moves)
    for moves, is_sent in ((work.from_owners, False), (work.handed_on, True), (work.handed_to_it, False)):
        yield from ((move.entry.name, move, is_sent) for move in moves if move.entry)


def main(
    config: Path,
    gpus: Annotated[int, typer.Option()],
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
    link: Annotated[float, typer.Option(help="GB/s from one GPU to another node.")] = 40,
) -> None:
    settings = load_config(config, overrides or ())
    with without_weights(settings.model.path) as folder:
        counts = rehearse(settings, HFModelSpec.read(folder), gpus)
    for label, own in {
        "into a worker": counts.filled,
        "to other nodes": counts.sent,
        "from them": counts.received,
    }.items():
        print(f"GB {label}, for a rank: {min(own.values()) / 1e9:.1f} to {max(own.values()) / 1e9:.1f}")
    print(f"GB within nodes, in all: {counts.within_nodes / 1e9:.1f}")
    print(f"{len(counts.busiest)} buckets. Projected seconds on the links: {counts.busiest.total() / link / 1e9:.1f}")


if __name__ == "__main__":
    typer.run(main)
