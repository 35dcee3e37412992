"""The turns of one episode, as a tree of tokens.

A turn is one sampled reply, with the messages that came before it since the previous reply. Each turn continues from
exactly the token ids that its parent read and sampled, so sampled text is never tokenized again. The path from a root
to a turn is that turn's context. The tree branches when an agent retries a request, and gains a root when it starts
again from a rewritten prompt.
"""

from __future__ import annotations

import abc
import bisect
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from megatron_rl.chat.replies import split_reply
from megatron_rl.chat.sizes import estimate_min_tokens
from megatron_rl.records import DEFAULT_AGENT, Generation
from megatron_rl.utils import clock

if TYPE_CHECKING:  # A reward's process imports this module, and should not wait for transformers.
    from megatron_rl.chat.renderer import Renderer
    from megatron_rl.records import Message, PlacedImage, Reply

type Schemas = list[dict[str, Any]]
"""The JSON schemas of tools."""

MAX_AGENT_CHARS = 64
AGENT_NAME_RULE = f"a name of 1 to {MAX_AGENT_CHARS} printable characters without `/`"


class Sampler(Protocol):
    """Samples one reply. This is an episode's only link to the inference engines."""

    def __call__(
        self,
        prompt: list[int],
        max_tokens: int,
        turn_number: int,
        /,
        *images: PlacedImage,
        stop: tuple[str, ...] = (),
        answer_stop: tuple[str, ...] = (),
    ) -> Awaitable[Generation]:
        """Sample a reply of at most `max_tokens` tokens.

        `images` are all of the prompt's images. A text in `stop` ends the reply anywhere, and one in `answer_stop`
        only outside its reasoning.
        """


@dataclass(frozen=True, kw_only=True)
class TextReply:
    """A reply as our own model would write it, with tags around its reasoning and its tool calls."""

    text: str
    truncated: bool


class TextSampler(abc.ABC):
    """Takes the place of a `Sampler` for a model that reads messages and not tokens, such as one behind a chat API.

    The tree still tokenizes its texts, but only to measure them against the limits. They cannot be trained on.
    """

    @abc.abstractmethod
    async def reply(
        self, messages: list[Message], tools: Schemas, *, max_tokens: int, stop: Sequence[str], in_reasoning: bool
    ) -> TextReply:
        """Reply to a whole conversation. `in_reasoning` says that the text must go on from an opened `<think>`."""


@dataclass(frozen=True)
class TokenLimit:
    """A number of tokens, and the name of the setting that it comes from."""

    tokens: int
    name: str


@dataclass(frozen=True)
class Limits:
    """How long an episode may grow."""

    turns: int
    """The maximum number of replies, over all branches."""
    turn_tokens: int | None
    """The maximum length of one reply."""
    prompt_tokens: int
    """The maximum length of the episode's first prompt. A prompt that is rebuilt later is limited only by `length`."""
    new_tokens: int
    """The maximum number of tokens in one context after its prompt."""
    length: int
    """The maximum length of one context, including its prompt."""
    length_name: str
    """The setting that `length` comes from."""

    def context_length(self, prompt_tokens: int) -> int:
        """Return how long a context that starts with this many tokens may grow."""
        return min(prompt_tokens + self.new_tokens, self.length)

    def context_limit(self, prompt_tokens: int) -> TokenLimit:
        """Return `context_length` with the name of the setting that decides it."""
        tokens = self.context_length(prompt_tokens)
        has_all_new_tokens = tokens == prompt_tokens + self.new_tokens
        return TokenLimit(tokens, "rollout.max_new_tokens" if has_all_new_tokens else self.length_name)


class LimitReached(BaseException):
    """The episode has no turns or no tokens left. It ends, as truncated, unless the environment catches this.

    Like a cancellation, it is not caught by `except Exception`, so that a retry loop cannot spin on it.
    """


class ContextFull(LimitReached):
    """A prompt has `tokens` tokens, where the setting `key` allows at most `most`."""

    def __init__(self, key: str, tokens: int, most: int) -> None:
        super().__init__(key)
        self.tokens = tokens
        self.most = most


def is_agent_name(name: object) -> bool:
    """Return whether `name` can name an agent. It becomes a part of metrics' names, which `/` divides."""
    return isinstance(name, str) and 0 < len(name) <= MAX_AGENT_CHARS and name.isprintable() and "/" not in name


@dataclass(frozen=True, kw_only=True)
class Speaker:
    """The agent for which a reply is sampled, and whether that reply is trained."""

    agent: str = DEFAULT_AGENT
    train: bool = True


DEFAULT_SPEAKER = Speaker()


