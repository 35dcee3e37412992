"""Probes are a few short replies from every engine, which are sampled only for the train-inference mismatch check.

The check needs tokens that the current weights sampled and that the trainer computes. In asynchronous RL a step's
tokens may all be older. In any run, a faulty engine's groups may all score 0, and so be left out of the update.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.config import AlgorithmConfig, RolloutConfig
from megatron_rl.engines.router import Router
from megatron_rl.records import EngineSpan, Group, Request, Trajectory
from model_bridges.runtime import distributed

REQUESTS_PER_ENGINE = 16
PROMPT_TOKENS = 64
NEW_TOKENS = 8


def is_needed(
    groups: Sequence[Group],
    engines: Collection[str],
    rollout: RolloutConfig,
    algorithm: AlgorithmConfig,
    *,
    updates: int,
) -> bool:
    """Tell whether the step's first update would measure fewer tokens of some engine than its probes have."""
    if rollout.max_staleness:
        return True
    if len(engines) == 1:
        # An update computes at least one sample, even if none has an advantage.
        return False
    trains_every_sample = PolicyLoss(algorithm).needs.every_sample
    first_mini_batch = groups[: len(groups) // updates]
    tokens = Counter[str]()
    for group in first_mini_batch:
        episodes = group.scored_attempts
        if trains_every_sample or group.rewards_differ:
            spans = (span for episode in episodes for step in episode.steps for span in step.engine_spans)
            for span in spans:
                tokens[span.engine] += span.stop - span.start
    return any(tokens[engine] < REQUESTS_PER_ENGINE * NEW_TOKENS for engine in engines)


def start(router: Router, prompt: list[int], rollout: RolloutConfig, step: int) -> list[asyncio.Task[Trajectory]]:
    """Start this rank's share of the probes. Each engine is asked by one of the ranks that reach it."""
    prompt = prompt[:PROMPT_TOKENS]
    new_tokens = min(NEW_TOKENS, rollout.max_new_tokens)

    async def sample(slot: int, seed: int) -> Trajectory:
        request = Request(prompt, new_tokens, rollout.temperature, top_p=1.0, top_k=0, stop_tokens=(), seed=seed)
        reply = await router.generate(request, slot)
        ids = np.concatenate([np.array(prompt, dtype=np.int32), reply.token_ids])
        logprobs = np.concatenate([np.zeros(len(prompt), dtype=np.float32), reply.logprobs])
        loss_mask = np.arange(len(ids)) >= len(prompt)
        span = EngineSpan(reply.engine, len(prompt), len(ids))
        return Trajectory(ids, loss_mask, logprobs, routes=reply.routes, engine_spans=(span,))

    tasks = []
    for index, (engine, ranks) in enumerate(router.ranks_by_engine.items()):
        if ranks[index % len(ranks)] == distributed.rank():
            slot = router.slot_on(engine)
            seeds = np.random.SeedSequence([step, index]).generate_state(REQUESTS_PER_ENGINE).tolist()
            tasks += [asyncio.create_task(sample(slot, seed)) for seed in seeds]
    return tasks
