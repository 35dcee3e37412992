"""This module reads a reply's tool calls: Qwen3.5's XML or Hermes' JSON, between `<tool_call>` tags."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

_FUNCTION = re.compile(r"<function=([^<>\n]{1,200})>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]{1,200})>")


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why it cannot be read, in words for the model."""


def parse_calls(reply: str) -> list[Call]:
    """Calls in the reasoning are only thought of. This takes linear time on any text."""
    before, closed, after = reply.partition("</think>")
    calls = []
    for block in (after if closed else before).split("<tool_call>")[1:]:
        body, closed, _ = block.rpartition("</tool_call>")
        try:
            if not closed:
                raise ValueError("</tool_call> is missing")
            body = body.strip()
            calls.append(_from_json(body) if body.startswith("{") else _from_xml(body))
        except (ValueError, RecursionError) as error:
            calls.append(Call(problem=f"the tool call is malformed: {error}."))
    return calls


def _from_json(body: str) -> Call:
    value = json.loads(body, strict=False)  # Models write code with bare newlines.
    arguments = value.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    if not isinstance(value.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError('expected {"name": "...", "arguments": {...}}')
    return Call(value["name"], arguments)


def _from_xml(body: str) -> Call:
    """Every value is text here; the tool's types say what it means."""
    if not (function := _FUNCTION.match(body)) or not body.endswith("</function>"):
        raise ValueError("expected <function=name>...</function>, or a JSON object")
    *parts, rest = body[function.end() :].removesuffix("</function>").split("</parameter>")
    arguments = {}
    for part in parts:
        if not (parameter := _PARAMETER.match(part)):
            raise ValueError("expected <parameter=name>")
        if (name := parameter[1].strip()) in arguments:
            raise ValueError(f"the parameter {name} is given twice")
        # Only the template's own newlines go: code needs its indentation.
        arguments[name] = part[parameter.end() :].removeprefix("\n").removesuffix("\n")
    if rest.strip():
        raise ValueError("expected <parameter=name>...</parameter>")
    return Call(function[1].strip(), arguments)