@dataclass(eq=False, kw_only=True)
class Turn:
    """One sampled reply, with the input that the model read between its parent's reply and this one."""

    number: int
    """Turns are numbered in the order in which they start."""
    parent: Turn | None
    messages: list[Message]
    """The messages since the parent's reply. For a root, this is the whole prompt."""
    tools: Schemas
    given: list[int]
    """`messages` as tokens."""
    generation: Generation
    sampled: list[int]
    """The reply's tokens."""
    text: str
    reply: Reply
    images: tuple[PlacedImage, ...]
    """All images in the context so far."""
    covered: int
    """The number of messages in the context, including this reply."""
    length: int
    """The number of tokens in the context, including this reply."""
    limit: TokenLimit
    """The length that the context may reach."""
    cut_by: str | None
    """The name of the limit that truncated the reply, if one did."""
    speaker: Speaker = DEFAULT_SPEAKER
    children: list[Turn] = field(default_factory=list)
    reward: float = 0.0
    tool_failures: list[bool] = field(default_factory=list)
    """For each of the reply's tool calls: whether it failed. It is empty until they have been handled."""

    def path(self) -> list[Turn]:
        """Return the turns of this turn's context, from the root to this one."""
        turns = [self]
        while turns[-1].parent is not None:
            turns.append(turns[-1].parent)
        return turns[::-1]


@dataclass(frozen=True, kw_only=True)
class _Request:
    """What either kind of sampler is asked for. The fields are as in `Turn` and `Sampler`."""

    number: int
    given: list[int]
    max_tokens: int
    stop: tuple[str, ...]
    answer_stop: tuple[str, ...]


