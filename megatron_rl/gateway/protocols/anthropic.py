"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from megatron_rl.gateway import parsing
from megatron_rl.gateway.completions import (
    ApiError,
    Completion,
    CompletionRequest,
    ContextOverflow,
    Json,
    ToolSet,
    new_id,
)
from megatron_rl.gateway.parsing import ContentPart, ParsedMessage, Parser
from megatron_rl.gateway.protocols import anthropic_tools
from megatron_rl.gateway.protocols.base import (
    NonEmptyStr,
    PositiveInt,
    RequestBody,
    effort_in,
    encode_named_event,
    output_format_messages,
)

_STOP_REASONS = {"end": "end_turn", "length": "max_tokens", "calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_BILLING_PREFIX = "x-anthropic-billing-header"
"""Some agents start the system prompt with such a block. It differs in every request, so it is dropped."""


class MessagesBody(RequestBody):
    """A request to /v1/messages."""

    messages: msgspec.Raw
    system: str | list[Any] | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: list[NonEmptyStr] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None

    def parse(self, parser: Parser) -> CompletionRequest:
        format_messages = output_format_messages((self.output_config or {}).get("format"))
        system = [part for part in parser.parse_content(self.system or []) if not str(part).startswith(_BILLING_PREFIX)]
        tools = parser.parse_tools(self.tools, _add_tool)

        messages = format_messages + self.single_call_messages(tools)
        if system:
            messages.append(parsing.input_message("system", system))
        messages += parser.parse_messages(self.messages, _parse_message)

        ignored = self.ignored_settings()
        if format_messages:
            ignored.append("output_config.format")
        if self.thinking and "budget_tokens" in self.thinking:
            ignored.append("thinking.budget_tokens")

        return CompletionRequest(
            messages=parsing.arrange_conversation(messages),
            tools=tools.schemas,
            unsupported_tools=tools.unsupported,
            may_call_tools=self.tool_choice_type != "none",
            tool_instruction=self.tool_instruction(tools, self.tool_choice_fields.get("name")),
            stop=self.stop_sequences or [],
            max_tokens=self.max_tokens,
            ignored_settings=ignored,
            reasoning_effort=effort_in(self.output_config),
            allows_prefill=True,
        )

    def initial_response(self, prompt_tokens: int) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        }

    def final_response(self, initial: Json, completions: list[Completion], parser: Parser) -> Json:
        (completion,) = completions
        blocks: list[Json] = []
        # A program that did not ask for thinking expects the text in the first block.
        if completion.reasoning and self.thinking and self.thinking.get("type") != "disabled":
            blocks.append({"type": "thinking", "thinking": completion.reasoning, "signature": "unsigned"})
        if completion.text or not completion.calls:
            blocks.append({"type": "text", "text": completion.text})
        for call in completion.calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})

        response = initial | {
            "content": blocks,
            "stop_reason": _STOP_REASONS[completion.finish_reason],
            "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": completion.completion_tokens},
        }
        if completion.stop_text is not None and not completion.calls:
            response["stop_reason"] = "stop_sequence"
            response["stop_sequence"] = completion.stop_text
        return response

    def opening_events(self, initial: Json) -> list[Json]:
        return [{"type": "message_start", "message": initial}]

    def ping_event(self, initial: Json) -> Json:
        return {"type": "ping"}

    def content_events(self, response: Json) -> Iterator[Json]:
        for index, block in enumerate(response["content"]):
            yield from _block_events(block, index)
        ending = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": ending, "usage": response["usage"]}
        yield {"type": "message_stop"}

    def error_event(self, initial: Json, error: ApiError) -> Json:
        return anthropic_error(error)

    def encode_event(self, event: Json, sequence_number: int) -> str:
        return encode_named_event(event)


def anthropic_error(error: ApiError) -> Json:
    """Return an error's body in Anthropic's format."""
    message = str(error)
    if isinstance(error, ContextOverflow):
        # Anthropic's clients recognize an overflow by this wording.
        message = f"prompt is too long: {error.tokens} tokens > {error.max_tokens} maximum ({error.config_key})"
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


def _parse_message(item: Any, parser: Parser) -> list[ParsedMessage]:
    """Parse a message. This API puts tool results inside a user message, and each becomes a message of its own."""
    match item:
        case {"role": "user" | "assistant" | "system" as role, "content": content}:
            blocks = content if isinstance(content, list) else [content]
        case _:
            raise parsing.unreadable("message", item)

    tool_results = []
    calls = []
    reasoning = ""
    parts: list[ContentPart] = []
    for block in blocks:
        match block:
            case {"type": "tool_result"}:
                tool_results.append(_parse_tool_result(block, parser))
            case {"type": "tool_use", "name": name}:
                calls.append(parsing.parse_tool_call(block.get("id"), name, block.get("input")))
            case {"type": "thinking" | "redacted_thinking"}:
                reasoning += block.get("thinking") or ""
            case _:
                parts += parser.parse_content(block)

    if role == "assistant":
        return [parsing.assistant_message(parsing.join_text(parts), reasoning=reasoning, calls=calls)]
    if tool_results and not parts:
        return tool_results
    return [*tool_results, parsing.input_message(role, parts)]


def _parse_tool_result(block: Json, parser: Parser) -> ParsedMessage:
    parts = parser.parse_content(block.get("content") or [])
    if block.get("is_error"):
        parts.insert(0, "Error:")
    return parsing.input_message("tool", parts, block["tool_use_id"])


def _add_tool(tool: Any, tools: ToolSet) -> None:
    match tool:
        case {"name": name, "input_schema": parameters}:
            tools.schemas.append(parsing.function_schema(name, tool.get("description"), parameters))
        case {"type": str(tool_type)} if tool_type != "custom":
            described = anthropic_tools.describe(tool)
            if described is None:
                tools.unsupported.append(tool_type)
            else:
                tools.schemas.append(parsing.function_schema(tool["name"], *described))
        case _:
            raise parsing.unreadable("tool, which has no input_schema", tool)


def _block_events(block: Json, index: int) -> Iterator[Json]:
    """Yield the events that stream a content block: empty at first, then with one delta per field."""
    empty_fields: Json
    if block["type"] == "tool_use":
        empty_fields = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    else:
        empty_fields = {key: "" for key in block if key != "type"}
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty_fields]
    yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}
