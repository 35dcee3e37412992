"""One attempt at a task, as an environment sees it."""

from collections.abc import Awaitable, Callable

import numpy as np

from megatron_rl.envs.chat import Chat
from megatron_rl.records import Task, Trajectory
from megatron_rl.rollout.protocol import Generation, Request
from model_bridges.errors import UserError


class Episode:
    def __init__(
        self, task: Task, request: Request, chat: Chat, sample: Callable[[Request], Awaitable[Generation]]
    ) -> None:
        self.task = task
        self._request, self._chat, self._sample = request, chat, sample
        self._trajectory: Trajectory | None = None

    async def generate(self) -> str:
        """Sample the model's reply, and return its text."""
        if self._trajectory is not None:
            raise UserError("An episode has one turn, and generate() was called twice.")
        prompt, generation = self._request.prompt, await self._sample(self._request)
        self._trajectory = Trajectory(
            token_ids=np.concatenate([np.array(prompt, dtype=np.int32), generation.token_ids]),
            loss_mask=np.arange(len(prompt) + len(generation.token_ids)) >= len(prompt),
            logprobs=np.pad(generation.logprobs, (len(prompt), 0)),
            truncated=generation.truncated,
            prompt=self.task.prompt,
            response=self._chat.text(generation.token_ids.tolist()),
        )
        return self._trajectory.response


async def single_turn(episode: Episode) -> None:
    await episode.generate()
