"""These records pass between the stages: a Task gives Trajectories in a Group, by Requests to an engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.candidates import Candidates

if TYPE_CHECKING:
    from PIL.Image import Image

type Message = dict[str, Any]

CORRECTNESS = ("acc", "math", "exact", "code")
"""The reward parts that judge an answer, in order of preference."""
CRASH_NOTE = "env/crash"
"""The note of an episode whose agent failed. It holds the cause."""
LIMIT_NOTE = "env/limit"
"""The note of a truncated episode. It names the limit that ended it, such as `env.max_turns`."""
MEDIA_KINDS = ("image", "video")
"""The types of a message's parts that the vision encoder reads."""
DEFAULT_AGENT = "policy"
"""The agent whose reply it is, where an environment names none."""


@dataclass(frozen=True)
class Task:
    """One row of a data set."""

    origin: str
    """Where the row is, for error messages: `train.jsonl line 12`."""
    messages: list[Message]
    answer: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row as it was read."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas of the row's own tools, which the model is shown unless the environment has some."""

    @property
    def prompt(self) -> str:
        """The text of the last user message."""
        content = next((m["content"] for m in reversed(self.messages) if m["role"] == "user"), "")
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    @property
    def images(self) -> "list[Image]":
        """The prompt's images, in RGB and at their own size. The group shares them, so draw on a copy."""
        return [part["image"].full for part in media_parts(self.messages) if part["type"] == "image"]


