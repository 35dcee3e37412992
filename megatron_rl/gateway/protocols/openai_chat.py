"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

from megatron_rl.gateway import parsing
from megatron_rl.gateway.completions import ApiError, Completion, CompletionRequest, Json, ToolCall, ToolSet, new_id
from megatron_rl.gateway.parsing import ParsedMessage, Parser
from megatron_rl.gateway.protocols.base import (
    NonEmptyStr,
    PositiveInt,
    RequestBody,
    effort_in,
    openai_error,
    output_format_messages,
)

_FINISH_REASONS = {"end": "stop", "length": "length", "calls": "tool_calls"}


class ChatCompletionsBody(RequestBody):
    """A request to /v1/chat/completions."""

    END_OF_STREAM: ClassVar[str] = "data: [DONE]\n\n"

    messages: msgspec.Raw
    stop: NonEmptyStr | list[NonEmptyStr] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: PositiveInt | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = None
    functions: list[Any] | None = None
    stream_options: dict[str, Any] | None = None

    def parse(self, parser: Parser) -> CompletionRequest:
        if self.functions:
            raise parsing.unreadable("older form of `tools`", self.functions)
        format_messages = output_format_messages(self.response_format)
        tools = parser.parse_tools(self.tools, _add_tool)
        forced_tool = self.tool_choice_fields.get("function", {}).get("name")
        history = parser.parse_messages(self.messages, _parse_message)

        ignored = self.ignored_settings()
        template_variables = self.chat_template_kwargs or {}
        if template_variables.keys() - {"reasoning_effort"}:
            ignored.append("chat_template_kwargs")
        if self.logprobs:
            ignored.append("logprobs")
        if format_messages:
            ignored.append("response_format")

        return CompletionRequest(
            messages=parsing.arrange_conversation([*format_messages, *self.single_call_messages(tools), *history]),
            tools=tools.schemas,
            unsupported_tools=tools.unsupported,
            may_call_tools=self.tool_choice_type != "none",
            tool_instruction=self.tool_instruction(tools, forced_tool),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            ignored_settings=ignored,
            reasoning_effort=self.reasoning_effort or effort_in(template_variables, "reasoning_effort"),
            num_choices=self.n or 1,
        )

    def initial_response(self, prompt_tokens: int) -> Json:
        return {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": self.model}

    def final_response(self, initial: Json, completions: list[Completion], parser: Parser) -> Json:
        choices = [
            {
                "index": index,
                "message": _format_message(completion),
                "finish_reason": _FINISH_REASONS[completion.finish_reason],
            }
            for index, completion in enumerate(completions)
        ]
        prompt_tokens = completions[0].prompt_tokens
        completion_tokens = sum(completion.completion_tokens for completion in completions)
        reasoning_tokens = sum(completion.reasoning_tokens for completion in completions)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }
        return initial | {"object": "chat.completion", "choices": choices, "usage": usage}

    def opening_events(self, initial: Json) -> list[Json]:
        return [_chunk(initial, {"role": "assistant"}, index=index) for index in range(self.n or 1)]

    def ping_event(self, initial: Json) -> Json:
        """Return an empty chunk. A comment line would not reach the clients that time the gaps between chunks."""
        return _chunk(initial, {})

    def content_events(self, response: Json) -> Iterator[Json]:
        initial = {key: response[key] for key in ("id", "created", "model")}
        for choice in response["choices"]:
            delta = {key: value for key, value in choice["message"].items() if key != "role"}
            if "tool_calls" in delta:
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
            yield _chunk(initial, delta, index=choice["index"])
            yield _chunk(initial, {}, index=choice["index"], finish_reason=choice["finish_reason"])
        if self.stream_options and self.stream_options.get("include_usage"):
            yield _chunk(initial, {}) | {"choices": [], "usage": response["usage"]}

    def error_event(self, initial: Json, error: ApiError) -> Json:
        return openai_error(error)

    def encode_event(self, event: Json, sequence_number: int) -> str:
        return f"data: {json.dumps(event)}\n\n"


def _parse_message(item: Any, parser: Parser) -> list[ParsedMessage]:
    match item:
        case {"role": "assistant"}:
            text = parsing.join_text(parser.parse_content(item.get("content")))
            reasoning = item.get("reasoning_content") or item.get("reasoning") or ""
            calls = [
                parsing.parse_tool_call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
                for call in item.get("tool_calls") or []
            ]
            return [parsing.assistant_message(text, reasoning=reasoning, calls=calls)]
        case {"role": "system" | "developer" | "user" | "tool" as role, "content": content}:
            return [parsing.input_message(role, parser.parse_content(content), item.get("tool_call_id"))]
    raise parsing.unreadable("message", item)


def _add_tool(tool: Any, tools: ToolSet) -> None:
    match tool:
        case {"function": {"name": name} as function}:
            tools.schemas.append(parsing.function_schema(name, function.get("description"), function.get("parameters")))
        case {"type": str(tool_type)} if tool_type not in ("function", "custom"):
            tools.unsupported.append(tool_type)
        case _:
            raise parsing.unreadable("tool, which has no function with a name", tool)


def _format_message(completion: Completion) -> Json:
    message: Json = {"role": "assistant", "content": completion.text}
    if completion.calls and not completion.text:
        message["content"] = None
    if completion.reasoning:
        message["reasoning_content"] = completion.reasoning
    if completion.calls:
        message["tool_calls"] = [_format_call(call) for call in completion.calls]
    return message


def _format_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}


def _chunk(initial: Json, delta: Json, *, index: int = 0, finish_reason: str | None = None) -> Json:
    """Return a stream's chunk for the choice with this index."""
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return initial | {"object": "chat.completion.chunk", "choices": [choice]}
