"""Decide which of a row's samples are written, and turn them into lines."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from pydantic_core import to_json

from megatron_rl.config.rollout import MAX_GROUP_SIZE
from megatron_rl.monitor import correctness
from megatron_rl.monitor.summary import has_rewards
from megatron_rl.records import CRASH_NOTE, DEFAULT_AGENT, EpisodeResult, Group, Trajectory
from model_bridges.errors import UserError

KEEP = ("all", "correct", "best")
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """How many samples each row gets, and which of them are written. These are the flags of `generate`."""

    samples: int
    keep: str
    pass_rate: tuple[float, float] | None
    """The lowest and the highest pass rate of a row that is written."""

    @classmethod
    def read(cls, *, samples: int, keep: str, pass_rate: str | Sequence[float] | None) -> Self:
        """Check the flags. `pass_rate` is `LOW:HIGH`, or a pair of numbers."""
        if type(samples) is not int or not 1 <= samples <= MAX_GROUP_SIZE:
            raise UserError(f"--samples is {samples!r}. Give a whole number from 1 to {MAX_GROUP_SIZE:,}.")
        if keep not in KEEP:
            raise UserError(f"--keep is {keep!r}. Use one of {', '.join(KEEP)}.")
        bounds = None if pass_rate is None else _read_bounds(pass_rate, samples)
        return cls(samples=samples, keep=keep, pass_rate=bounds)

    @property
    def needs_correctness(self) -> bool:
        return self.keep == "correct" or self.pass_rate is not None

    @property
    def needs_rewards(self) -> bool:
        return self.keep != "all" or self.pass_rate is not None


def _read_bounds(pass_rate: str | Sequence[float], samples: int) -> tuple[float, float]:
    invalid = UserError(
        f"--pass-rate is {pass_rate!r}. Give LOW:HIGH with 0 <= LOW <= HIGH <= 1, as in --pass-rate 0.1:0.9."
    )
    try:
        low, high = map(float, pass_rate.split(":") if isinstance(pass_rate, str) else pass_rate)
    except (TypeError, ValueError):
        raise invalid from None
    if not 0 <= low <= high <= 1:
        raise invalid
    if not any(low <= correct / samples <= high for correct in range(samples + 1)):
        raise UserError(
            f"With --samples {samples}, no row can have a --pass-rate of {low:g}:{high:g}. Raise --samples, or widen "
            "the range."
        )
    return low, high


@dataclass(frozen=True, kw_only=True)
class Score:
    """The rewards of one episode, in a form that JSON can hold."""

    reward: float
    parts: dict[str, float]
    reward_names: tuple[str, ...]
    scored: bool
    crashed: bool
    by_agent: dict[str, float] = field(default_factory=dict)
    """Each trained agent's reward. It is empty unless the episode names its agents."""

    @classmethod
    def of(cls, episode: EpisodeResult) -> Self:
        by_agent = {agent: part.reward for agent, part in episode.by_agent.items()}
        return cls(
            reward=episode.reward,
            parts=episode.reward_parts,
            reward_names=episode.steps[-1].reward_names,
            scored=episode.scored,
            crashed=episode.crashed,
            by_agent=by_agent if episode.has_named_agents else {},
        )

    @property
    def agent_rewards(self) -> dict[str, float]:
        return self.by_agent or {DEFAULT_AGENT: self.reward}

    def as_trajectories(self) -> list[Trajectory]:
        """Return an episode that has these rewards, as one trajectory without tokens for each agent."""
        shared = Trajectory(
            token_ids=np.zeros(0, np.int32),
            loss_mask=np.zeros(0, bool),
            reward_parts=self.parts,
            reward_names=self.reward_names,
            scored=self.scored,
            notes={CRASH_NOTE: ""} if self.crashed else {},
        )
        numbered = enumerate(self.agent_rewards.items())
        return [replace(shared, agent=agent, reward=reward, episode_step=step) for step, (agent, reward) in numbered]


@dataclass(frozen=True, kw_only=True)
class SampledEpisode:
    """One sample of a row."""

    score: Score
    truncated: bool
    conversations: list[dict[str, Any]]
    """The `messages` and `tools` of each of its trained contexts, and the `agent` if the episode names its agents.

    It is empty if `sft` could not read one of them.
    """
    has_trained_reply: bool = True


@dataclass(frozen=True, kw_only=True)
class SampledRow:
    """A row with its samples. It has none if its prompt was skipped as too long."""

    number: int
    """Its position among the rows of all data sets."""
    data_set: str
    origin: str
    columns: dict[str, Any]
    episodes: list[SampledEpisode]


