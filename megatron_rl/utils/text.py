"""This module cuts long texts and lists for a reader."""

from collections.abc import Sequence


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a text over `limit`. Both ends stay, since an error's cause comes last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters cut]\n{text[len(text) - (limit + 1) // 2 :]}"


def listing(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
