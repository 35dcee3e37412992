"""`TrainingRows` samples the rows of `data.train` by their numbers, for `generate`."""

from typing import Any

from megatron_rl.engines.router import Router
from megatron_rl.generation.selection import SampledEpisode, SampledRow, Score
from megatron_rl.records import EpisodeResult, Group, Task
from megatron_rl.rollout.collector import Collector, DataSet, Sampling
from megatron_rl.utils.masking import SHORTEST_IN_CONTENT, mask_content


class TrainingRows:
    """The training rows of all data sets, numbered from 0."""

    def __init__(self, collector: Collector, router: Router, sampling: Sampling, *, seed: int) -> None:
        self._collector = collector
        self._router = router
        self._sampling = sampling
        self._seed = seed

    async def sample(self, number: int) -> SampledRow | None:
        """Sample one row. Return None if every episode crashed before a reply, so that a later run tries again."""
        data_set, task = self._locate(number)
        prompt = next(self._collector.prompts(data_set, [task]), None)
        episodes = []
        if prompt is not None:
            seed = [self._seed, number]
            trajectories = await self._collector.rollout(self._router, number, prompt, self._sampling, seed)
            if not any(trajectory.turns for trajectory in trajectories):
                return None
            episodes = [_sampled_episode(episode) for episode in Group("", trajectories).attempts]
        columns = _masked(dict(task.columns))
        return SampledRow(number=number, data_set=data_set.name, origin=task.origin, columns=columns, episodes=episodes)

    def _locate(self, number: int) -> tuple[DataSet, Task]:
        """Return the row of this number, counted through all data sets."""
        index = number
        for data_set in self._collector.sets["train"]:
            if index < len(data_set.tasks):
                return data_set, data_set.tasks[index]
            index -= len(data_set.tasks)
        raise IndexError(number)


def _sampled_episode(episode: EpisodeResult) -> SampledEpisode:
    trained = [step for step in episode.steps if step.trained]
    conversations = [_masked(step.sft_row) for step in trained]
    if not all(conversations):
        conversations = []
    elif episode.has_named_agents:
        conversations = [row | {"agent": step.agent} for row, step in zip(conversations, trained, strict=True)]
    return SampledEpisode(
        score=Score.of(episode),
        truncated=episode.truncated,
        conversations=conversations,
        has_trained_reply=bool(trained),
    )


def _masked(value: Any) -> Any:
    """Return a copy of a nested value without the run's secrets. Only the sampling rank knows all of them."""
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    if isinstance(value, str) and len(value) >= SHORTEST_IN_CONTENT:
        return mask_content(value)
    return value
