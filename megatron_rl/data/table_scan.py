"""`TableScan`, which checks every row of a table for RL when it is loaded, and later builds its tasks."""

import contextlib
import json
from array import array
from collections.abc import Hashable, Iterable
from typing import Any

from megatron_rl.config import DataConfig
from megatron_rl.data.choices import with_choices
from megatron_rl.data.columns import Columns, find_columns
from megatron_rl.data.conversations import Conversation, read_conversation
from megatron_rl.data.dataset import check_not_rendered
from megatron_rl.data.pictures import Picture
from megatron_rl.data.row_media import attach_media, check_unfilled_markers
from megatron_rl.data.rows import ANSWER_NAMES, Row, RowError, as_answer, as_text, lookup, message_text
from megatron_rl.data.table import Table
from megatron_rl.data.text_files import MAX_ROW_CHARS
from megatron_rl.data.videos import Video
from megatron_rl.records import Task, media_parts
from model_bridges.errors import UserError

# A prompt's length is measured in bytes. These rough rates give an image a comparable length.
_PIXELS_PER_BYTE = 256
_BYTES_PER_TOKEN = 4
_DEFAULT_MIN_IMAGE_TOKENS = 64
_TIMESTAMP_BYTES_PER_FRAME = 10


class _ColumnUsage:
    """Records which candidate columns a table's prompts, or its answers, were read from.

    A column that some row passed over for a better one means something else in that file, such as a worked solution
    beside the answer. No other row may fall back on it.
    """

    def __init__(self) -> None:
        self.first_row: dict[str, int] = {}
        """Each column that was read, with the index of the first row that it was read in."""
        self.passed_over: set[str] = set()
        """The columns that were filled in a row where another one was read."""

    def record(self, index: int, *, read: Iterable[str], passed_over: Iterable[str]) -> None:
        for name in read:
            self.first_row.setdefault(name, index)
        self.passed_over.update(passed_over)


