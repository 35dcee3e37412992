"""The rewards and the agent loop that verl loads. This module runs in verl's environment."""

import random
from typing import Any

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


async def coin(**_: Any) -> float:
    """Return a random reward."""
    return random.random()


async def math(solution_str: str, ground_truth: str, **_: Any) -> float:
    """Return megatron-rl's `math` reward."""
    from megatron_rl.rewards.builtin import math_reward

    return await math_reward(solution_str, ground_truth)


class FixedLengths(SingleTurnAgentLoop):
    """Samples each response to the length that its row gives. verl itself has one limit for all responses."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        # `session_id` is the response's number within its group.
        length = int(row["extra_info"]["lengths"][row["session_id"]])
        return await super().run(sampling_params | {"max_tokens": length}, **row)
