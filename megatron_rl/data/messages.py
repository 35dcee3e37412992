"""This module checks one message, and turns other tools' keys for calls, reasoning and loss into those of templates."""

import json
from typing import Any

from megatron_rl.data.rows import RowError, message_text
from megatron_rl.records import Message

ROLES = ("system", "user", "assistant", "tool")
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
"""False or 0 keeps a reply out of the loss. So does torchtune's `masked: true`."""
_KNOWN_KEYS = {"role", "content", "name", "id", "tool_call_id", "tool_calls", "function_call", "masked", "eot"}
_KNOWN_KEYS |= {*REASONING_KEYS, *LOSS_KEYS}
_SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def read_message(given: Any, remarks: list[str]) -> Message:
    """What is not honoured is added to `remarks`. A reply that is not to be trained on gets `loss: False`."""
    if not isinstance(given, dict) or given.get("role") not in ROLES:
        raise RowError(f"has the message {given!r:.80}. Each needs `content` and a `role`: {', '.join(ROLES)}.")
    if len(given) == 2 and isinstance(given.get("content"), str):
        return given
    message = {key: value for key, value in given.items() if value is not None}
    message_text(message)
    remarks += [
        f"has the key `{key}` in a message, which has no effect unless the chat template reads it"
        for key in message
        if key not in _KNOWN_KEYS and message[key] not in ("", [], {})
    ]
    is_reply, trained = message["role"] == "assistant", _is_trained(message, remarks)
    if not is_reply:
        return message
    calls = _calls(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    if isinstance(parts := message.get("content"), list):
        thoughts = [part for part in parts if part.get("type") in ("thinking", "reasoning")]
        reasoning = reasoning or "".join(str(p.get(p["type"]) or p.get("text") or "") for p in thoughts)
        message["content"] = rest = [part for part in parts if part not in thoughts]
        if all(part.get("type", "text") == "text" for part in rest):
            message["content"] = message_text(message)
        remarks += ["has a `tool_use` part in a reply, which is left out; use `tool_calls`"] * any(
            part.get("type") == "tool_use" for part in rest
        )
    if not isinstance(reasoning, str):
        raise RowError(f"has a reply whose reasoning is {reasoning!r:.80}. It must be text.")
    if "content" not in message and not calls:
        raise RowError(f"has the message {given!r:.80}, with neither `content` nor `tool_calls`. Mend it.")
    extra = {"tool_calls": calls, "reasoning_content": reasoning}
    return (
        {"content": ""}
        | message
        | {key: value for key, value in extra.items() if value}
        | ({} if trained else {"loss": False})
    )


def parsed(value: Any, what: str) -> Any:
    """Parse JSON text. The OpenAI API and flat files hold tools and calls so, and chat templates want the values."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RowError(f"has {what} that are not JSON: {value!r:.80}. Mend them.") from None


def tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _is_trained(message: Message, remarks: list[str]) -> bool:
    trained = True
    for key in (key for key in (*LOSS_KEYS, "masked") if key in message):
        switch = _SWITCHES.get(str(message[key]).lower())
        wanted = None if switch is None else switch != (key == "masked")
        trained &= wanted is not False
        if wanted is None or (wanted and message["role"] != "assistant"):
            remarks.append(f"has `{key}` in a {message['role']} message, but a loss is on whole replies or not at all")
    return trained


def _calls(given: Any) -> list[dict[str, Any]]:
    calls, given = [], parsed(given, "tool calls")
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise RowError(f"has the tool call {call!r:.80}. Each needs a `name` and `arguments`.")
        arguments = parsed(function.get("arguments") or function.get("parameters") or {}, "a tool call's arguments")
        if not isinstance(arguments, dict):
            raise RowError(f"has a tool call whose arguments are {arguments!r:.80}. They must be an object.")
        calls.append(tool_call(function["name"], arguments))
    return calls
