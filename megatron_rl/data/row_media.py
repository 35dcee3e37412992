"""Find a row's images, and attach them to its messages. docs/data.md lists the accepted forms."""

import re
from collections.abc import Iterable
from typing import Any

from megatron_rl.config import DataConfig
from megatron_rl.data.pictures import Picture
from megatron_rl.data.rows import Row, RowError, as_text, from_text, is_image_part, lookup, message_text, normalize_name
from megatron_rl.data.table import Table
from megatron_rl.records import Message

_IMAGE_COLUMN_NAMES = ("images", "image", "image_paths", "image_path", "image_urls", "image_url", "img")
"""In order of preference, because many sets keep an image's original path beside the image itself."""
_IMAGE_MARKER = re.compile(r"<image>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>")
"""What marks an image's position in a text: `<image>`, or Qwen's own three tokens."""
_NESTED_VALUE_AS_TEXT = re.compile(r"\s*(\[\s*[\"'\]{]|\{)")
"""The start of a list or an object in a flat file's cell: `["a.png"]` or `{"path": ...}`, but not `[1] cat.png`."""
_WRAPPER_KEYS = ("bytes", "image", "image_url", "path", "url")
"""The keys under which hub sets, Qwen, OpenAI and transformers wrap an image, in order of preference."""
_MARKER_REMEDIES = {
    "<image>": "If a column holds images, name it in data.image_key",
    "<video>": "Video is not supported",
    "<audio>": "Audio is not supported",
}

type _Parts = list[dict[str, Any]]
"""A message's content, as parts `{"type": "text", "text": ...}` and `{"type": "image", "image": ...}`."""


def find_image_column(names: Iterable[str], image_key: str | bool | None) -> str | None:
    """Return the column that holds the images, if any. `image_key` names it, and False says that there is none."""
    if image_key is not None:
        return image_key if isinstance(image_key, str) and image_key else None
    spelling = {normalize_name(name): name for name in names}
    return next((spelling[name] for name in _IMAGE_COLUMN_NAMES if name in spelling), None)


def column_images(row: Row, column: str | None) -> list[Any]:
    """Return the images in a row's image column, as paths, URLs, bytes or pixels. Empty entries are dropped."""
    if column is None:
        return []
    cell = lookup(row, column)
    if isinstance(cell, str) and _NESTED_VALUE_AS_TEXT.match(cell):
        cell = from_text(cell)
    entries = cell if isinstance(cell, list) else [cell]
    images = []
    for image in map(_unwrap, entries):
        # pandas writes a missing value as NaN.
        is_empty = isinstance(image, str | float | None) and not as_text(image)
        if not is_empty:
            images.append(image)
    return images


def attach_images(
    messages: list[Message], images: list[Any], table: Table, index: int, config: DataConfig
) -> list[Message]:
    """Return the messages of a table's row, with each image as a part `{"type": "image", "image": Picture}`.

    `images` come from the row's image column. They fill the markers and the empty image parts in order. If there are
    none of those, they go at the start of the first user message.
    """
    if not images and not any(isinstance(message["content"], list) for message in messages):
        return messages
    contents = [_to_parts(message, split_at_markers=bool(images)) for message in messages]
    slots = [part for parts in contents for part in parts if part["type"] == "image" and part["image"] is None]
    if images and not slots:
        slots = [{"type": "image", "image": None} for _ in images]
        first_user = [message["role"] for message in messages].index("user")
        contents[first_user] = slots + contents[first_user]
    if len(slots) != len(images):
        raise RowError(
            f"has {len(images)} image(s) in its image column and {len(slots)} marker(s) for them in its messages. "
            "Write one <image> for each, or none at all; data.image_key names the column."
        )
    for slot, image in zip(slots, images, strict=True):
        slot["image"] = image

    attached = []
    for message, parts in zip(messages, contents, strict=True):
        image_parts = [part for part in parts if part["type"] == "image"]
        if image_parts and message["role"] not in ("user", "tool"):
            raise RowError(f"has an image in its {message['role']} message. Move it to a user's or a tool's.")
        for part in image_parts:
            part["image"] = Picture(part["image"], table.origin(index), config, table.folder)
        attached.append(message | {"content": parts} if image_parts else message)
    return attached


def check_unfilled_markers(messages: list[Message], config: DataConfig, remarks: list[str]) -> None:
    """Refuse a user message that starts or ends with `<image>`, `<video>` or `<audio>` after `attach_images`.

    In the middle of a text, such a marker may be an HTML tag that the question is about, and only gets a warning.
    """
    if config.image_key is False:
        return
    for message in messages:
        if message["role"] != "user":
            continue
        text = message_text(message).strip()
        for marker, remedy in _MARKER_REMEDIES.items():
            if text.startswith(marker) or text.endswith(marker):
                raise RowError(
                    f"has {marker} in its prompt, and nothing to put there. {remedy}. If it is meant as text, set "
                    "data.image_key=false."
                )
            if marker in text:
                remarks.append(f"has {marker} in its prompt, which the model reads as text. {remedy}")


def _to_parts(message: Message, *, split_at_markers: bool) -> _Parts:
    """Return a message's content as new parts. A slot for one of the column's images has None as its image."""
    content = message["content"]
    original_parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    parts: _Parts = []
    for part in original_parts:
        if is_image_part(part):
            parts.append({"type": "image", "image": _unwrap(part)})
            continue
        text = str(part.get("text") or "")
        pieces = _IMAGE_MARKER.split(text) if split_at_markers else [text]
        for position, piece in enumerate(pieces):
            if position > 0:
                parts.append({"type": "image", "image": None})
            if piece:
                parts.append({"type": "text", "text": piece})
    return parts


def _unwrap(value: Any) -> Any:
    """Return the image inside wrappers such as `{"image_url": {"url": ...}}`, or None if they are empty."""
    while isinstance(value, dict) and value.keys() & {*_WRAPPER_KEYS, "type"}:
        value = next((value[key] for key in _WRAPPER_KEYS if value.get(key) is not None), None)
    return value
