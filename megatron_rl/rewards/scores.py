"""This module reads the numbers that users' rewards and environments return."""

import math
from collections.abc import Mapping
from typing import Any


def read_score(value: Any) -> dict[str, float]:
    """The finite numbers in a number or a dict. A bare number is called `score`."""
    items = value.items() if isinstance(value, Mapping) else [("score", value)]
    return {str(key): float(item) for key, item in items if is_finite_number(item)}


def is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
