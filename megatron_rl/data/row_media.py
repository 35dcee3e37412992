"""Find a row's images and videos, and attach them to its messages. docs/data.md lists the accepted forms."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from megatron_rl.config import DataConfig
from megatron_rl.data.media import unwrap, with_article
from megatron_rl.data.pictures import Picture
from megatron_rl.data.rows import Row, RowError, as_text, from_text, lookup, media_kind, message_text, normalize_name
from megatron_rl.data.table import Table
from megatron_rl.data.videos import Video
from megatron_rl.records import MEDIA_KINDS, Message

_COLUMN_NAMES = {
    "image": ("images", "image", "image_paths", "image_path", "image_urls", "image_url", "img"),
    "video": ("videos", "video", "video_paths", "video_path", "video_files", "video_file", "video_urls", "video_url"),
}
"""In order of preference, because many sets keep an image's original path beside the image itself."""
_MARKERS = {kind: re.compile(rf"<{kind}>|<\|vision_start\|><\|{kind}_pad\|><\|vision_end\|>") for kind in MEDIA_KINDS}
"""What marks a position in a text: `<image>` or `<video>`, or Qwen's own three tokens."""
_NESTED_VALUE_AS_TEXT = re.compile(r"\s*(\[\s*([\"'\]{]|\[\s*[\"'{])|\{)")
"""The start of a list or an object in a flat file's cell: `["a.png"]` or `{"path": ...}`, but not `[1] cat.png`."""
_FRAME_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".ppm")
_MARKER_REMEDIES = {
    "<image>": ("If a column holds images, name it in data.image_key", "image_key"),
    "<video>": ("If a column holds videos, name it in data.video_key", "video_key"),
    "<audio>": ("Audio is not supported", "image_key"),
}
"""For a marker with nothing to fill it: the remedy, and the key of `data` that is false if the marker is only text."""

type _Parts = list[dict[str, Any]]
"""A message's content, as parts such as `{"type": "text", "text": ...}` and `{"type": "image", "image": ...}`."""


def find_media_column(kind: str, names: Iterable[str], key: str | bool | None) -> str | None:
    """Return the column that holds the images or the videos, if any. `key` names it, and False says there is none."""
    if key is not None:
        return key if isinstance(key, str) and key else None
    spelling = {normalize_name(name): name for name in names}
    return next((spelling[name] for name in _COLUMN_NAMES[kind] if name in spelling), None)


def column_media(row: Row, column: str | None, kind: str) -> list[Any]:
    """Return the images or videos in a row's column, as `Picture` and `Video` take them. Empty entries are dropped."""
    if column is None:
        return []
    cell = lookup(row, column)
    if isinstance(cell, str) and _NESTED_VALUE_AS_TEXT.match(cell):
        cell = from_text(cell)
    entries = cell if isinstance(cell, list) else [cell]
    entries = [entry for entry in entries if not _is_empty(unwrap(entry, kind))]
    if kind == "image":
        return [unwrap(entry, kind) for entry in entries]
    # A list of image files is one video. Any other video keeps its wrapper, which may hold its options.
    is_frame_list = all(isinstance(entry, str) and entry.lower().endswith(_FRAME_SUFFIXES) for entry in entries)
    return [entries] if entries and is_frame_list else entries


def attach_media(
    messages: list[Message],
    media: Mapping[str, list[Any]],
    table: Table,
    index: int,
    config: DataConfig,
    remarks: list[str],
) -> list[Message]:
    """Return the messages of a table's row, with a `Picture` in each image part and a `Video` in each video part.

    `media` has the contents of the row's columns, by kind. They fill the markers and the empty parts of their kind in
    order. If there are none of those, they go at the start of the first user message.
    """
    if not any(media.values()) and not any(isinstance(message["content"], list) for message in messages):
        return messages
    marked_kinds = [kind for kind in MEDIA_KINDS if media.get(kind)]
    contents = [_to_parts(message, marked_kinds) for message in messages]
    unmarked: _Parts = []
    for kind in MEDIA_KINDS:
        values = media.get(kind, [])
        slots = [part for parts in contents for part in parts if part["type"] == kind and unwrap(part, kind) is None]
        if values and not slots:
            slots = [{"type": kind} for _ in values]
            unmarked += slots
        if len(slots) != len(values):
            raise RowError(
                f"has {len(values)} {kind}(s) in its {kind} column and {len(slots)} marker(s) for them in its "
                f"messages. Write one <{kind}> for each, or none at all; data.{kind}_key names the column."
            )
        for slot, value in zip(slots, values, strict=True):
            slot[kind] = value
    if unmarked:
        first_user = [message["role"] for message in messages].index("user")
        contents[first_user] = unmarked + contents[first_user]

    origin = table.origin(index)
    attached = []
    for message, parts in zip(messages, contents, strict=True):
        kinds = [part["type"] for part in parts if part["type"] in MEDIA_KINDS]
        if kinds and message["role"] not in ("user", "tool"):
            raise RowError(
                f"has {with_article(kinds[0])} in its {message['role']} message. Move it to a user's or a tool's."
            )
        for position, part in enumerate(parts):
            if part["type"] == "image":
                picture = Picture(unwrap(part, "image"), origin, config, table.folder)
                parts[position] = {"type": "image", "image": picture}
            elif part["type"] == "video":
                video = Video(part, origin, config, table.folder)
                parts[position] = {"type": "video", "video": video}
                remarks += [
                    f"has `{key}` beside a video, which has no effect" for key in video.options.model_extra or ()
                ]
        attached.append(message | {"content": parts} if kinds else message)
    return attached


def check_unfilled_markers(messages: list[Message], config: DataConfig, remarks: list[str]) -> None:
    """Refuse a user message that starts or ends with `<image>`, `<video>` or `<audio>` after `attach_media`.

    In the middle of a text, such a marker may be an HTML tag that the question is about, and only gets a warning.
    """
    for message in messages:
        if message["role"] != "user":
            continue
        text = message_text(message).strip()
        for marker, (remedy, key) in _MARKER_REMEDIES.items():
            if getattr(config, key) is False:
                continue
            if text.startswith(marker) or text.endswith(marker):
                raise RowError(
                    f"has {marker} in its prompt, and nothing to put there. {remedy}. If it is meant as text, set "
                    f"data.{key}=false."
                )
            if marker in text:
                remarks.append(f"has {marker} in its prompt, which the model reads as text. {remedy}")


def _to_parts(message: Message, marked_kinds: list[str]) -> _Parts:
    """Return a message's content as new parts, with an empty part in place of each marker of these kinds."""
    content = message["content"]
    original_parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    parts: _Parts = []
    for part in original_parts:
        kind = media_kind(part)
        parts.append(part | {"type": kind} if kind else {"type": "text", "text": str(part.get("text") or "")})
    for kind in marked_kinds:
        parts = [piece for part in parts for piece in _split_at_markers(part, kind)]
    return [part for part in parts if part["type"] != "text" or part["text"]]


def _split_at_markers(part: dict[str, Any], kind: str) -> _Parts:
    if part["type"] != "text":
        return [part]
    first, *others = _MARKERS[kind].split(part["text"])
    pieces: _Parts = [{"type": "text", "text": first}]
    for text in others:
        pieces += [{"type": kind}, {"type": "text", "text": text}]
    return pieces


def _is_empty(value: Any) -> bool:
    # pandas writes a missing value as NaN.
    return isinstance(value, str | float | None) and not as_text(value)
