"""Keep text that spells a control token, such as `<|im_end|>`, from becoming that token.

A chat template produces one string, in which its own tokens and the messages' text look alike. So before rendering,
each control token that a message spells gets `BREAK` after its first character: `<|im_end|>` becomes `<`, `BREAK`,
`|im_end|>`. The pieces between the breaks are tokenized separately, so the model reads the same characters as ordinary
tokens. docs/data.md says where tags such as `<think>` are escaped, and where they keep their tokens.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatron_rl.chat.replies import CALL, END_CALL, TAGS, THINK, answer_start
from megatron_rl.data.rows import message_text
from megatron_rl.records import Message

BREAK = "\ufdd0\ufdd1"
"""Marks a position that no token may span. Unicode reserves these code points for a program's internal use."""
RESPONSE = "<tool_response>"
END_RESPONSE = "</tool_response>"
TURN_TAGS = (*TAGS, RESPONSE, END_RESPONSE)
"""The tags that structure one turn. Unlike the tokens between turns, a prompt may name them to ask for a format."""
_BETWEEN_BARS = re.compile(r"<\|.+\|>")
"""A token such as `<|user|>`, which is a control token even if the tokenizer does not mark it as special."""


def control_tokens(added_tokens: Mapping[int, Any], template: str) -> set[str]:
    """Return the added tokens that structure a conversation. The others, such as domain terms, are vocabulary."""
    controls = set()
    for token in added_tokens.values():
        text = token.content
        is_in_template = text.startswith(("<", "[")) and text in template
        if token.special or is_in_template or text in TURN_TAGS or _BETWEEN_BARS.fullmatch(text):
            controls.add(text)
    return controls


def encode_escaped(tokenizer: Any, text: str) -> list[int]:
    """Tokenize text in which each control token that is not escaped becomes that token."""
    # A lone surrogate, which JSON allows, would make the tokenizer raise.
    pieces = text.encode(errors="replace").decode().split(BREAK)
    return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]


class Escaper:
    """Escapes a tokenizer's control tokens in messages and tool schemas."""

    def __init__(self, controls: Collection[str]) -> None:
        # Text may spell `BREAK` too, and must not lose those characters.
        tokens = {*controls, BREAK}
        self._all = _TokenEscaper(tokens)
        self._in_prompt = _TokenEscaper(tokens - set(TURN_TAGS))
        self._in_answer = _TokenEscaper(tokens - {CALL, END_CALL})
        self._in_wrapped_result = _TokenEscaper(tokens - {RESPONSE, END_RESPONSE})

    def prompt_text(self, text: str) -> str:
        """Escape the text of a system message or a first user message, where tags keep their tokens."""
        return self._in_prompt.escape(text)

    def tools(self, schemas: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return a copy of tool schemas with all of their text escaped."""
        return self._escape_nested(schemas)

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        """Return a copy of a whole conversation with all of its text escaped."""
        escaped = []
        follows_reply = False
        for message in messages:
            others = {key: value for key, value in message.items() if key != "content"}
            copy = self._escape_nested(others)
            if "content" in message:
                copy["content"] = self._escape_content(message, follows_reply=follows_reply)
            escaped.append(copy)
            if message["role"] == "assistant":
                follows_reply = True
        return escaped

    def _escape_content(self, message: Message, *, follows_reply: bool) -> Any:
        content = message["content"]
        if isinstance(content, str) and message["role"] == "assistant":
            reasoning = str(message.get("reasoning_content") or "").strip()
            return self._escape_reply(content, reasoning)
        is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
        if not isinstance(content, str) and not is_parts:
            return self._escape_nested(content)
        escaper = self._escaper_for(message, follows_reply=follows_reply)
        if isinstance(content, str):
            return escaper.escape(content)
        return [
            part | {"text": escaper.escape(part["text"])} if isinstance(part.get("text"), str) else part
            for part in content
        ]

    def _escaper_for(self, message: Message, *, follows_reply: bool) -> "_TokenEscaper":
        """Return the escaper for a message's text, which depends on its role and its position."""
        if message["role"] == "tool":
            return self._all
        if message["role"] != "user" or not follows_reply:
            return self._in_prompt
        # An agent that parses calls itself sends their results as a user message in these tags, as Qwen allows.
        text = message_text(message).strip()
        is_wrapped_result = text.startswith(RESPONSE) and text.endswith(END_RESPONSE)
        return self._in_wrapped_result if is_wrapped_result else self._all

    def _escape_reply(self, text: str, reasoning: str) -> str:
        """Escape a reply, in which the tags around its own reasoning and calls keep their tokens."""
        opens_reasoning = text.lstrip().startswith(THINK)
        if reasoning and not opens_reasoning and not text.lstrip().startswith(reasoning):
            # Its reasoning is in a key of its own, so all of the text is the answer.
            return self._in_answer.escape(text)
        start = answer_start(text, opened=False)
        if start is None:
            start = len(text) if opens_reasoning else 0
        return self._in_prompt.escape(text[:start]) + self._in_answer.escape(text[start:])

    def _escape_nested(self, value: Any) -> Any:
        """Escape all control tokens in every string of a JSON value, including its keys."""
        if isinstance(value, str):
            return self._all.escape(value)
        if isinstance(value, dict):
            return {self._escape_nested(key): self._escape_nested(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape_nested(item) for item in value]
        return value


class _TokenEscaper:
    """Escapes one fixed set of tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        tokens = sorted(token for token in tokens if len(token) > 1)
        first_characters = "".join({token[0] for token in tokens})
        self._first_character = re.compile(f"[{re.escape(first_characters)}]")
        # For `<think>` this is `<(?=think>)`. A match is only the first character, so overlapping tokens are all found.
        self._whole_token = re.compile("|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens))
        self._prefixes = {token[:length] for token in tokens for length in range(1, len(token))}
        self._max_length = max(map(len, tokens))

    def escape(self, text: str) -> str:
        """Return the text with `BREAK` after the first character of each token that it spells."""
        if not self._first_character.search(text):
            return text
        breaks = {match.end() for match in self._whole_token.finditer(text)}
        # Also break an incomplete token at the end, because whatever the template puts next could complete it.
        end = len(text.rstrip())
        for match in self._first_character.finditer(text, max(0, end - self._max_length), end):
            if text[match.start() : end] in self._prefixes:
                breaks.add(match.end())
        edges = [0, *sorted(breaks), len(text)]
        return BREAK.join(text[start:stop] for start, stop in itertools.pairwise(edges))
