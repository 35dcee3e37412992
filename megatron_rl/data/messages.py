"""Check a conversation's messages, and convert them to the form that chat templates expect.

Data sets and agent logs have many names for a message's role, reasoning, tool calls and loss. After `read_messages`,
every message has a `role` and a `content`, which is text unless it includes media. A reply may also have
`reasoning_content`, `tool_calls` and `loss: False`.
"""

import json
from collections.abc import Sequence
from typing import Any

from megatron_rl.data.rows import RowError, media_kind, message_text
from megatron_rl.data.tool_results import IdsOf, calls_and_results, in_call_order, openai_ids
from megatron_rl.records import Message

_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "assistant": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
    "tool": "tool",
}
"""Our role for each speaker in ShareGPT's messages, which look like `{"from": "human", "value": "Hello"}`."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
LOSS_KEYS = (
    "loss",
    "train",
    "training",
    "trainable",
    "weight",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
)
"""False or 0 in any of these keeps a reply out of the loss. So does torchtune's `masked: true`."""
_BOOLEANS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
"""The values that a loss key may have, as lower-case text."""
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
"""The key of a tool call's arguments for OpenAI, Llama, LangChain and Anthropic, in that order."""
_KNOWN_KEYS = {
    "role",
    "content",
    "name",
    "id",
    "tool_call_id",
    "tool_calls",
    "function_call",
    "masked",
    "eot",
    "truncated",
    *REASONING_KEYS,
    *LOSS_KEYS,
}
"""Any other key in a message gets a warning."""
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")

TEXT_PART_TYPES = ("text", "input_text", "output_text")
REASONING_PART_TYPES = ("thinking", "reasoning")
_UNSUPPORTED_PART_TYPES = ("audio", "audio_url", "input_audio")


def read_messages(raw_messages: Sequence[Any], remarks: list[str]) -> list[Message]:
    """Return a conversation's messages in the standard form, with tool results in the order of their calls.

    Raises `RowError` for a message that cannot be read. `remarks` gains a warning for each key that has no effect.
    """
    messages = [_read_message(raw, remarks) for raw in raw_messages]
    if not any("tool_calls" in message for message in messages):
        return messages
    # Some logs have no ids, and name the function in each result instead.
    has_ids = any(message.get("tool_call_id") for message in messages)
    ids_of = openai_ids if has_ids else _function_names
    messages = in_call_order(messages, ids_of)
    _check_results_match_calls(messages, ids_of)
    return [_without_call_ids(message) for message in messages]


def is_message(value: Any) -> bool:
    """Return whether a value is meant as a message, in OpenAI's form or in ShareGPT's."""
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call in the form that chat templates expect."""
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def parse_if_json_text(value: Any, what: str) -> Any:
    """Parse a string as JSON, and return any other value as it is. `what` names the value in an error.

    The OpenAI API and flat files hold tools and calls as JSON text, while chat templates expect the parsed values.
    """
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise RowError(f"has {what} that are not JSON: {value!r:.80}. Fix or remove the row.") from None


def _read_message(raw: Any, remarks: list[str]) -> Message:
    if isinstance(raw, dict) and raw.get("role") is None and raw.get("from") is not None:
        raw = _from_sharegpt(raw)
    if not isinstance(raw, dict) or raw.get("role") not in _ROLES:
        raise RowError(f"has the message {raw!r:.80}. Each needs `content` and a `role`: {', '.join(_ROLES)}.")
    if len(raw) == 2 and isinstance(raw.get("content"), str):
        return raw  # The usual case, which must be fast.

    message = {key: value for key, value in raw.items() if value is not None}
    reasoning_in_parts = ""
    if isinstance(message.get("content"), list):
        message["content"], reasoning_in_parts = _read_parts(message["content"], message["role"])
    message_text(message)  # Refuses any other kind of content.
    _check_keys(message, remarks)
    is_trained = _read_loss_keys(message, remarks)
    if message["role"] != "assistant":
        if message.pop("tool_calls", None):
            raise RowError(f"has tool calls in its {message['role']} message. Move them to the assistant's.")
        return message

    calls = _read_tool_calls(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), reasoning_in_parts)
    if not isinstance(reasoning, str):
        raise RowError(f"has a reply whose reasoning is {reasoning!r:.80}. It must be text.")
    if "content" not in message and not calls:
        raise RowError(f"has the message {raw!r:.80}, with neither `content` nor `tool_calls`. Add one of them.")
    reply = {"content": ""} | message
    if calls:
        reply["tool_calls"] = calls
    if reasoning:
        reply["reasoning_content"] = reasoning
    if not is_trained:
        reply["loss"] = False
    return reply


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message with `role` in place of `from`, and `content` or `tool_calls` in place of `value`."""
    speaker = str(message["from"]).strip().lower()
    if speaker not in _SHAREGPT_ROLES or message.get("value") is None:
        speakers = ", ".join(_SHAREGPT_ROLES)
        raise RowError(f"has the message {message!r:.80}. Each needs a `value`, and in `from` one of {speakers}.")
    value_key = "tool_calls" if speaker == "function_call" else "content"
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    return others | {"role": _SHAREGPT_ROLES[speaker], value_key: message["value"]}


