"""A probe is a few tokens from the current weights, to measure the mismatch when a step's own tokens are older."""

import asyncio

import numpy as np

from megatron_rl.config import RolloutConfig
from megatron_rl.engines.router import Router
from megatron_rl.records import Request, Trajectory

REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 16, 64, 8


def start(engine: Router, prompt: list[int], rollout: RolloutConfig, step: int) -> list[asyncio.Task[Trajectory]]:
    """This rank's share. Where there are more engines than requests, each step asks others."""
    prompt, new = prompt[:PROMPT_TOKENS], min(NEW_TOKENS, rollout.max_new_tokens)

    async def sample(slot: int, seed: int) -> Trajectory:
        got = await engine.generate(Request(prompt, new, rollout.temperature, 1.0, 0, (), seed), slot)
        ids = np.concatenate([np.array(prompt, dtype=np.int32), got.token_ids])
        logprobs = np.concatenate([np.zeros(len(prompt), dtype=np.float32), got.logprobs])
        return Trajectory(ids, np.arange(len(ids)) >= len(prompt), logprobs, routes=got.routes)

    slots = {number: engine.pool.slot(number) for number in range(step * REQUESTS, (step + 1) * REQUESTS)}
    return [asyncio.create_task(sample(slot, number)) for number, slot in slots.items() if slot is not None]
