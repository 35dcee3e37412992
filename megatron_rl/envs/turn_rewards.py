"""The rewards that an environment gives during an episode, and the turns that they go to."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from megatron_rl.chat.turns import Speaker, Turn


@dataclass(frozen=True, kw_only=True)
class AddedReward:
    """One call of `Episode.add_reward`."""

    value: float
    agent: str | None
    """None stands for every trained agent."""
    after_turn: int
    """The number of the episode's last turn at the time of the call."""


def pay_turns(rewards: Iterable[AddedReward], turns: Sequence[Turn]) -> None:
    """Add each reward to the turn that its agent had taken last. An agent that had taken none gets it on its first.

    `turns` are those of a finished episode, in order. A reward for an agent that never replied goes nowhere.
    """
    turns_of = group_by_speaker(turns)
    for reward in rewards:
        for speaker in _receivers(reward.agent, turns_of):
            own_turns = turns_of[speaker]
            num_earlier = bisect.bisect_right(own_turns, reward.after_turn, key=lambda turn: turn.number)
            own_turns[max(0, num_earlier - 1)].reward += reward.value


def group_by_speaker(turns: Iterable[Turn]) -> dict[Speaker, list[Turn]]:
    """Return each speaker's turns, in their order."""
    turns_of: dict[Speaker, list[Turn]] = {}
    for turn in turns:
        turns_of.setdefault(turn.speaker, []).append(turn)
    return turns_of


def _receivers(agent: str | None, speakers: Iterable[Speaker]) -> list[Speaker]:
    """Return the speakers that get a reward for `agent`. Replies that are not trained get none."""
    return [speaker for speaker in speakers if speaker.train and agent in (None, speaker.agent)]