class TurnTree:
    """The turns of one episode. Any number of them may be sampled concurrently."""

    def __init__(self, sampler: Sampler | TextSampler, renderer: Renderer, limits: Limits) -> None:
        self._sampler = sampler
        self.renderer = renderer
        self.limits = limits
        self.turns: list[Turn] = []
        """The finished turns, sorted by number."""
        self.roots: list[Turn] = []
        self._turn_numbers = itertools.count()
        self._turns_in_flight = 0
        # The next turn usually continues the latest one. Keeping that one's prompt saves walking the tree.
        self._latest_turn: Turn | None = None
        self._latest_prompt: list[int] = []

    @property
    def turns_left(self) -> int:
        return self.limits.turns - len(self.turns) - self._turns_in_flight

    def find(
        self,
        messages: list[Message],
        tools: Schemas,
        likeness: Callable[[Turn, Message], int],
        known: Turn | None = None,
    ) -> Turn | None:
        """Return the deepest turn whose context these messages repeat, or None if there is none.

        `likeness(turn, message)` scores how closely a message repeats a turn's reply, and is 0 if it does not.
        Between turns of equal depth, the higher total score wins, and then the later turn, because a retry replaces
        the first attempt. If the messages are `known` to repeat some turn, the search starts there.
        """
        if known is None:
            first_turns = self.roots
            first_message = 0
        else:
            first_turns = known.children
            first_message = known.covered
        best = known
        best_rank = (0, 0, 0)
        # Each entry has a turn, the index at which its messages must start, and the total score of its ancestors.
        pending = [(turn, first_message, 0) for turn in first_turns if turn.tools == tools]
        while pending:
            turn, start, ancestors_score = pending.pop()
            reply_index = turn.covered - 1
            if reply_index >= len(messages) or messages[start:reply_index] != turn.messages:
                continue
            score = likeness(turn, messages[reply_index])
            if score == 0:
                continue
            total_score = ancestors_score + score
            rank = (reply_index, total_score, turn.number)
            if rank > best_rank:
                best = turn
                best_rank = rank
            for child in turn.children:
                pending.append((child, turn.covered, total_score))
        return best

    def render(
        self, parent: Turn | None, messages: list[Message], tools: Schemas, renderer: Renderer | None = None
    ) -> list[int]:
        """Return the tokens that the model has yet to read, for the messages that follow `parent`.

        `renderer` replaces the tree's, to give the chat template other variables.
        """
        renderer = renderer or self.renderer
        self.check_size(parent, messages, tools)
        if parent is None:
            return renderer.context(messages, tools)
        return renderer.bridge(parent.sampled[-1], messages)

    def check_size(self, parent: Turn | None, messages: list[Message], tools: Schemas) -> None:
        """Raise `ContextFull` for messages that are far too long, without the seconds that tokenizing them takes."""
        new_tools = tools if parent is None else []
        estimate = estimate_min_tokens(messages, new_tools)
        if estimate > self.limits.length:
            self.check_room(parent, estimate)

    def check_room(self, parent: Turn | None, new_tokens: int) -> TokenLimit:
        """Return the context's limit. Raise `ContextFull` if `new_tokens` after `parent` leave no room for a reply."""
        if not self.turns and new_tokens > self.limits.prompt_tokens:
            raise ContextFull("data.max_prompt_tokens", tokens=new_tokens, most=self.limits.prompt_tokens)
        if parent is None:
            limit = self.limits.context_limit(new_tokens)
            length = new_tokens
        else:
            limit = parent.limit
            length = parent.length + new_tokens
        if length >= limit.tokens:
            raise ContextFull(limit.name, tokens=length, most=limit.tokens - 1)
        return limit

    async def sample(
        self,
        parent: Turn | None,
        messages: list[Message],
        tools: Schemas,
        given: list[int],
        *,
        stop: Sequence[str] = (),
        answer_stop: Sequence[str] = (),
        max_tokens: int | None = None,
        speaker: Speaker = DEFAULT_SPEAKER,
    ) -> Turn:
        """Sample a turn and add it to the tree. `given` is `messages` as tokens. A cancelled call uses up no turn."""
        if self.turns_left < 1:
            raise LimitReached("env.max_turns")
        context_limit = self.check_room(parent, len(given))
        if parent is None:
            # Not a copy: a group's requests share one list for their prompt, which is then sent to the engine once.
            prompt = given
            images = self.renderer.images(given, messages)
            earlier_messages = 0
        else:
            prompt = self._prompt_after(parent, given)
            images = parent.images + self.renderer.images(given, messages, offset=parent.length)
            earlier_messages = parent.covered
        room = TokenLimit(context_limit.tokens - len(prompt), context_limit.name)
        reply_limit = self._reply_limit(room, max_tokens)

        number = next(self._turn_numbers)
        request = _Request(
            number=number, given=given, max_tokens=reply_limit.tokens, stop=tuple(stop), answer_stop=tuple(answer_stop)
        )
        self._turns_in_flight += 1
        try:
            # Waiting for the engine does not count towards the environment's time limit.
            with clock.paused():
                if isinstance(self._sampler, TextSampler):
                    conversation = [*_conversation(parent), *messages]
                    generation, text, reply = await self._sample_text(self._sampler, conversation, tools, request)
                else:
                    generation, text, reply = await self._sample_tokens(self._sampler, prompt, images, request)
        finally:
            self._turns_in_flight -= 1

        sampled = generation.token_ids.tolist()
        turn = Turn(
            number=number,
            parent=parent,
            messages=messages,
            tools=tools,
            given=given,
            generation=generation,
            sampled=sampled,
            text=text,
            reply=reply,
            images=images,
            covered=earlier_messages + len(messages) + 1,
            length=len(prompt) + len(sampled),
            limit=context_limit,
            cut_by=reply_limit.name if generation.truncated else None,
            speaker=speaker,
        )
        self._latest_turn = turn
        self._latest_prompt = prompt
        bisect.insort(self.turns, turn, key=lambda each: each.number)
        self._children_of(parent).append(turn)
        return turn

    def discard(self, turn: Turn) -> None:
        """Remove a turn whose reply was never delivered, so that it is neither trained nor counted."""
        self.turns.remove(turn)
        self._children_of(turn.parent).remove(turn)

    async def _sample_tokens(
        self, sampler: Sampler, prompt: list[int], images: Sequence[PlacedImage], request: _Request
    ) -> tuple[Generation, str, Reply]:
        """Return an engine's reply as tokens, as text, and split into its parts."""
        stop_texts = {"stop": request.stop, "answer_stop": request.answer_stop}
        stop_arguments = {name: texts for name, texts in stop_texts.items() if texts}
        generation = await sampler(prompt, request.max_tokens, request.number, *images, **stop_arguments)
        text, reply = self.renderer.read(request.given, generation.token_ids.tolist())
        return generation, text, reply

    async def _sample_text(
        self, sampler: TextSampler, conversation: list[Message], tools: Schemas, request: _Request
    ) -> tuple[Generation, str, Reply]:
        """Return the same for a model that writes text, which is tokenized as if an engine had sampled it."""
        in_reasoning = self.renderer.opens_reasoning(request.given)
        stop = [*request.stop, *request.answer_stop]
        written = await sampler.reply(
            conversation, tools, max_tokens=request.max_tokens, stop=stop, in_reasoning=in_reasoning
        )
        tokens = self.renderer.encode(written.text)
        if not written.truncated or not tokens:
            tokens += self.renderer.stop_tokens[-1:]
        logprobs = np.zeros(len(tokens), np.float32)
        generation = Generation(np.array(tokens, np.int32), logprobs, truncated=written.truncated)
        return generation, written.text, split_reply(written.text, opened=in_reasoning)

    def _children_of(self, parent: Turn | None) -> list[Turn]:
        return self.roots if parent is None else parent.children

    def _reply_limit(self, room: TokenLimit, max_tokens: int | None) -> TokenLimit:
        """Return the tightest limit on the next reply: the context's room, the config's or the request's."""
        limits = [room]
        if self.limits.turn_tokens:
            limits.append(TokenLimit(self.limits.turn_tokens, "env.max_turn_tokens"))
        if max_tokens:
            limits.append(TokenLimit(max_tokens, "the request's max_tokens"))
        return min(limits, key=lambda limit: limit.tokens)

    def _prompt_after(self, parent: Turn, given: list[int]) -> list[int]:
        """Return all tokens of the parent's context, followed by `given`."""
        if parent is self._latest_turn:
            return self._latest_prompt + (parent.sampled + given)
        return [token for turn in parent.path() for token in (*turn.given, *turn.sampled)] + given


def _conversation(last: Turn | None) -> list[Message]:
    """Return the messages of a turn's context, with its reply."""
    messages: list[Message] = []
    for turn in last.path() if last else ():
        messages += [*turn.messages, {"role": "assistant", "content": turn.text}]
    return messages
