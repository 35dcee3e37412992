"""Read the values in a row, whatever kind of file it came from."""

import ast
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from megatron_rl.records import MEDIA_KINDS, Message

type Row = Mapping[str, Any]

PROMPT_NAMES = ("prompt", "messages", "question", "problem", "query", "instruction", "input")
"""Column names that are recognised as the prompt."""
CONVERSATION_NAMES = ("conversations", "conversation")
"""ShareGPT's and LMSYS's column names for a list of messages."""
ANSWER_NAMES = ("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "solution", "target", "output")
"""Column names that are recognised as the reference answer, in order of preference.

`answer` comes before `solution`, because sets that have both keep the worked steps in `solution`.
"""


class RowError(Exception):
    """A problem with one row.

    The message starts with a verb, as in "has no prompt". The caller puts the row's file and number in front of it.
    """


def normalize_name(name: str) -> str:
    """Return a column name in the form used for comparisons: ` Final Answer` becomes `final_answer`."""
    return name.strip().lower().replace(" ", "_")


def lookup(row: Any, name: str) -> Any:
    """Return the value of the column `name`, or None if there is no such column.

    An exact match wins over a normalized one. Dots reach into nested columns, also where those are stored as JSON text.
    """
    if isinstance(row, str) and row.startswith("{"):
        row = from_text(row)
    if not isinstance(row, dict):
        return None
    if name in row:
        return row[name]
    wanted = normalize_name(name)
    keys = [key for key in row if normalize_name(key) == wanted]
    if len(keys) > 1:
        raise RowError(f"has the columns {' and '.join(keys)}. Name one exactly in data.prompt_key or data.answer_key.")
    if keys:
        return row[keys[0]]
    outer, dot, inner = name.partition(".")
    return lookup(lookup(row, outer), inner) if dot else None


def message_text(message: Message) -> str:
    """Return a message's text. If its content is a list of parts, their texts are joined and media are left out."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message["role"] == "assistant":  # A turn that only calls tools.
        return ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(str(part.get("text") or "") for part in content)
    raise RowError(f"has a {message['role']} message whose content is {content!r:.80}. It must be text.")


def media_kind(part: dict[str, Any]) -> str | None:
    """Return `image` or `video` if one part of a message's content is that, or an empty slot for it."""
    for kind in MEDIA_KINDS:
        names = (kind, f"{kind}_url")
        if part.get("type") in names or any(part.get(name) is not None for name in names):
            return kind
    return None


def as_answer(value: Any) -> str:
    """Return a cell as a reference answer. Of a GSM8K solution that ends in `#### 18`, only `18` is kept."""
    answer = as_text(value)
    if "####" not in answer:
        return answer
    last_line = answer.rpartition("\n")[2]
    # Test cases that are stored as JSON may contain the same marker.
    is_json = answer.endswith(('"}', '"]', "]}", "}]"))
    if is_json or "####" not in last_line:
        return answer
    return last_line.rpartition("####")[2].strip()


def as_text(value: Any) -> str:
    """Return a cell as stripped text, which is empty for a missing value.

    18.0 becomes `18`, because pandas stores a column of integers as floats as soon as one of them is missing.
    """
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list) and len(value) <= 1:
        return as_text(value[0]) if value else ""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)).normalize(), "f")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).strip()


def without_nulls(value: Any) -> Any:
    """Return a nested value without the keys whose value is None.

    Parquet gives every message the keys of all the others, and chat templates test whether a key is present.
    """
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value


def from_text(cell: str) -> Any:
    """Parse a nested value that a flat file holds as text: JSON, or the Python literal that pandas writes."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(cell)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise RowError(f"has a cell that starts like JSON but is not valid: {cell!r:.80}. Fix the cell.") from None


def unseen_column_remark(column: str) -> str:
    """Return the warning for a column that looks like a part of the prompt, but is not in it."""
    return f"has the column `{column}`, which the model does not see; if it should, add it to the prompt"