class TableScan:
    """One pass over a table, which checks every row, measures the prompts and chooses the answer columns.

    `_scan_row` runs for each of up to millions of rows. Time any change to it with `test_two_million_rows_load`.
    """

    def __init__(self, table: Table, config: DataConfig) -> None:
        self._table = table
        self._config = config
        self._prompt_usage = _ColumnUsage()
        self._answer_usage = _ColumnUsage()
        self.first_of_shape: dict[Hashable, int] = {}
        """The index of the first row of each shape. See `TaskSet.examples`."""
        # This table's part of the attributes of `TaskSet` that have the same names.
        self.lengths = array("q")
        self.prompt_hashes = array("q")
        self.remarks: dict[str, str] = {}
        self.first_with_media: dict[str, str] = {}

        self._scan_rows()
        self._check_prompt_columns()
        check_not_rendered(table, config)
        self.prompt_columns = list(self._prompt_usage.first_row)
        self.answer_columns = self._choose_answer_columns()

    def task(self, index: int) -> Task:
        """Build the task for one row of the table."""
        row = self._table.row(index)
        columns = find_columns(row, self._config)
        conversation = read_conversation(self._table.without_arrow_nulls(row), columns, self._config.system_prompt)
        self._finish_prompt(conversation, row, columns, index)
        answers = (as_answer(lookup(row, name)) for name in self.answer_columns)
        return Task(
            origin=self._table.origin(index),
            messages=conversation.messages,
            answer=next(filter(None, answers), None),
            columns=row,
            tools=conversation.tools,
        )

    def _finish_prompt(self, conversation: Conversation, row: Row, columns: Columns, index: int) -> None:
        """Turn a row's conversation into an RL prompt, in place, by adding its choices and media."""
        messages = conversation.messages
        media = columns.media(row)
        # A reply at the end would give the answer away.
        while messages[-1]["role"] == "assistant":
            messages.pop()
        if columns.choices:
            answer_columns = columns.filled_answers(row)
            answer = as_answer(lookup(row, answer_columns[0])) if answer_columns else ""
            messages = with_choices(messages, row, columns.choices, answer, conversation.remarks)
        conversation.messages = attach_media(messages, media, self._table, index, self._config, conversation.remarks)

    def _scan_rows(self) -> None:
        table = self._table
        arrow_names = table.arrow.column_names if table.arrow is not None else ()
        needed_columns = find_columns(arrow_names, self._config).names
        index = 0
        try:
            for row in table.iter_rows(needed_columns):
                self._scan_row(row, index)
                index += 1
        except RowError as error:
            hint = self._prompt_key_hint() if index == 0 else ""
            raise UserError(f"{table.origin(index)} {error}{hint}") from None

    def _scan_row(self, row: Row, index: int) -> None:
        names = tuple(row)
        columns = find_columns(names, self._config)
        # Unlike `task`, this leaves Arrow's nulls in the row. Removing them is slow, and only templates mind them.
        conversation = read_conversation(row, columns, self._config.system_prompt)
        self._finish_prompt(conversation, row, columns, index)
        answer_columns = columns.filled_answers(row)

        roles = ""
        system_text = ""
        text = ""
        media: list[Picture | Video] = []
        # What the chat template shows besides text and media: tool schemas, tool calls and reasoning.
        extras: list[Any] = list(conversation.tools)
        for message in conversation.messages:
            roles += message["role"][0]
            if message["role"] == "system":
                system_text += message_text(message)
            else:
                text += message_text(message)
            is_plain_text = len(message) <= 2 and isinstance(message["content"], str)
            if not is_plain_text:
                media += [part[part["type"]] for part in media_parts([message])]
                extras += [message[key] for key in ("tool_calls", "reasoning_content") if message.get(key)]

        self.lengths.append(self._prompt_bytes(system_text + text, extras, media))
        self.prompt_hashes.append(hash((text.strip(), *[item.identity for item in media])))
        for item in media:
            self.first_with_media.setdefault(item.kind, self._table.origin(index))
        if "<" in text:
            check_unfilled_markers(conversation.messages, self._config, conversation.remarks)
        for remark in conversation.remarks:
            if remark not in self.remarks:
                self.remarks[remark] = self._table.origin(index)

        shape = (names, roles, conversation.prompt_columns, *answer_columns, bool(extras), bool(media))
        is_new_shape = self.first_of_shape.setdefault(shape, index) == index
        # Rows of one shape use the same columns. They can differ only in the prompt columns that they pass over.
        if is_new_shape or len(columns.prompts) > 1:
            passed_over = _texts_beside_conversation(row, columns, conversation.prompt_columns[0])
            self._prompt_usage.record(index, read=conversation.prompt_columns, passed_over=passed_over)
            self._answer_usage.record(index, read=answer_columns[:1], passed_over=answer_columns[1:])

    def _prompt_bytes(self, text: str, extras: list[Any], media: list[Picture | Video]) -> int:
        """Return a prompt's length in bytes, with its other contents counted as at least as many bytes as tokens."""
        if len(text) > MAX_ROW_CHARS:
            raise RowError(f"has a prompt over the limit of {MAX_ROW_CHARS:,} characters. Shorten it.")
        size = len(text.encode(errors="replace"))
        if extras:
            # Doubled, because a template may write these at greater length than JSON does.
            size += 2 * len(json.dumps(extras, default=str))
        for item in media:
            size += self._video_bytes(item) if isinstance(item, Video) else self._image_bytes(item)
        return size

    def _video_bytes(self, video: Video) -> int:
        max_tokens = self._config.max_video_tokens
        if video.is_remote:
            return max_tokens + _TIMESTAMP_BYTES_PER_FRAME * self._config.max_video_frames
        frames, pixels = video.estimate()
        return min(max_tokens, frames * pixels // _PIXELS_PER_BYTE) + _TIMESTAMP_BYTES_PER_FRAME * frames

    def _image_bytes(self, picture: Picture) -> int:
        max_bytes = _BYTES_PER_TOKEN * self._config.max_image_tokens
        if picture.is_remote:
            return max_bytes  # Learning its size would take a download.
        width, height = picture.size
        min_tokens = self._config.min_image_tokens or _DEFAULT_MIN_IMAGE_TOKENS
        return min(max_bytes, width * height // _PIXELS_PER_BYTE + min_tokens)

    def _check_prompt_columns(self) -> None:
        """Refuse a row that has only plain text, if other rows have a conversation beside that text."""
        first_row = self._prompt_usage.first_row
        fallbacks = [name for name in first_row if name in self._prompt_usage.passed_over]
        if fallbacks:
            origin = self._table.origin(first_row[fallbacks[0]])
            usual = next(name for name in first_row if name != fallbacks[0])
            raise UserError(f"{origin} has no prompt in `{usual}`, as other rows have. Fix or remove the row.")

    def _choose_answer_columns(self) -> list[str]:
        """Return the table's best answer column, followed by those that a row without it may fall back on.

        Those exclude `solution`, which holds worked steps, and any column that is filled beside a better one.
        """
        preference = [*ANSWER_NAMES, self._config.answer_key]
        used = sorted(self._answer_usage.first_row, key=preference.index)
        excluded = {*self._answer_usage.passed_over, "solution"}
        return used[:1] + [name for name in used[1:] if name not in excluded]

    def _prompt_key_hint(self) -> str:
        """Return a sentence to add to an error in the first row, if `data.prompt_key` may be misspelled."""
        key = self._config.prompt_key
        row = self._table.row(0)
        # If the lookup fails, that is the error which is being reported.
        with contextlib.suppress(RowError):
            if key and lookup(row, key) is None:
                return f" There is nothing in `{key}` (data.prompt_key). Its columns: {', '.join(row)}."
        return ""


def _texts_beside_conversation(row: Row, columns: Columns, prompt_column: str) -> list[str]:
    """Return the prompt columns whose plain text was passed over because `prompt_column` holds a conversation."""
    if not isinstance(row.get(prompt_column), list):
        return []
    return [name for name in columns.prompts if not isinstance(row.get(name), list) and as_text(row.get(name))]