def media_parts(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Return the content parts of `messages` that are images or videos. A part holds its media under its `type`."""
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for content in contents for part in content if part.get("type") in MEDIA_KINDS]


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """An image in a sequence, where it takes `rows * columns` tokens from `start` on, whatever their ids are.

    A video is a series of these, one for each pair of frames. The trainer and the engines treat both kinds alike.
    """

    start: int
    rows: int
    columns: int
    pixels: NDArray[np.uint8]
    """`[height, width, 3]` or `[frames, height, width, 3]`, as the model sees it. A group shares the one array."""
    digest: str
    """A hash of the pixels and their shape."""

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def is_video(self) -> bool:
        return self.pixels.ndim == 4

    @property
    def files(self) -> list[str]:
        """Where the image or each of the frames is stored, from the folder of a file of trajectories."""
        if self.is_video:
            return [f"images/{self.digest}.{frame}.png" for frame in range(len(self.pixels))]
        return [f"images/{self.digest}.png"]


@dataclass(frozen=True)
class Call:
    """A tool call as the model wrote it."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why it cannot be read, in words for the model."""
    is_text: bool = False
    """Its syntax has no types, so every value is text and the tool's types say what it means."""


@dataclass(frozen=True)
class Reply:
    """The parts of what the model said in one turn."""

    reasoning: str = ""
    answer: str = ""
    """What follows the reasoning, without the tool calls."""
    calls: tuple[Call, ...] = ()
    finished: bool = True
    """Whether the reasoning, if any, came to an end. If not, there is no answer and no call."""


class EngineSpan(NamedTuple):
    """One reply in a trajectory: `token_ids[start:stop]`, and the name of the engine that sampled it."""

    engine: str
    start: int
    stop: int


class TrainedTurn(NamedTuple):
    """One reply that carries a loss in a trajectory."""

    number: int
    """An episode's turns are numbered in the order in which they start, over all of its branches."""
    tokens: int
    reward: float
    """What the environment gave this reply. The episode's final score is not in it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TeacherPrompt:
    """The tokens that a teacher reads in place of a trajectory's first `replaces` tokens, which carry no loss."""

    token_ids: NDArray[np.int32]
    replaces: int
    image_starts: tuple[int, ...] = ()
    """Where in `token_ids` each image of the replaced tokens is."""


@dataclass
class Trajectory:
    """One sequence, as the ids that the engine read and sampled. The arrays are all `[tokens]`."""

    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    """True where the policy sampled the token."""
    logprobs: NDArray[np.float32] | None = None
    """The engine's log-prob of each sampled token, after temperature, and under its sampling mask if it has one."""
    reward: float = 0.0
    """Earned in this sequence. An agent's reward is the sum over its sequences in the episode."""
    reward_parts: dict[str, float] = field(default_factory=dict)
    truncated: bool = False
    prompt: str = ""
    response: str = ""
    """The last reply."""
    routes: NDArray[np.int16] | None = None
    """`[tokens, blocks, top_k]`: the experts that the engine sent each token to, or -1."""
    episode_step: int = 0
    """How many sequences of the same episode come before this one."""
    turns: int = 1
    observed_tokens: int = 0
    """The tokens after the prompt that carry no loss here."""
    conversation: list[Message] = field(default_factory=list)
    tool_calls: int = 0
    tool_errors: int = 0
    versions: NDArray[np.int32] | None = None
    """For each sampled token, how many steps the weights that sampled it had been trained; -1 for the others."""
    images: tuple[PlacedImage, ...] = ()
    reply: Reply | None = None
    """`response` in its parts, where it was sampled in this run."""
    notes: dict[str, str] = field(default_factory=dict)
    """The texts that the rewards and the environment returned beside their scores."""
    scored: bool = True
    """False if a reward returned None. Its episode is then in no baseline, no loss and no mean reward."""
    owner_rank: int | None = None
    """The one rank that has the trajectory in full, while the others have a `TrajectoryMeta`. None if all have it."""
    share: float = 1.0
    """Its part of its episode's sampled tokens, where an episode's branches together weigh as one sequence."""
    engine_spans: tuple[EngineSpan, ...] = ()
    """One for each reply that carries a loss, where the trajectory was sampled in this run."""
    reward_names: tuple[str, ...] = ()
    """The `reward_parts` that are rewards, as opposed to numbers that are only logged. `env` is the environment's."""
    sft_row: dict[str, Any] | None = None
    """Its `messages` and `tools` as `sft` reads them. Only `generate` asks for this."""
    trained_turns: tuple[TrainedTurn, ...] = ()
    """The replies that make up its sampled tokens, in order, where those are known."""
    agent: str = DEFAULT_AGENT
    """Whose replies these are. Those of other agents in the same context carry no loss here."""
    trained: bool = True
    """False for replies that were sampled with `train=False`. The sequence is then only recorded, and has no loss."""
    candidates: Candidates | None = None
    """Each token's sampling mask and likeliest alternatives, if the run needs them."""
    teacher_prompt: TeacherPrompt | None = None
    """What `teacher.prompt` has made for it. With None, the teacher reads the sequence as it is."""

    @property
    def tokens(self) -> int:
        """The length of the whole sequence."""
        return len(self.token_ids)

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that carry a loss."""
        return int(self.loss_mask.sum())

    @property
    def prompt_tokens(self) -> int:
        """The number of tokens before the first sampled one."""
        return int(self.loss_mask.argmax())

    @property
    def version_counts(self) -> dict[int, int]:
        """How many tokens each version of the weights sampled."""
        if self.versions is None:
            return {}
        versions, counts = np.unique(self.versions[self.loss_mask], return_counts=True)
        return dict(zip(versions.tolist(), counts.tolist(), strict=True))


class TrajectorySizes(NamedTuple):
    """The properties that a `Trajectory` computes from its arrays."""

    tokens: int
    sampled_tokens: int
    prompt_tokens: int
    version_counts: dict[int, int]


@dataclass(kw_only=True)
class TrajectoryMeta(Trajectory):
    """What a rank knows of a trajectory that only `owner_rank` has in full.

    It has the rewards, the counts and the sizes. Its arrays, its texts and its images' pixels are empty.
    """

    sizes: TrajectorySizes

    @property
    def tokens(self) -> int:
        return self.sizes.tokens

    @property
    def sampled_tokens(self) -> int:
        return self.sizes.sampled_tokens

    @property
    def prompt_tokens(self) -> int:
        return self.sizes.prompt_tokens

    @property
    def version_counts(self) -> dict[int, int]:
        return self.sizes.version_counts


@dataclass(frozen=True)
class EpisodeResult:
    """The sequences of one episode: one for each context, or for each turn where turns have their own advantages."""

    steps: list[Trajectory]

    @property
    def by_agent(self) -> "dict[str, EpisodeResult]":
        """Each trained agent's own part of the episode, by the agent's name."""
        parts: dict[str, EpisodeResult] = {}
        for step in self.steps:
            if step.trained:
                parts.setdefault(step.agent, EpisodeResult([])).steps.append(step)
        return parts

    @property
    def last_steps(self) -> list[Trajectory]:
        """The last sequence of each trained agent. It holds the agent's final score, reward parts and notes."""
        return [part.steps[-1] for part in self.by_agent.values()]

    @property
    def has_named_agents(self) -> bool:
        """Whether it has anything but the trained replies of the default agent."""
        return any(step.agent != DEFAULT_AGENT or not step.trained for step in self.steps)

    @property
    def reward(self) -> float:
        """The sum of the sequences' rewards. With several trained agents, it is the mean of their sums."""
        trained = [step for step in self.steps if step.trained]
        num_agents = len({step.agent for step in trained})
        return sum(step.reward for step in trained) / max(1, num_agents)

    @property
    def agents_differ(self) -> bool:
        """Whether one trained agent earned more than another."""
        return len({part.reward for part in self.by_agent.values()}) > 1

    @property
    def reward_parts(self) -> dict[str, float]:
        """The reward parts. With several trained agents, each is the mean of theirs."""
        last_steps = self.last_steps
        if len(last_steps) <= 1:
            return self.steps[-1].reward_parts
        names = dict.fromkeys(name for step in last_steps for name in step.reward_parts)
        return {name: fmean(s.reward_parts[name] for s in last_steps if name in s.reward_parts) for name in names}

    @property
    def truncated(self) -> bool:
        """Whether a limit ended the episode, or cut off one of its trained replies."""
        return any(step.truncated for step in self.steps if step.trained)

    @property
    def scored(self) -> bool:
        return all(step.scored for step in self.steps)

    @property
    def crashed(self) -> bool:
        return CRASH_NOTE in self.steps[-1].notes


@dataclass
class Group:
    """The trajectories of one task, whose rewards are compared with each other."""

    name: str
    trajectories: list[Trajectory]
    """In the order of their episodes."""
    data_set: str = ""
    """Its name in `data.mix`."""
    origin: str = ""
    """Where the task's row is."""
    answer: str | None = None
    task: Task | None = field(default=None, compare=False, repr=False)
    """The row itself, where the group was sampled in this run."""

    @property
    def owner_rank(self) -> int | None:
        """The one rank that has the trajectories in full, or None if all ranks have."""
        return next((each.owner_rank for each in self.trajectories if each.owner_rank is not None), None)

    @property
    def attempts(self) -> list[EpisodeResult]:
        """The group's episodes."""
        attempts: list[EpisodeResult] = []
        for trajectory in self.trajectories:
            if not trajectory.episode_step:
                attempts.append(EpisodeResult([]))
            attempts[-1].steps.append(trajectory)
        return attempts

    @property
    def scored_attempts(self) -> list[EpisodeResult]:
        return [attempt for attempt in self.attempts if attempt.scored]

    @property
    def rewards_differ(self) -> bool:
        """Whether some agent earned more in one of the scored episodes than in another."""
        of_agents = split_by_agent(self.scored_attempts).values()
        return any(len({part.reward for part in parts}) > 1 for parts in of_agents)


def split_by_agent(episodes: Iterable[EpisodeResult]) -> dict[str, list[EpisodeResult]]:
    """Return for each trained agent its own part of each episode in which it replied."""
    parts: dict[str, list[EpisodeResult]] = {}
    for episode in episodes:
        for agent, part in episode.by_agent.items():
            parts.setdefault(agent, []).append(part)
    return parts


@dataclass(frozen=True)
class Request:
    """Asks an engine for one reply."""

    prompt: list[int]
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    top_p: float
    top_k: int
    stop_tokens: tuple[int, ...]
    seed: int
    """vLLM ignores it: a generator for each request would slow every step. It is seeded at each sync."""
    images: tuple[PlacedImage, ...] = ()
    """Where the prompt has them. A placeholder anywhere else is an ordinary token."""
    priority: int = 0
    """In asynchronous RL, the lowest goes first."""
    stop_texts: tuple[str, ...] = ()
    """Sampling ends with the token that completes one of these, and the reply is not truncated."""
    score_top: int | None = None
    """With a number k, score the prompt instead of sampling, and also give the k likeliest tokens at each position."""
    answer_stop_texts: tuple[str, ...] = ()
    """Like `stop_texts`, but these do not count inside the reasoning."""
    starts_in_reasoning: bool = False
    """Whether the prompt has opened the reasoning. Only `answer_stop_texts` depend on it."""
    with_mask: bool = False
    """Report the tokens that top-p and top-k keep, and normalise the log-probs over them. It needs a `top_k`."""
    num_top: int = 0
    """Report this many of the likeliest tokens at each sampled position."""


@dataclass(frozen=True)
class Generation:
    """An engine's reply to a request. The arrays are `[sampled tokens]` unless they say otherwise."""

    token_ids: NDArray[np.int32]
    """With the stop token, if there was one."""
    logprobs: NDArray[np.float32]
    """At the training temperature. If the request is `with_mask`, they are normalised over the kept tokens."""
    truncated: bool
    routes: NDArray[np.int16] | None = None
    """`[prompt and sampled tokens, blocks, top_k]`; -1 for the last, which the model never read."""
    versions: NDArray[np.int32] | None = None
    """The version of the weights that sampled each token. The `RequestScheduler` adds them."""
    passes: int = 0
    """The number of vLLM's scheduler steps. With speculative or multi-step decoding, one may give several tokens."""
    draft_steps: int = 0
    """The decode steps that verified draft tokens. The last few may have come after the reply's end."""
    drafted: int = 0
    """The draft tokens that speculative decoding verified for this reply."""
    accepted: int = 0
    """How many of those the policy accepted."""
    top_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    """`[tokens, score_top]`, likeliest first. A scored prompt comes back as `token_ids`, without its first token."""
    engine: str = ""
    """The name of the engine that sampled it. The `Router` adds it."""
    candidates: Candidates | None = None
    """What the request's `with_mask` and `num_top` ask for."""
