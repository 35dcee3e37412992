"""Recognize the model's earlier replies in the history that an agent sends back.

An agent sends text, but training needs the token ids that were sampled. If a request repeats earlier replies, it
continues the latest of those turns, and only the messages after it are tokenized.
"""

import functools
import json
import logging
import os
from dataclasses import dataclass

from megatron_rl.chat.turns import Schemas, Speaker, Turn, TurnTree
from megatron_rl.gateway.parsing import ParsedMessage, call_ids_of
from megatron_rl.records import Message

MIN_MISSES_TO_WARN = 5
_EXCERPT_RADIUS = 60
"""How many characters the warning shows on each side of a difference."""

# How well a message matches a reply. `TurnTree.find` prefers the higher score.
_NO_MATCH = 0
_MATCH = 1
_MATCH_WITH_CALL_IDS = 2
_SAME_SPEAKER = 2
"""Is added to a match, so that two agents that have said the same each continue their own context."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SentReply:
    """A reply that went to the agent, in the forms in which it may come back."""

    message: ParsedMessage
    """The reply as the agent got it."""
    plain_texts: tuple[str, ...]
    """The reply as text alone, with its tool calls spelled out, with and without its stop string."""
    reasoning_effort: str | None = None
    """The effort that its request gave the chat template."""

    def match_score(self, message: Message) -> int:
        """Return how well a message matches this reply.

        The agent may drop the reasoning and change the calls' ids. If it keeps them, they tell equal replies apart.
        """
        if message["role"] != "assistant":
            return _NO_MATCH
        reasoning = message.get("reasoning_content")
        if reasoning and reasoning != self.message.get("reasoning_content"):
            return _NO_MATCH

        calls = message.get("tool_calls")
        if message["content"] == self.message["content"] and calls == self.message.get("tool_calls"):
            has_same_ids = calls and call_ids_of(message) == self.message.call_ids
            return _MATCH_WITH_CALL_IDS if has_same_ids else _MATCH
        if not calls and message["content"] in self.plain_texts:
            return _MATCH
        return _NO_MATCH


@dataclass(kw_only=True)
class MatchCounts:
    """Counts the requests whose earlier replies were, and were not, recognized. A gateway's episodes share one."""

    hits: int = 0
    misses: int = 0
    has_warned: bool = False

    @property
    def should_warn(self) -> bool:
        return not self.has_warned and self.misses >= max(MIN_MISSES_TO_WARN, self.hits / 2)


class History:
    """Matches one episode's requests against the replies that it has sent."""

    def __init__(self, tree: TurnTree, counts: MatchCounts) -> None:
        self._tree = tree
        self._counts = counts
        self._sent: dict[Turn, SentReply] = {}
        self._last_parent: Turn | None = None
        self._last_messages: list[Message] = []

    def add_reply(self, turn: Turn, reply: SentReply) -> None:
        """Record how a turn was sent to the agent, so that later requests can continue it."""
        self._sent[turn] = reply

    def split(
        self, messages: list[Message], tools: Schemas, speaker: Speaker, reasoning_effort: str | None = None
    ) -> tuple[Turn | None, list[Message]]:
        """Return the turn that a request continues, if any, and the request's messages after that turn.

        Like the tools, the reasoning effort is part of the system prompt. So a request with another continues no turn.
        """
        parent = self._find_from_last_request(messages, tools, speaker, reasoning_effort)
        if parent is None:
            parent = self._tree.find(messages, tools, functools.partial(self._likeness, speaker, reasoning_effort))
        self._last_parent = parent
        self._last_messages = messages
        known_messages = parent.covered if parent else 0
        return parent, messages[known_messages:]

    def count_match(
        self, parent: Turn | None, new_messages: list[Message], tools: Schemas, reasoning_effort: str | None
    ) -> None:
        """Count a result of `split` as a hit or a miss, and warn once if replies keep coming back changed."""
        counts = self._counts
        candidates = parent.children if parent else self._tree.roots
        is_miss = bool(candidates) and _has_reply(new_messages)
        if not is_miss:
            if parent is not None:
                counts.hits += 1
            return

        counts.misses += 1
        expected = candidates[-1]
        if counts.should_warn and expected in self._sent:
            counts.has_warned = True
            logger.warning(
                "In %d of %d requests, the agent's history was not what the model had read and sampled. Each such "
                "request starts another sequence, which costs compute; see sequences_mean. The first difference: %s",
                counts.misses,
                counts.misses + counts.hits,
                self._first_difference(expected, new_messages, tools, reasoning_effort),
            )

    def _find_from_last_request(
        self, messages: list[Message], tools: Schemas, speaker: Speaker, effort: str | None
    ) -> Turn | None:
        """Search only below the last request's parent, where most requests continue.

        Return None if the whole tree must be searched.
        """
        known = self._last_parent
        if known is None or known.tools != tools or known.speaker != speaker:
            return None
        if self._sent[known].reasoning_effort != effort:
            return None
        if messages[: known.covered] != self._last_messages[: known.covered]:
            return None
        parent = self._tree.find(messages, tools, functools.partial(self._likeness, speaker, effort), known)
        if parent is None or _has_reply(messages[parent.covered :]):
            return None  # Another branch may account for more of the replies.
        return parent

    def _likeness(self, speaker: Speaker, effort: str | None, turn: Turn, message: Message) -> int:
        """Score a message for `TurnTree.find`, in a request of `speaker` with this reasoning effort."""
        sent = self._sent.get(turn)
        if sent is None or sent.reasoning_effort != effort:
            return _NO_MATCH
        score = sent.match_score(message)
        return score + _SAME_SPEAKER if score and turn.speaker == speaker else score

    def _first_difference(self, turn: Turn, new_messages: list[Message], tools: Schemas, effort: str | None) -> str:
        """Describe where a request first differs from the turn that it was expected to continue."""
        if turn.tools != tools:
            return _describe_change("the tools", turn.tools, tools)
        earlier_effort = self._sent[turn].reasoning_effort
        if earlier_effort != effort:
            return _describe_change("the reasoning effort", earlier_effort, effort)
        expected_messages = [*turn.messages, self._sent[turn].message]
        first_number = turn.covered - len(turn.messages)
        for number, (before, after) in enumerate(zip(expected_messages, new_messages, strict=False), first_number):
            keys = ["role", "content", "tool_calls"]
            if "reasoning_content" in after:
                keys.append("reasoning_content")
            for key in keys:
                if before.get(key) != after.get(key):
                    return _describe_change(f"`{key}` of message {number}", before.get(key), after.get(key))
        return "the request has fewer messages."


def _has_reply(messages: list[Message]) -> bool:
    return any(message["role"] == "assistant" for message in messages)


def _describe_change(what: str, before: object, after: object) -> str:
    """Quote two values around the first character in which their JSON differs."""
    before_text = json.dumps(before, ensure_ascii=False, default=repr)
    after_text = json.dumps(after, ensure_ascii=False, default=repr)
    position = len(os.path.commonprefix([before_text, after_text]))  # noqa: RUF071 (These are not paths.)
    excerpt = slice(max(0, position - _EXCERPT_RADIUS), position + _EXCERPT_RADIUS)
    return f"{what} was {before_text[excerpt]} and came back as {after_text[excerpt]}"
