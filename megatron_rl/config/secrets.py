"""This module hides what may be a secret in a config that is about to be shown or sent."""

import re
from typing import Any

HIDDEN = "(hidden)"
_FREE_FORM = ("options", "vllm")
"""The keys in these sections are the user's own, so no list of names could tell the secret ones."""
_SECRET_NAME = re.compile(r"token(?!s)|secret|pass|key|auth|cred|pin$", re.IGNORECASE)


def without_secrets(value: Any, is_free_form: bool = False, show_options: bool = False) -> Any:
    """Every text in a free-form section goes; with `show_options`, only the values with a secret's name."""
    if isinstance(value, dict):
        return {
            key: HIDDEN
            if item and is_free_form and _SECRET_NAME.search(str(key))
            else without_secrets(item, is_free_form or key in _FREE_FORM, show_options)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(item, is_free_form, show_options) for item in value]
    if not isinstance(value, str | bytes):
        return value
    return HIDDEN if value and is_free_form and not show_options else without_url_secrets(str(value))


def without_url_secrets(text: str) -> str:
    """An address keeps its host and its path."""
    text = re.sub(r"(?<=://)[^/\s]{1,500}@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^\s?#]{1,500}[?#])[^\s'\"]+", rf"\1{HIDDEN}", text)
