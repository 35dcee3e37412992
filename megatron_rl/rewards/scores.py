"""This module reads what users' rewards and environments return."""

import math
from collections.abc import Mapping
from typing import Any

from megatron_rl.utils.text import shorten

NOTE_CHARS = 4000


def read_score(value: Any) -> dict[str, float]:
    """The finite numbers in a number or a dict. A bare number is called `score`."""
    items = value.items() if isinstance(value, Mapping) else [("score", value)]
    return {str(key): float(item) for key, item in items if is_finite_number(item)}


def read_notes(value: Any) -> dict[str, str]:
    """The texts in a dict, such as a judge's reasons."""
    items = value.items() if isinstance(value, Mapping) else ()
    return {str(key): shorten(item, NOTE_CHARS) for key, item in items if isinstance(item, str) and item}


def is_no_score(value: Any) -> bool:
    return value is None or (isinstance(value, Mapping) and value.get("score", 0) is None)


def is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
