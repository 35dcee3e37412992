"""Read a row as a conversation. `train`, `eval` and `sft` all do this in the same way."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

from megatron_rl.data.columns import Columns
from megatron_rl.data.messages import is_message, parse_if_json_text, read_messages
from megatron_rl.data.rows import (
    Row,
    RowError,
    as_text,
    from_text,
    lookup,
    media_kind,
    message_text,
    unseen_column_remark,
)
from megatron_rl.records import Message

MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
"""The start of a list of messages that a flat file holds as text: `[{"role":` or `[{'from':`."""
INVALID_TOOLS_REMARK = "has tools that are not JSON schemas in a list, and the model does not see them"


@dataclass(slots=True)
class Conversation:
    """The messages and tools that were read from one row."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    """The JSON schemas of the tools that the model is offered."""
    prompt_columns: tuple[str, ...]
    """The columns that the prompt came from."""
    remarks: list[str]
    """Warnings about what the row holds and the model will not get. They are worded like a `RowError`."""


def read_conversation(row: Row, columns: Columns, system_prompt: str | None) -> Conversation:
    """Return the row's system message, history and prompt as one conversation. Its media are not attached yet.

    The system message is the first that exists of: one among the messages, the row's system column, `system_prompt`.
    """
    prompt_columns = columns.prompt_columns(row)
    for name in columns.unsupported_media:
        if as_text(row[name]):
            raise RowError(
                f"has audio in its column `{name}`, and only text, images and video are supported. If the model "
                f"does not need it, set data.ignore_columns=[{name}]."
            )
    remarks: list[str] = []
    messages = _read_prompt(row, prompt_columns, remarks)

    if columns.history and as_text(row[columns.history]):
        start = 1 if messages[0]["role"] == "system" else 0
        messages[start:start] = _read_history(row[columns.history], remarks)

    row_system = as_text(row[columns.system]) if columns.system else ""
    system = row_system or system_prompt
    if system and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})

    expected_in_prompt = columns.context
    if columns.system and row_system:
        expected_in_prompt = (*expected_in_prompt, columns.system)
    for name in expected_in_prompt:
        if not _appears_in(messages, row[name]):
            remarks.append(unseen_column_remark(name))

    tools = _read_tools(row[columns.tools], remarks) if columns.tools else []
    return Conversation(messages, tools, prompt_columns, remarks)


def _read_prompt(row: Row, prompt_columns: tuple[str, ...], remarks: list[str]) -> list[Message]:
    """Return the messages in the prompt's columns. Plain text becomes one user message."""
    if len(prompt_columns) == 1:
        value = lookup(row, prompt_columns[0])
    else:
        value = "\n\n".join(as_text(row[name]) for name in prompt_columns)
    if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
        value = from_text(value)

    if isinstance(value, str):
        messages = [{"role": "user", "content": value}]
    elif isinstance(value, list):
        messages = read_messages(value, remarks)
    elif isinstance(value, dict | bytes):
        raise RowError("has a prompt that is neither text nor a list of messages. Set data.prompt_key.")
    else:
        messages = [{"role": "user", "content": as_text(value)}]
    if not any(map(_is_nonempty_user_message, messages)):
        raise RowError(
            f"has no prompt: `{prompt_columns[0]}` is missing, empty or has no user message. Fix or remove the row."
        )
    return messages


def _is_nonempty_user_message(message: Message) -> bool:
    if message["role"] != "user":
        return False
    if message_text(message).strip():
        return True
    content = message["content"]
    return isinstance(content, list) and any(map(media_kind, content))


def _read_history(value: Any, remarks: list[str]) -> list[Message]:
    """Return earlier turns, from messages or from the `[user, assistant]` pairs of ms-swift and LLaMA-Factory."""
    if isinstance(value, str):
        with contextlib.suppress(RowError):
            value = from_text(value)
    match value:
        case [*turns] if all(map(is_message, turns)):
            return read_messages(turns, remarks)
        case [*turns] if all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
            messages = []
            for question, reply in turns:
                messages.append({"role": "user", "content": as_text(question)})
                messages.append({"role": "assistant", "content": as_text(reply)})
            return messages
        case [*_]:
            raise RowError(
                "has a `history` that is neither messages nor pairs of texts. Write it as one of those, or set "
                "data.ignore_columns=[history] if the model should not see it."
            )
    remarks.append("has a `history` that is neither messages nor pairs of texts, and the model does not see it")
    return []


def _read_tools(value: Any, remarks: list[str]) -> list[dict[str, Any]]:
    """Return the schemas in a `tools` cell. The cell, or each item in it, may be JSON text."""
    if not as_text(value):
        return []
    with contextlib.suppress(RowError):
        parsed = parse_if_json_text(value, "tools")
        tools = [parse_if_json_text(tool, "tools") for tool in parsed] if isinstance(parsed, list) else [parsed]
        if all(isinstance(tool, dict) for tool in tools):
            return tools
    remarks.append(INVALID_TOOLS_REMARK)
    return []


def _appears_in(messages: list[Message], value: Any) -> bool:
    """Return whether some message contains a cell's text. Of a nested value, only the last item is looked for."""
    while isinstance(value, list | dict) and value:
        items = list(value.values()) if isinstance(value, dict) else value
        value = items[-1]
    text = as_text(value or "")
    return any(text in message_text(message) for message in messages)
