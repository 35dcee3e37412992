#!/usr/bin/env python
"""Count the bytes of trajectories that each rank holds and sends in one step of a recipe, without running it.

It makes the real plan of the exchange for every rank, with every trajectory at its greatest length.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from megatron_rl.planning.layouts import layout_of
from megatron_rl.records import TrajectoryMeta, TrajectorySizes
from megatron_rl.run.starting import without_weights
from megatron_rl.training import exchange, packing
from megatron_rl.training.flops import flops
from megatron_rl.training.prefixes import Tree
from model_bridges.architecture import Architecture
from model_bridges.hf.model_config import HFModelConfig

TOKEN_BYTES = 4 + 1 + 4 + 4
"""The bytes of a token's id, loss mask, log-prob and weight version."""
TEXT_BYTES = 8
"""The bytes of a token's text, in the reply and in the conversation. The text stays on the rank that sampled it."""


@dataclass
class Counts:
    """The bytes of trajectories that each rank samples, trains on and sends."""

    sampled: Counter[int] = field(default_factory=Counter)
    trained: Counter[int] = field(default_factory=Counter)
    sent: Counter[int] = field(default_factory=Counter)

    @property
    def held(self) -> Counter[int]:
        return self.sampled + self.trained


def assignments(config: Config, model: Architecture, ranks: int) -> list[exchange.RankAssignment]:
    """Return what each rank trains. Megatron puts tensor and context parallelism innermost, and the pipeline last."""
    layout = layout_of(config.parallel)
    result = []
    for rank in range(ranks):
        pp_rank, rank_in_stage = divmod(rank, ranks // layout.pp)
        replica = rank_in_stage // (layout.tp * layout.cp)
        result.append(exchange.RankAssignment(replica, layout.blocks_on(pp_rank, model.blocks)))
    return result


def rehearse(config: Config, model: Architecture, ranks: int) -> Counts:
    """Plan one step's exchange, and count its bytes.

    Raise a `RuntimeError` unless one replica trains each sample, and gets it from exactly one sender.
    """
    rollout = config.rollout
    prompt_tokens = config.data.max_prompt_tokens
    tokens = prompt_tokens + rollout.max_new_tokens
    # Router replay stores each token's experts in each block, as int16.
    route_bytes = 2 * model.experts.top_k if model.experts and config.train.replay_routes else 0
    counts = Counts()

    trees = []
    for group in range(rollout.prompts_per_step):
        owner_rank = group * rollout.tp % ranks
        trajectory = TrajectoryMeta(
            token_ids=np.zeros(0, np.int32),
            loss_mask=np.zeros(0, np.bool_),
            owner_rank=owner_rank,
            sizes=TrajectorySizes(
                tokens=tokens, sampled_tokens=rollout.max_new_tokens, prompt_tokens=prompt_tokens, version_counts={}
            ),
        )
        samples = [Sample(trajectory, 1.0, group) for _ in range(rollout.group_size)]
        shared_lengths = [0] + [prompt_tokens] * (len(samples) - 1)
        trees.append(Tree(samples, shared_lengths))
        counts.sampled[owner_rank] += len(samples) * tokens * (TOKEN_BYTES + TEXT_BYTES + model.blocks * route_bytes)

    rank_assignments = assignments(config, model, ranks)
    replicas = [assignment.replica for assignment in rank_assignments]
    shares = packing.divide(trees, 1 + max(replicas), functools.partial(flops, model), replicas)
    trained_samples = sorted(id(sample) for share in shares for sample in share)
    if trained_samples != sorted(id(sample) for tree in trees for sample in tree.samples):
        raise RuntimeError("A sample is trained twice, or never.")

    plan = exchange.plan(shares, rank_assignments)
    # A team's ranks need the same data. Its leader receives that from the owners, and passes it on to the others.
    for leader, *others in plan.teams:
        assignment = rank_assignments[leader]
        sample_bytes = tokens * (TOKEN_BYTES + len(assignment.blocks) * route_bytes)
        share_size = len(shares[assignment.replica])
        received: list[int] = []
        for (sender, receiver), indices in plan.from_owners.items():
            if receiver != leader:
                continue
            received += indices
            if sender != leader:
                counts.sent[sender] += sample_bytes * len(indices)
        if sorted(received) != list(range(share_size)):
            raise RuntimeError(f"Rank {leader} gets a sample twice, or never.")
        counts.sent[leader] += sample_bytes * share_size * len(others)
        for rank in (leader, *others):
            counts.trained[rank] += sample_bytes * share_size
    return counts


def main(
    config: Path,
    gpus: Annotated[int, typer.Option()],
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
) -> None:
    """Print the gigabytes of trajectories in a step, and the most that one rank handles."""
    settings = load_config(config, overrides or ())
    with without_weights(settings.model.path) as folder:
        counts = rehearse(settings, HFModelConfig.read(folder).architecture, gpus)
    print(f"GB of trajectories in a step: {counts.sampled.total() / 1e9:.2f}")
    for label in ("sampled", "trained", "held", "sent"):
        most = max(getattr(counts, label).values(), default=0)
        print(f"GB {label} by one rank, at most: {most / 1e9:.2f}")


if __name__ == "__main__":
    typer.run(main)
