"""An episode is one attempt at a task, as an environment sees it. docs/environments.md has its public names."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from PIL.Image import Image

from megatron_rl.rewards.scores import is_finite_number
from megatron_rl.utils import clock

if TYPE_CHECKING:  # A reward's process imports this package, and should not wait for transformers.
    from megatron_rl.chat.renderer import Renderer
    from megatron_rl.records import Call, Generation, Message, PlacedImage, Reply, Task

type Content = str | Image | Sequence[str | Image]


class Sampler(Protocol):
    """All that an episode knows of the engines."""

    def __call__(self, prompt: list[int], most: int, turn: int, /, *images: PlacedImage) -> Awaitable[Generation]:
        """The reply, of at most `most` tokens, in the turn with this number. The images are all of the prompt's."""


class Tools(Protocol):
    """The tools that the model may call."""

    schemas: list[dict[str, Any]]

    async def run(self, calls: Sequence[Call], task: Task) -> Sequence[Any]:
        """A `ToolResult` for each call."""


@dataclass(frozen=True)
class Limits:
    """How long an episode may grow."""

    turns: int
    turn_tokens: int | None
    prompt_tokens: int
    new_tokens: int
    """In one context, after its prompt."""
    length: int
    """Of one context, with its prompt."""

    def context_length(self, prompt_tokens: int) -> int:
        return min(prompt_tokens + self.new_tokens, self.length)


class LimitReached(BaseException):
    """The episode has no turns or no tokens left. It ends, as truncated, unless the environment catches this.

    As with a cancellation, `except Exception` lets it pass, so that a loop that retries cannot spin on it.
    """


@dataclass
class Turn:
    """A reply, and what the model was given between the one before and this."""

    starts_context: bool
    given: list[int]
    generation: Generation
    reply: Reply
    conversation: list[Message]
    images: tuple[PlacedImage, ...] = ()
    """All of its context's so far."""
    reward: float = 0.0
    tool_failures: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class Transcript:
    turns: list[Turn]
    cut_short: bool
    """Whether it reached one of its limits."""


