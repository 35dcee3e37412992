"""This module joins an episode's turns into trajectories, from the very ids that were read and sampled."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_rl.envs.episode import Turn
from megatron_rl.records import Trajectory


def to_trajectories(turns: Sequence[Turn], prompt: str, each_turn: bool) -> list[Trajectory]:
    """One for each context; or one for each turn, which packing computes once where it is a prefix of the next."""
    trajectories: list[Trajectory] = []
    start = 0
    for index, turn in enumerate(turns):
        start = index if turn.starts_context else start
        if each_turn or index + 1 == len(turns) or turns[index + 1].starts_context:
            context = turns[start : index + 1]
            trajectories.append(_sequence(context, context[-1:] if each_turn else context, prompt, len(trajectories)))
    return trajectories


def _sequence(context: Sequence[Turn], trained: Sequence[Turn], prompt: str, step: int) -> Trajectory:
    runs = [run for turn in context for run in (np.array(turn.given, dtype=np.int32), turn.generation.token_ids)]
    carries_loss = np.zeros(len(runs), dtype=bool)
    carries_loss[len(runs) - 2 * len(trained) + 1 :: 2] = True
    mask = carries_loss.repeat([len(run) for run in runs])
    logprobs = np.zeros(len(mask), dtype=np.float32)
    logprobs[mask] = np.concatenate([turn.generation.logprobs for turn in trained])
    versions = np.full(len(mask), -1, dtype=np.int32)
    if all(turn.generation.versions is not None for turn in trained):
        versions[mask] = np.concatenate([np.asarray(turn.generation.versions) for turn in trained])
    failures = [failed for turn in trained for failed in turn.tool_failures]
    return Trajectory(
        token_ids=np.concatenate(runs),
        loss_mask=mask,
        logprobs=logprobs,
        reward=sum(turn.reward for turn in trained),
        truncated=any(turn.generation.truncated for turn in trained),
        prompt=prompt,
        response=context[-1].conversation[-1]["content"],
        routes=_routes(context),
        episode_step=step,
        turns=len(trained),
        observed_tokens=int((~mask).sum()) - len(runs[0]),
        conversation=context[-1].conversation,
        tool_calls=len(failures),
        tool_errors=sum(failures),
        images=context[-1].images,
        versions=versions,
        reply=context[-1].reply,
    )


def _routes(context: Sequence[Turn]) -> NDArray[np.int16] | None:
    """Each turn reports the whole context again. A token keeps the experts of the turn that first read it."""
    known = [turn.generation.routes for turn in context if turn.generation.routes is not None]
    if len(known) < len(context):
        return None
    routes = known[-1].copy() if len(known) > 1 else known[0]
    for earlier in reversed(known[:-1]):
        routes[: len(earlier) - 1] = earlier[:-1]
    return routes
