"""OpenAI's Responses API."""

import json
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from megatron_rl.gateway import parsing
from megatron_rl.gateway.completions import (
    ApiError,
    Completion,
    CompletionRequest,
    DeclaredTool,
    Json,
    ToolCall,
    ToolSet,
    new_id,
)
from megatron_rl.gateway.parsing import ParsedMessage, Parser
from megatron_rl.gateway.protocols.base import (
    EMPTY_ARRAY,
    PositiveInt,
    RequestBody,
    effort_in,
    encode_named_event,
    output_format_messages,
)

_CUSTOM_TOOL_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""A custom tool takes free text. The model sees it as a function of one string."""


class ResponsesBody(RequestBody):
    """A request to /v1/responses."""

    input: msgspec.Raw = EMPTY_ARRAY
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    previous_response_id: str | None = None
    text: dict[str, Any] | None = None
    reasoning: dict[str, Any] | None = None
    store: bool | None = None
    conversation: Any = None
    background: bool | None = None
    prompt: Any = None

    def parse(self, parser: Parser) -> CompletionRequest:
        for name in ("conversation", "background", "prompt"):
            if getattr(self, name):
                raise ApiError(
                    f"The gateway does not support `{name}`. Send the history in `input`, or use previous_response_id."
                )
        format_messages = output_format_messages((self.text or {}).get("format"))
        tools = parser.parse_tools(self.tools, _add_tool)
        forced_tool = _flat_name(self.tool_choice_fields)

        messages = format_messages + self.single_call_messages(tools)
        if self.instructions:
            messages.append(parsing.input_message("system", [self.instructions]))
        messages += self._history(parser)

        ignored = self.ignored_settings()
        if format_messages:
            ignored.append("text.format")

        return CompletionRequest(
            messages=parsing.arrange_conversation(messages),
            tools=tools.schemas,
            unsupported_tools=tools.unsupported,
            may_call_tools=self.tool_choice_type != "none",
            tool_instruction=self.tool_instruction(tools, forced_tool),
            stop=[],
            max_tokens=self.max_output_tokens,
            ignored_settings=ignored,
            reasoning_effort=effort_in(self.reasoning),
        )

    def initial_response(self, prompt_tokens: int) -> Json:
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "incomplete_details": None,
            "error": None,
            "output": [],
            "previous_response_id": self.previous_response_id,
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": json.loads(bytes(self.tools)) or [],
            "usage": None,
        }

    def final_response(self, initial: Json, completions: list[Completion], parser: Parser) -> Json:
        """Return the whole response, and store it unless the request sets `store` to false."""
        (completion,) = completions
        is_truncated = completion.finish_reason == "length"
        status = "incomplete" if is_truncated else "completed"
        output = _output_items(completion, parser.parse_tools(self.tools, _add_tool), status)
        if self.store is not False:
            self._store(initial["id"], output, parser)
        return initial | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": output,
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": completion.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
                "total_tokens": completion.prompt_tokens + completion.completion_tokens,
            },
        }

    def opening_events(self, initial: Json) -> list[Json]:
        return [{"type": "response.created", "response": initial}, self.ping_event(initial)]

    def ping_event(self, initial: Json) -> Json:
        """Return the progress event again. The API has no ping, and Codex does not count a comment line as one."""
        return {"type": "response.in_progress", "response": initial}

    def content_events(self, response: Json) -> Iterator[Json]:
        for index, item in enumerate(response["output"]):
            for name, fields in _item_events(item):
                yield {"type": f"response.{name}", "output_index": index} | fields
        yield {"type": f"response.{response['status']}", "response": response}

    def error_event(self, initial: Json, error: ApiError) -> Json:
        failed = initial | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return {"type": "response.failed", "response": failed}

    def encode_event(self, event: Json, sequence_number: int) -> str:
        return encode_named_event(event | {"sequence_number": sequence_number})

    def _history(self, parser: Parser) -> list[ParsedMessage]:
        """Return the messages of the previous response and of `input`.

        `instructions` is left out, since the next response does not inherit it.
        """
        earlier = _load_stored(self.previous_response_id, parser) if self.previous_response_id else []
        input_is_string = memoryview(self.input)[:1] == b'"'
        if input_is_string:
            return [*earlier, parsing.input_message("user", [json.loads(bytes(self.input))])]
        return earlier + parser.parse_messages(self.input, _parse_item)

    def _store(self, response_id: str, output: list[Json], parser: Parser) -> None:
        """Store each output item for `item_reference`, and the whole conversation for `previous_response_id`."""
        reply = []
        for item in output:
            messages = _parse_item(item, parser)
            parser.stored[item["id"]] = messages
            reply += messages
        parser.stored[response_id] = self._history(parser) + reply


def _load_stored(stored_id: str, parser: Parser) -> list[ParsedMessage]:
    if stored_id not in parser.stored:
        raise ApiError(
            f"This episode has stored nothing with the id {stored_id!r:.60}.", code="previous_response_not_found"
        )
    return parser.stored[stored_id]


def _parse_item(item: Any, parser: Parser) -> list[ParsedMessage]:
    """Parse an input item. A reply's reasoning, text and calls are separate items, which are joined later."""
    match item:
        case {"role": "assistant", "content": content}:
            return [parsing.assistant_message(parsing.join_text(parser.parse_content(content)))]
        case {"role": "system" | "developer" | "user" as role, "content": content}:
            return [parsing.input_message(role, parser.parse_content(content))]
        case {"type": "reasoning"}:
            reasoning = "".join(part["text"] for part in item.get("content") or [])
            return [parsing.assistant_message(reasoning=reasoning)]
        case {"type": "function_call" | "custom_tool_call" as item_type, "name": _}:
            arguments = item.get("arguments") if item_type == "function_call" else {"input": item.get("input")}
            call = parsing.parse_tool_call(item.get("call_id"), _flat_name(item), arguments)
            return [parsing.assistant_message(calls=[call])]
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            return [parsing.input_message("tool", parser.parse_content(output), item.get("call_id"))]
        case {"type": "item_reference", "id": str(item_id)}:
            return _load_stored(item_id, parser)
    raise parsing.unreadable("item", item)


