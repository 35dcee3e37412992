"""The requests, replies and errors of the gateway, in a form that is independent of the client's API."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_rl.chat.turns import Schemas
from megatron_rl.records import Message

type Json = dict[str, Any]
type FinishReason = Literal["end", "length", "calls"]


class ApiError(Exception):
    """An error that is sent to the client, with an HTTP `status` and OpenAI's `code` for the cause."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ContextOverflow(ApiError):
    """A request that does not fit in the context.

    Agents recognize this error by its wording and then shorten their history, so the wording must not change.
    """

    def __init__(self, *, config_key: str, tokens: int, max_tokens: int) -> None:
        super().__init__(
            f"This model's maximum context length is {max_tokens} tokens. However, your messages resulted in {tokens} "
            f"tokens, which exceeds the context window ({config_key}).",
            code="context_length_exceeded",
        )
        self.config_key = config_key
        self.tokens = tokens
        self.max_tokens = max_tokens


@dataclass(frozen=True, kw_only=True)
class DeclaredTool:
    """A tool as a Responses request declares it. The model sees each one as a function with a flat name."""

    name: str
    namespace: str | None
    is_custom: bool
    """Whether it takes free text, which the model gives as the argument `input`."""


@dataclass(kw_only=True)
class ToolSet:
    """The tools of a request."""

    schemas: Schemas = field(default_factory=list)
    """The function schemas that the model is shown."""
    unsupported: list[str] = field(default_factory=list)
    """The types of the tools that only the API's own servers could run or describe, such as `web_search`."""
    declared: dict[str, DeclaredTool] = field(default_factory=dict)
    """The Responses API's tools, by the name that the model sees."""


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    """What a client asks the model for."""

    messages: list[Message]
    """The whole history, arranged as chat templates expect it."""
    tools: Schemas
    unsupported_tools: list[str]
    """The types of the tools that the model is not shown."""
    may_call_tools: bool
    tool_instruction: str
    """What `tool_choice` asks of this one reply, in words for the model. Empty if it asks nothing."""
    stop: list[str]
    max_tokens: int | None
    ignored_settings: list[str]
    """The names of the request's settings that the gateway overrides."""
    reasoning_effort: str | None = None
    """The value that the request gives the chat template's variable of this name."""
    num_choices: int = 1
    allows_prefill: bool = False
    """Whether the API treats a final assistant message as the start of a reply, for the model to continue."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model made."""

    id: str
    name: str
    arguments: Json

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One sampled reply, split into the parts that the APIs report."""

    text: str
    reasoning: str
    calls: list[ToolCall]
    finish_reason: FinishReason
    stop_text: str | None
    """The stop string of the request that ended the reply, if one did."""
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    """How many of the completion's tokens are reasoning."""


def new_id(prefix: str) -> str:
    """Return a random id for a response, an output item or a tool call."""
    return prefix + secrets.token_hex(12)
