"""This module reads a row for SFT: a conversation with replies, and the tools that were on offer."""

import json
import re
from dataclasses import dataclass
from typing import Any

from megatron_rl.config import DataConfig
from megatron_rl.data.rows import (
    Row,
    RowError,
    as_text,
    checked_message,
    find_prompt_column,
    lookup,
    message_text,
    read_conversation,
)
from megatron_rl.records import Message

# A worked solution comes before the bare answer, the other way round than for RL.
REPLY_NAMES = ("completion", "response", "output", "solution", "answer", "target")
_RETOOL_ROUND = re.compile(r"</code>\s*<interpreter>")
_RETOOL_QUESTION = "*user question:*"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """It ends with a reply."""
    tools: list[dict[str, Any]]
    from_retool: bool


def read_sft_row(row: Row, config: DataConfig) -> Conversation:
    messages = read_conversation(row, config.prompt_key or find_prompt_column(row))
    if messages[-1]["role"] != "assistant":
        messages = messages + _replies(row, config.answer_key)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise RowError(
            f"has no reply to learn from. Give it an assistant message, or a column called {', '.join(REPLY_NAMES)}, "
            "or set data.answer_key."
        )
    if all(message["role"] != "user" for message in messages[: replies[0]]):
        raise RowError("has a reply before any user message. Mend or remove the row.")
    messages = [_with_parsed_calls(message) for message in messages[: replies[-1] + 1]]
    from_retool = len(replies) == 1 and _is_retool(*map(message_text, messages[-2:]))
    if from_retool:
        messages[-2:] = _from_retool(*map(message_text, messages[-2:]))
    if config.system_prompt and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    return Conversation(messages, _tools(row), from_retool)


def _replies(row: Row, key: str | None) -> list[Message]:
    for name in (key,) if key else REPLY_NAMES:
        value = lookup(row, name)
        if isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value):
            return [checked_message(item) for item in value]
        if text := as_text(value):
            return [{"role": "assistant", "content": text}]
    return []


def _parsed(value: Any, what: str) -> Any:
    """Parse JSON text. The OpenAI API and flat files hold tools and calls so, and chat templates want the values."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RowError(f"has {what} that are not JSON: {value!r:.80}. Mend them.") from None


def _with_parsed_calls(message: Message) -> Message:
    calls, given = [], _parsed(message.get("tool_calls") or [], "tool calls")
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise RowError(f"has the tool call {call!r:.80}. Each needs a `name` and `arguments`.")
        if not isinstance(arguments := _parsed(function.get("arguments") or {}, "a tool call's arguments"), dict):
            raise RowError(f"has a tool call whose arguments are {arguments!r:.80}. They must be an object.")
        calls.append(_call(function["name"], arguments))
    plain = {key: value for key, value in message.items() if key != "tool_calls" and value is not None}
    if "content" not in plain and not calls:
        raise RowError(f"has the message {message!r:.80}, with neither `content` nor `tool_calls`. Mend it.")
    plain = {"content": ""} | plain
    return plain | {"tool_calls": calls} if calls else plain


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _tools(row: Row) -> list[dict[str, Any]]:
    tools = _parsed(lookup(row, "tools") or [], "tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError(f"has the tools {tools!r:.80}. They must be a list of JSON schemas.")
    return tools


def _is_retool(question: str, reply: str) -> bool:
    return _without_instructions(question) != question or _RETOOL_ROUND.search(reply) is not None


def _without_instructions(prompt: str) -> str:
    instructions, marker, question = prompt.partition(_RETOOL_QUESTION)
    return question.lstrip("*") if marker and "<interpreter>" in instructions else prompt


def _from_retool(question: str, reply: str) -> list[Message]:
    """Turn ReTool's code blocks into the model's own tool calls, and drop the prompt's instructions for them."""
    messages: list[Message] = [{"role": "user", "content": _untagged(_without_instructions(question))}]
    while found := _RETOOL_ROUND.search(reply):
        text, opened, code = reply[: found.start()].rpartition("<code>")
        output, closed, reply = reply[found.end() :].partition("</interpreter>")
        if not opened or not closed:
            raise RowError("has a reply in which <code> or </interpreter> is missing. Mend or remove the row.")
        code = re.sub(r"\A```\w*\n", "", code.strip()).removesuffix("```").strip("\n")
        call = _call("code_interpreter", {"code": code})
        messages.append({"role": "assistant", "content": text.strip(), "tool_calls": [call]})
        messages.append({"role": "tool", "content": output.strip()})
    return [*messages, {"role": "assistant", "content": _untagged(reply)}]


def _untagged(text: str) -> str:
    return text.replace("<answer>", "").replace("</answer>", "").strip()