class Episode:
    def __init__(
        self, task: Task, prompt: list[int], sampler: Sampler, renderer: Renderer, tools: Tools, limits: Limits
    ) -> None:
        self.task = task
        self._sampler, self._renderer, self._tools, self._limits = sampler, renderer, tools, limits
        self._turns: list[Turn] = []
        self._cut_short = self._sampling = False
        self._messages, self._first_prompt = list(task.messages), prompt
        # The current context as tokens, how many messages they cover, and how long they may grow.
        self._tokens: list[int] = []
        self._covered = self._limit = 0

    @property
    def messages(self) -> list[Message]:
        """A copy of the current context's conversation."""
        return copy.deepcopy(self._messages)

    @property
    def turns_left(self) -> int:
        return self._limits.turns - len(self._turns)

    @property
    def final_answer(self) -> str:
        """The last reply without its reasoning and its tool calls. It is empty if the reasoning never ended."""
        return self._last_turn("final_answer").reply.answer

    async def generate(self) -> str:
        """Sample the model's next reply, and return its text."""
        self._require_idle()
        if self._tokens and self._covered == len(self._messages):
            raise ValueError("the model has just replied; call observe(), call_tools() or restart() before generate()")
        if not self.turns_left:
            raise self._cut("env.max_turns")
        given, limit = self._new_tokens()
        room = limit - len(self._tokens) - len(given)
        if room < 1:
            raise self._cut("rollout.max_new_tokens")
        renderer, earlier = self._renderer, self._turns[-1].images if self._tokens else ()
        images = earlier + renderer.images(given, self._messages[self._covered :], len(self._tokens))
        self._sampling = True
        try:
            with clock.paused():
                most = min(room, self._limits.turn_tokens or room)
                # A group's requests share one list for their prompt, which then travels to the engine once.
                prompt = self._tokens + given if self._tokens else given
                generation = await self._sampler(prompt, most, len(self._turns), *images)
        finally:
            self._sampling = False
        sampled = generation.token_ids.tolist()
        text, reply = renderer.read(given, sampled)
        self._messages.append({"role": "assistant", "content": text})
        self._turns.append(Turn(not self._tokens, given, generation, reply, renderer.recorded(self._messages), images))
        self._tokens, self._covered, self._limit = self._tokens + given + sampled, len(self._messages), limit
        return text

    def observe(self, text: Content, role: Literal["user", "tool"] = "user") -> None:
        """Add a message for the model to read: text, a PIL image, or a list of both. It carries no loss."""
        self._require_idle()
        items = text if isinstance(text, list | tuple) and any(isinstance(item, Image) for item in text) else [text]
        if not all(isinstance(item, str | Image) for item in items) or role not in ("user", "tool"):
            raise TypeError(
                f"observe() takes text and the role `user` or `tool`, and got {text!r:.60} and {role!r:.20}. "
                "For the text it also takes a PIL image, or a list of texts and such images"
            )
        parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in items]
        self._messages.append({"role": role, "content": text if isinstance(text, str) else self._own(parts)})

    async def call_tools(self) -> list[str]:
        """Run the calls in the last reply and observe their results, which this returns. Without calls it is empty."""
        turn = self._last_turn("call_tools")
        if turn.tool_failures:
            raise ValueError("call_tools() has already run the calls of this reply")
        if turn.generation.truncated or not turn.reply.calls:
            return []
        results = await self._tools.run(turn.reply.calls, self.task)
        turn.tool_failures = [result.failed for result in results]
        for result in results:
            self.observe(result.content, "tool")
        return [result.text for result in results]

    def restart(self, messages: Sequence[Message]) -> None:
        """Replace the conversation. If the new one only adds to the old, the context goes on as one sequence."""
        self._require_idle()
        if not (
            isinstance(messages, list | tuple)
            and all(isinstance(m, dict) and isinstance(m.get("role"), str) and "content" in m for m in messages)
            and messages
            and messages[-1]["role"] != "assistant"
        ):
            raise TypeError(
                "restart() takes a list of messages with `role` and `content` that does not end in the assistant's, "
                f"and got {messages!r:.80}"
            )
        messages = [copy.deepcopy(message | {"content": self._own(message["content"])}) for message in messages]
        if messages[: self._covered] != self._messages[: self._covered]:
            self._tokens, self._covered = [], 0
        self._messages = messages

    def add_reward(self, value: float) -> None:
        """Reward the last reply."""
        if not is_finite_number(value):
            raise TypeError(f"add_reward() takes a finite number, and got {value!r:.60}")
        self._last_turn("add_reward").reward += float(value)

    def _own(self, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        origin, picture = f"On {self.task.origin}, the environment", self._renderer.picture
        return [p | {"image": picture(p.get("image"), origin)} if p.get("type") == "image" else p for p in content]

    def _new_tokens(self) -> tuple[list[int], int]:
        """What the model has yet to read, and the length that this context may reach."""
        if self._tokens:
            return self._renderer.bridge(self._tokens[-1], self._messages[self._covered :]), self._limit
        if self._messages == self.task.messages:
            prompt = self._first_prompt
        else:
            prompt = self._renderer.context(self._messages, self._tools.schemas or self.task.tools)
        if len(prompt) > self._limits.prompt_tokens:
            raise self._cut("data.max_prompt_tokens")
        return prompt, self._limits.context_length(len(prompt))

    def _last_turn(self, caller: str) -> Turn:
        self._require_idle()
        if not self._turns:
            raise ValueError(f"`{caller}` needs a reply; call `await episode.generate()` first")
        return self._turns[-1]

    def _require_idle(self) -> None:
        if self._sampling:
            raise ValueError("generate() is still running; await it before the episode's next call")

    def _cut(self, key: str) -> LimitReached:
        self._cut_short = True
        return LimitReached(key)


def transcript(episode: Episode) -> Transcript:
    """What an episode has come to. It is no method, since environments see all of those."""
    return Transcript(episode._turns, episode._cut_short)