class Selector:
    """Turns sampled rows into lines, and counts what it leaves out.

    Whether a data set has a correctness score depends on all of its rewards so far. To keep memory flat, `evidence`
    holds one score per data set for each verdict that `monitor.correctness` has given on a single episode.
    """

    def __init__(self, selection: Selection, *, evidence: dict[str, list[Score]], counts: dict[str, int]) -> None:
        self._selection = selection
        self.evidence = {name: list(scores) for name, scores in evidence.items()}
        self.counts = Counter(counts)

    def lines(self, row: SampledRow) -> list[bytes]:
        """Return the lines to write for a row, each with its newline."""
        if not row.episodes:
            self.counts["overlong_rows"] += 1
            return []
        group = _as_group([episode.score for episode in row.episodes])
        is_rewarded = has_rewards([group])
        criterion = self._correctness(row) if is_rewarded else None
        pass_rate = criterion.pass_rate(group) if criterion else None

        self.counts["samples"] += len(row.episodes)
        usable = []
        for episode, result in zip(row.episodes, group.attempts, strict=True):
            is_correct = criterion is not None and criterion.score(result) == 1
            if episode.score.crashed:
                self.counts["crashed"] += 1
            elif not episode.has_trained_reply:
                self.counts["untrained"] += 1
            elif not episode.conversations:
                self.counts["malformed_reasoning"] += 1
            elif is_correct or self._selection.keep != "correct":
                usable.append(episode)

        lines = []
        for episode in self._select(usable, pass_rate):
            self.counts["kept"] += 1
            self.counts["kept_truncated"] += episode.truncated
            for conversation in episode.conversations:
                has_reward = is_rewarded and episode.score.scored
                reward = episode.score.agent_rewards[_agent_of(conversation)] if has_reward else None
                lines.append(_line(row.columns, conversation, reward=reward, pass_rate=pass_rate))
        self.counts["lines"] += len(lines)
        return lines

    def _select(self, episodes: list[SampledEpisode], pass_rate: float | None) -> list[SampledEpisode]:
        """Apply `--pass-rate` and `--keep best`."""
        if self._selection.pass_rate is not None:
            low, high = self._selection.pass_rate
            if pass_rate is None or not low <= pass_rate <= high:
                return []
        if self._selection.keep != "best":
            return episodes
        return _best_of_each_agent([episode for episode in episodes if episode.score.scored])

    def _correctness(self, row: SampledRow) -> correctness.Correctness | None:
        """Return the correctness score of the row's data set, judged by this row and all earlier ones."""
        evidence = self.evidence.setdefault(row.data_set, [])
        had_correctness = bool(evidence) and _verdict(evidence) is not None
        verdicts = {_verdict([score]) for score in evidence}
        scores = [episode.score for episode in row.episodes if not episode.score.crashed]
        for score in scores:
            verdict = _verdict([score])
            if verdict not in verdicts:
                verdicts.add(verdict)
                evidence.append(score)

        criterion = _verdict([*evidence, *scores])
        problem = f"The rewards up to {row.origin} do not say which samples are correct"
        if criterion is None and self._selection.needs_correctness:
            raise UserError(
                f"{problem}, which --keep correct and --pass-rate need. {correctness.ACCURACY_HELP} Or use --keep best."
            )
        if criterion is None and had_correctness:
            logger.warning("%s. `pass_rate` is null from here on. On earlier lines it counts rewards of 1.", problem)
        return criterion


def _agent_of(conversation: dict[str, Any]) -> str:
    return conversation.get("agent", DEFAULT_AGENT)


def _best_of_each_agent(episodes: Sequence[SampledEpisode]) -> list[SampledEpisode]:
    """Return the episodes in which some agent earned its most, each with only the conversations of those agents."""
    best: dict[str, SampledEpisode] = {}
    for episode in episodes:
        for agent, reward in episode.score.agent_rewards.items():
            if agent not in best or reward > best[agent].score.agent_rewards[agent]:
                best[agent] = episode
    kept = []
    for episode in episodes:
        conversations = [each for each in episode.conversations if best[_agent_of(each)] is episode]
        if conversations:
            kept.append(replace(episode, conversations=conversations))
    return kept


def _as_group(scores: Sequence[Score]) -> Group:
    return Group("", [trajectory for score in scores for trajectory in score.as_trajectories()])


def _verdict(scores: Sequence[Score]) -> correctness.Correctness | None:
    return correctness.by_data_set([_as_group(scores)])[""]


def _line(
    columns: dict[str, Any], conversation: dict[str, Any], *, reward: float | None, pass_rate: float | None
) -> bytes:
    """Join a row's columns and a sample. A column whose name is needed gets `original_` in front of it."""
    added = {"messages": conversation["messages"], "reward": reward, "pass_rate": pass_rate}
    if "agent" in conversation:
        added["agent"] = conversation["agent"]
    if conversation["tools"] != (columns.get("tools") or []):
        added["tools"] = conversation["tools"]
    line = {}
    for name, value in columns.items():
        free_name = name
        while free_name in added or (free_name != name and free_name in columns):
            free_name = f"original_{free_name}"
        line[free_name] = value
    return to_json(line | added, bytes_mode="base64", inf_nan_mode="null", fallback=str) + b"\n"
