"""The one definition of a correct episode. Accuracy, pass rates, dynamic sampling and the diagnosis all use it.

A data set's correctness score is a reward part that is named as one (`records.CORRECTNESS`), or else the set's only
reward if all of its values are 0 or 1. Other sets have no correctness: a judge's 9 of 10 is neither right nor wrong.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_rl.records import CORRECTNESS, EpisodeResult, Group

ACCURACY_HELP = (
    "Accuracy needs a score that is named as correctness, or a single reward whose values are 0 and 1. To name one, "
    'have a reward or the environment return {"score": ..., "acc": 0 or 1}.'
)


@dataclass(frozen=True)
class Correctness:
    """Decides which episodes of one data set are correct: those whose score is 1."""

    part: str | None
    """The reward part that is the score. None means the whole reward, for trajectories that record no parts."""

    def score(self, episode: EpisodeResult) -> float:
        """Return the correctness score. It is 0 for an episode that has none, such as one that crashed."""
        if self.part is None:
            return episode.reward if episode.scored else 0.0
        return episode.reward_parts.get(self.part, 0.0)

    def pass_rate(self, group: Group) -> float:
        """Return the share of correct episodes among all of the group's, scored or not."""
        episodes = group.attempts
        correct = [episode for episode in episodes if self.score(episode) == 1]
        return len(correct) / len(episodes)


def by_data_set(groups: Sequence[Group]) -> dict[str, Correctness | None]:
    """Find the correctness score of each data set in `groups`. A set that has none maps to None."""
    episodes_by_set: dict[str, list[EpisodeResult]] = defaultdict(list)
    for group in groups:
        episodes_by_set[group.data_set] += [episode for episode in group.attempts if not episode.crashed]
    return {name: _find_correctness(episodes) for name, episodes in episodes_by_set.items()}


def all_are_correct(groups: Sequence[Group]) -> bool:
    """Return whether there are groups, and every one of their episodes is correct."""
    correctness_by_set = by_data_set(groups)
    for group in groups:
        correctness = correctness_by_set[group.data_set]
        if correctness is None or correctness.pass_rate(group) < 1:
            return False
    return bool(groups)


def _find_correctness(episodes: Sequence[EpisodeResult]) -> Correctness | None:
    """Choose the correctness score of one data set from the rewards that its episodes got."""
    values_by_part: dict[str, set[float]] = {}
    for episode in episodes:
        for name, value in episode.reward_parts.items():
            values_by_part.setdefault(name, set()).add(value)
    for name in CORRECTNESS:
        if name in values_by_part and max(values_by_part[name]) <= 1:
            return Correctness(name)
    if any(episode.agents_differ for episode in episodes):
        return None  # One agent's win may be another's loss.

    # Other parts may be extra values that a reward only logs, and those do not count as rewards.
    reward_names = {name for episode in episodes for name in episode.steps[-1].reward_names}
    if not reward_names:
        # A trajectory that was read from a file does not say which of its parts are rewards.
        reward_names = set(values_by_part)
    environment_gives_rewards = any(values_by_part.get("env", ()))
    if environment_gives_rewards:
        reward_names.add("env")

    if not reward_names:
        is_binary = all(episode.reward in (0, 1) for episode in episodes)
        return Correctness(part=None) if is_binary else None
    if len(reward_names) > 1:
        return None
    (name,) = reward_names
    if name == "similarity":
        # This built-in reward gives partial credit, and 1 only for the exact answer.
        return Correctness(name)
    is_binary = values_by_part.get(name, set()) <= {0, 1}
    is_penalty = any(episode.reward < 0 for episode in episodes)
    if is_binary and not is_penalty and name != "format":
        return Correctness(name)
    return None
