"""This module decides what value the model meant by what it wrote for a tool's parameter."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatron_rl.chat.calls import load_json

_LIKE_A_VALUE = re.compile(r"None|null|[Tt]rue|[Ff]alse|-?\d[\d.eE+-]*|[\[{(].*", re.DOTALL)
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def meant(written: Any, kind: TypeAdapter[Any], is_text: bool) -> Any:
    """The value to validate. In XML `None` is a null wherever the type has one, and text wherever it has not."""
    if not isinstance(written, str):
        return written
    if is_text and _LIKE_A_VALUE.fullmatch(written.strip()):
        with contextlib.suppress(*_UNREADABLE):
            kind.validate_json(json.dumps(value := _literal(written)), strict=True)
            return value
    with contextlib.suppress(ValidationError):
        kind.validate_python(written)
        return written
    with contextlib.suppress(*_UNREADABLE):
        return _literal(written)
    return written


def counts_a_truth_value(given: Any, checked: Any) -> bool:
    """Whether validation took a true or false anywhere in `given` for the number 1 or 0."""
    if isinstance(given, list | tuple) and isinstance(checked, list | tuple):
        return any(map(counts_a_truth_value, given, checked))
    if isinstance(given, dict) and isinstance(checked, dict):
        return any(map(counts_a_truth_value, given.values(), checked.values()))
    return isinstance(given, bool) and type(checked) in (int, float)


def _literal(text: str) -> Any:
    """As JSON, or as Python, which is how some templates write values."""
    try:
        return load_json(text)
    except json.JSONDecodeError:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