def _add_tool(tool: Any, tools: ToolSet) -> None:
    match tool:
        case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
            for member in members:
                description = "\n\n".join(filter(None, [tool.get("description"), member.get("description")]))
                _add_tool(member | {"namespace": namespace, "description": description}, tools)
        case {"type": "function" | "custom" as tool_type, "name": name}:
            is_custom = tool_type == "custom"
            description = tool.get("description") or ""
            grammar = (tool.get("format") or {}).get("definition")
            if grammar:
                description += f"\n\n`input` must follow this grammar:\n{grammar}"
            parameters = _CUSTOM_TOOL_PARAMETERS if is_custom else tool.get("parameters")
            flat_name = _flat_name(tool)
            tools.schemas.append(parsing.function_schema(flat_name, description, parameters))
            tools.declared[flat_name] = DeclaredTool(name=name, namespace=tool.get("namespace"), is_custom=is_custom)
        case {"type": str(tool_type)} if tool_type not in ("function", "custom", "namespace"):
            tools.unsupported.append(tool_type)
        case _:
            raise parsing.unreadable("tool", tool)


def _flat_name(named: Json) -> Any:
    """Return the name by which the model knows a tool, given the tool, a call of it or a `tool_choice`.

    The tool `add` in the namespace `math` is `math__add`.
    """
    namespace = named.get("namespace")
    if namespace:
        return f"{namespace.rstrip('_')}__{named['name']}"
    return named.get("name")


def _output_items(completion: Completion, tools: ToolSet, status: str) -> list[Json]:
    """Return a reply's reasoning, text and tool calls as output items."""
    items: list[Json] = []
    if completion.reasoning:
        content = [{"type": "reasoning_text", "text": completion.reasoning}]
        items.append({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": content})
    if completion.text or not completion.calls:
        part = {"type": "output_text", "text": completion.text, "annotations": [], "logprobs": []}
        items.append(
            {"id": new_id("msg_"), "type": "message", "role": "assistant", "status": status, "content": [part]}
        )
    for call in completion.calls:
        items.append(_call_item(call, tools) | {"status": status})
    return items


def _call_item(call: ToolCall, tools: ToolSet) -> Json:
    """Return a call under its tool's declared name and namespace.

    A call of a tool that does not exist is passed on, for the client to report.
    """
    tool = tools.declared.get(call.name) or DeclaredTool(name=call.name, namespace=None, is_custom=False)
    item = {"call_id": call.id, "name": tool.name}
    if tool.namespace:
        item["namespace"] = tool.namespace
    if tool.is_custom:
        return item | {"id": new_id("ctc_"), "type": "custom_tool_call", "input": str(call.arguments.get("input", ""))}
    return item | {"id": new_id("fc_"), "type": "function_call", "arguments": call.arguments_json}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    """Yield the name and fields of each event that streams an output item: empty at first, then in one delta."""
    empty_values: Json = {"arguments": "", "input": "", "content": []}
    empty_item = {key: empty_values.get(key, value) for key, value in item.items()}
    yield "output_item.added", {"item": empty_item | {"status": "in_progress"}}

    item_ref = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", item_ref | {"delta": item["arguments"]}
        yield "function_call_arguments.done", item_ref | {"arguments": item["arguments"], "name": item["name"]}
    if item["type"] == "custom_tool_call":
        yield "custom_tool_call_input.delta", item_ref | {"delta": item["input"]}
        yield "custom_tool_call_input.done", item_ref | {"input": item["input"]}
    for index, part in enumerate(item.get("content", [])):
        part_ref = item_ref | {"content_index": index}
        yield "content_part.added", part_ref | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", part_ref | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", part_ref | {"text": part["text"], "logprobs": []}
        yield "content_part.done", part_ref | {"part": part}
    yield "output_item.done", {"item": item}