def _check_keys(message: Message, remarks: list[str]) -> None:
    """Refuse media outside the message's content, and warn about unknown keys."""
    for key in _MEDIA_KEYS:
        if message.get(key):
            raise RowError(f"has `{key}` in a message. Images and videos are read only as parts of its `content`.")
    for key, value in message.items():
        if key not in _KNOWN_KEYS and value not in ("", [], {}):
            remarks.append(f"has the key `{key}` in a message, which has no effect unless the chat template reads it")


def _read_loss_keys(message: Message, remarks: list[str]) -> bool:
    """Return whether the message may be trained on. Warn about a fractional weight, or a loss outside a reply."""
    role = message["role"]
    is_trained = True
    for key in (*LOSS_KEYS, "masked"):
        if key not in message:
            continue
        wants_loss = _BOOLEANS.get(str(message[key]).lower())
        if wants_loss is not None and key == "masked":
            wants_loss = not wants_loss
        if wants_loss is False:
            is_trained = False
        elif wants_loss is None or role != "assistant":
            remarks.append(f"has `{key}` in a {role} message, but a loss is on whole replies or not at all")
    return is_trained


# Content that is a list of parts.


def _read_parts(raw_parts: list[Any], role: str) -> tuple[str | list[dict[str, Any]], str]:
    """Return a message's content and its reasoning. The content is one text, unless it includes media."""
    content: list[dict[str, Any]] = []
    reasoning = ""
    for raw in raw_parts:
        if isinstance(raw, str):
            content.append({"type": "text", "text": raw})
            continue
        if not isinstance(raw, dict):
            raise _unreadable_part(raw, role)
        # Parquet gives each part the keys of all the others.
        part = {key: value for key, value in raw.items() if value is not None}
        part_type = part.get("type", "text")
        if part_type in _UNSUPPORTED_PART_TYPES or part.keys() & _UNSUPPORTED_PART_TYPES:
            raise RowError("has audio in a message. Only text, images and video are supported; remove it.")
        holds_media = any(part.get(key) for key in ("image", "image_url", "video", "video_url"))
        if part_type in TEXT_PART_TYPES and isinstance(part.get("text"), str) and not holds_media:
            content.append({"type": "text", "text": part["text"]})
        elif media_kind(part):
            if part.get("text"):
                raise _unreadable_part(part, role)
            content.append(part)
        elif part_type in REASONING_PART_TYPES and role == "assistant":
            text = part.get(part_type, part.get("text"))
            if not isinstance(text, str):
                raise _unreadable_part(part, role)
            reasoning += text
        else:
            raise _unreadable_part(part, role)
    if any(map(media_kind, content)):
        return content, reasoning
    return "".join(part["text"] for part in content), reasoning


def _unreadable_part(part: Any, role: str) -> RowError:
    return RowError(
        f"has a part that cannot be read in its {role} message: {part!r:.80}. Write text as "
        '{"type": "text", "text": ...}, calls in `tool_calls`, and results as `tool` messages.'
    )


# Tool calls and their results.


def _read_tool_calls(value: Any) -> list[dict[str, Any]]:
    """Return a reply's tool calls, from one call or a list of them. Each keeps its id, to be paired with a result."""
    parsed = parse_if_json_text(value, "tool calls")
    raw_calls = parsed if isinstance(parsed, list) else [parsed]
    calls = []
    for raw in raw_calls:
        function = raw.get("function", raw) if isinstance(raw, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise RowError(f"has the tool call {raw!r:.80}. Each needs a `name` and `arguments`.")
        raw_arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
        arguments = parse_if_json_text(raw_arguments, "a tool call's arguments")
        if not isinstance(arguments, dict):
            raise RowError(f"has a tool call whose arguments are {arguments!r:.80}. They must be an object.")
        call_id = raw.get("id", raw.get("call_id"))
        calls.append(tool_call(function["name"], arguments) | {"id": call_id})
    return calls


def _function_names(message: Message) -> list[str]:
    """Return the functions that a reply calls, or the function that a tool result comes from."""
    if message["role"] == "tool":
        return [str(message["name"])] if message.get("name") else []
    return [call["function"]["name"] for call in message.get("tool_calls") or ()]


def _check_results_match_calls(messages: Sequence[Message], ids_of: IdsOf) -> None:
    """Refuse parallel calls whose results, once sorted, would still stand at the positions of other calls."""
    for call_ids, result_positions in calls_and_results(messages, ids_of):
        result_ids = [call_id for position in result_positions for call_id in ids_of(messages[position])]
        has_distinct_parallel_calls = len(call_ids) > 1 and len(set(call_ids)) == len(call_ids)
        all_results_have_ids = len(result_ids) == len(result_positions)
        if has_distinct_parallel_calls and all_results_have_ids and result_ids != call_ids[: len(result_ids)]:
            raise RowError(
                f"has the tool calls {', '.join(call_ids):.80} and results for {', '.join(result_ids):.80}. The model "
                "pairs them by position, so give each call one result."
            )


def _without_call_ids(message: Message) -> Message:
    if message["role"] != "assistant" or "tool_calls" not in message:
        return message
    return message | {"tool_calls": [tool_call(**call["function"]) for call in message["tool_calls"]]}
