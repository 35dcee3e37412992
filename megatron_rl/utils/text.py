"""This module cuts long texts for a reader."""


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a text over `limit`. Both ends stay, since an error's cause comes last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters cut]\n{text[len(text) - (limit + 1) // 2 :]}"
