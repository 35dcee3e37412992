"""`SFTDataset`, which reads conversations and tokenizes them into training sequences."""

import functools
import hashlib
import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.chat.renderer import Renderer
from megatron_rl.chat.sft_layout import longest_sequence, to_sequences
from megatron_rl.chat.showing import EXAMPLE_CHARS, shown
from megatron_rl.config import Config
from megatron_rl.data import retool
from megatron_rl.data.columns import find_columns
from megatron_rl.data.conversations import Conversation
from megatron_rl.data.dataset import TableDataset, check_not_rendered
from megatron_rl.data.demonstrations import REPLY_NAMES, Demonstration, is_generated, read_sft_row
from megatron_rl.data.passages import check_passages_are_shown
from megatron_rl.data.recorded import as_conversation_row, is_recorded
from megatron_rl.data.row_media import attach_media, check_unfilled_markers
from megatron_rl.data.rows import Row, RowError, as_text, lookup
from megatron_rl.data.sources import Split, open_source
from megatron_rl.data.table import Table
from megatron_rl.data.videos import Video
from megatron_rl.envs.tools import Tool, load_tools
from megatron_rl.records import Message, Task, Trajectory, media_parts
from megatron_rl.run.batch_source import data_key
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


class _PromptDigest(NamedTuple):
    """Identifies a conversation apart from its replies. Unlike Python's `hash`, it is the same on every rank."""

    turns: int
    """The digest of the user messages, the tool results and the media."""
    system: int
    """The digest of the system messages."""


@dataclass(frozen=True, kw_only=True)
class _ParsedRow:
    origin: str
    values: Row
    demonstration: Demonstration
    """The conversation as the row has it."""
    media: list[Any]
    """The contents of the row's image column and video column."""
    conversation: Conversation
    """The conversation as the model gets it, with its media and with the run's tools if the row has none."""


class SFTDataset(TableDataset):
    """One source's conversations, each of which is tokenized when it is asked for.

    The constructor checks only this rank's share of the rows. All ranks must then call `agree`.
    """

    conversation_names: tuple[str, ...] = ("",)
    """A name for each of a row's conversations. A subclass's `_read_row` may find several."""
    marked_tokens = "The tokens that are trained on are"
    """Starts the sentence with which `inspect` explains the loss masks of `sequences_by_conversation`."""

    def __init__(self, config: Config, split: Split, renderer: Renderer, max_positions: int, *, name: str = "") -> None:
        """`max_positions` is the model's context length, which limits a conversation as `sft.max_tokens` does.

        `name` is the set's name in `data.mix`. `config` must then have that set's `data` and `env`.
        """
        self._config = config
        self._key = data_key(name, split)
        self._renderer = renderer
        self._max_tokens = min(config.sft.max_tokens, max_positions)
        self._env_tools = [tool.schema for tool in load_tools(config.env).values()]
        self._interpreter_tool = Tool(retool.TOOL_NAME).schema
        renderer.check_tools(self._env_tools)

        source = getattr(config.data, split)
        super().__init__(source, split, open_source(source, split, config.data))
        for table in self._tables:
            check_not_rendered(table, config.data)

        # What this rank finds in its share of the rows. `agree` combines the findings of all ranks.
        self._digests: dict[int, _PromptDigest] = {}
        """By row id."""
        self._overlong: dict[int, str] = {}
        """For each row id that is over the token limit, a message that says so."""
        self.longest = 1
        """The tokens in the longest sequence that is within the limit."""
        self._columns_read: list[str] = []
        self._first_reply_rows: dict[tuple[int, str], int] = {}
        """By table number and reply column: the index of the first row whose reply came from that column."""
        logger.info("Checking the %d conversations in %s.", len(self), source)
        for row_id in range(distributed.rank(), len(self), distributed.size()):
            for row in self._parse_row(row_id):
                self._check_row(row_id, row)

    def agree(self) -> None:
        """Combine all ranks' checks, log what was read, and drop the overlong rows. This is collective."""
        self.first_with_media = _merge(distributed.gather(self.first_with_media))
        self._expect_media()
        self.check_media_keys(self._config.data)

        all_findings = distributed.gather((self.remarks, self._columns_read, self._first_reply_rows))
        all_remarks, all_columns, all_reply_rows = zip(*all_findings, strict=True)
        self._check_reply_columns(all_reply_rows)
        columns = dict.fromkeys(name for names in all_columns for name in names)
        logger.info("%s: %s. Columns: %s.", self._key, self._describe_rows(), ", ".join(columns))
        self.remarks = _merge(all_remarks)
        for remark, origin in self.remarks.items():
            logger.warning("%s %s.", origin, remark)

        self._digests = _merge(distributed.gather(self._digests))
        self.longest = distributed.all_max(self.longest)
        self._drop_overlong_rows(_merge(distributed.gather(self._overlong)))
        self.prompt_hashes = np.array([self._digests[row_id].turns for row_id in self._row_ids.tolist()], np.int64)

    def __getitem__(self, index: int) -> tuple[str, list[Trajectory]]:
        """Return a row's origin and its training sequences."""
        origin, (sequences,) = self.sequences_by_conversation(index)
        return origin, sequences

    def sequences_by_conversation(self, index: int) -> tuple[str, list[list[Trajectory]]]:
        """Return a row's origin, and the training sequences of each of its conversations."""
        parsed = self._parse_row(int(self._row_ids[index]))
        return parsed[0].origin, [self._to_sequences(row.conversation, row.origin) for row in parsed]

    def system_hash(self, index: int) -> int:
        """Return a hash of a row's system messages. Call this after `agree`."""
        return self._digests[int(self._row_ids[index])].system

    def show_example(self) -> None:
        """Log the first conversation, up to its last reply."""
        row = self._parse_row(int(self._row_ids[0]))[0]
        sequence = self._to_sequences(row.conversation, row.origin, decode=False)[-1]
        text = shown(self._renderer, sequence.token_ids, sequence.loss_mask, EXAMPLE_CHARS)
        logger.info("%s, as the model reads it:\n%s", row.origin, text)

    def _selection_checksum(self, indices: NDArray[np.int64]) -> int:
        return zlib.crc32(repr(self._row_ids[indices].tolist()).encode())

    def _read_row(self, values: Row, table: Table, index: int) -> tuple[Row, list[Demonstration]]:
        """Return a row's values and its conversations. A recorded rollout is first turned into an ordinary row."""
        data = self._config.data
        if is_recorded(values) and not data.prompt_key and not data.answer_key:
            values = as_conversation_row(table, index)
        return values, [read_sft_row(values, data)]

    def _to_sequences(self, conversation: Conversation, origin: str, *, decode: bool = True) -> list[Trajectory]:
        return to_sequences(self._renderer, conversation, origin, decode=decode)

    def _longest_sequence(self, conversation: Conversation, origin: str) -> int:
        return longest_sequence(self._renderer, conversation, origin, self._max_tokens)

    def _parse_row(self, row_id: int) -> list[_ParsedRow]:
        """Return each of a row's conversations, with its media and tools."""
        data = self._config.data
        table_number, index = self._locate(row_id)
        table = self._tables[table_number]
        origin = table.origin(index)
        parsed = []
        videos: dict[int, Video] = {}
        try:
            values, demonstrations = self._read_row(table.without_arrow_nulls(table.row(index)), table, index)
            in_columns = find_columns(values, data).media(values)
            for demonstration in demonstrations:
                tools = self._env_tools
                if retool.is_retool(demonstration):
                    demonstration = retool.with_tool_calls(demonstration)
                    tools = tools or [self._interpreter_tool]
                # A line of `generate` has its media in its messages, and keeps the columns that they came from.
                is_repeated = is_generated(values) and media_parts(demonstration.messages)
                media = {} if is_repeated else in_columns
                messages = attach_media(demonstration.messages, media, table, index, data, demonstration.remarks)
                # The sides of a pair share their videos, so that each is decoded once.
                for part in media_parts(messages):
                    if part["type"] == "video":
                        part["video"] = videos.setdefault(part["video"].identity, part["video"])
                check_unfilled_markers(messages, data, demonstration.remarks)
                conversation = replace(demonstration, messages=messages, tools=demonstration.tools or tools)
                parsed.append(
                    _ParsedRow(
                        origin=origin,
                        values=values,
                        demonstration=demonstration,
                        media=[item for items in media.values() for item in items],
                        conversation=conversation,
                    )
                )
        except RowError as error:
            raise UserError(f"{origin} {error}") from None
        return parsed

    def _check_row(self, row_id: int, row: _ParsedRow) -> None:
        """Tokenize one of a row's conversations, and record what `agree` needs to know about it."""
        demonstration = row.demonstration
        table_number, index = self._locate(row_id)
        self._digests.setdefault(row_id, _prompt_digest(demonstration.messages, row.media))
        if index == 0:
            # As in RL, only a first row is refused. A later one has a remark, and so gets a warning.
            task = Task(row.origin, row.conversation.messages, columns=row.values)
            check_passages_are_shown(task, self._config.data)

        if demonstration.tools and not self._template_shows_tools:
            demonstration.remarks.append("has `tools`, which the model does not see: the chat template shows none")
        for remark in demonstration.remarks:
            self.remarks.setdefault(remark, row.origin)
        for column in (*demonstration.prompt_columns, demonstration.reply_column):
            if column and column not in self._columns_read:
                self._columns_read.append(column)
        if demonstration.reply_column:
            self._first_reply_rows.setdefault((table_number, demonstration.reply_column), index)

        for part in media_parts(row.conversation.messages):
            self.first_with_media.setdefault(part["type"], row.origin)
        self._expect_media()
        self._check_length(row_id, row)

    def _check_length(self, row_id: int, row: _ParsedRow) -> None:
        length = self._longest_sequence(row.conversation, row.origin)
        if length <= self._max_tokens:
            self.longest = max(self.longest, length)
            return
        limit = "sft.max_tokens" if self._max_tokens == self._config.sft.max_tokens else "the model's context"
        problem = f"{row.origin} has at least {length} tokens, over {limit} ({self._max_tokens})"
        if self._config.data.overlong_prompts == "error":
            raise UserError(f"{problem}. Raise the limit, or set data.overlong_prompts=skip.")
        self._overlong[row_id] = problem

    def _check_reply_columns(self, all_reply_rows: Sequence[dict[tuple[int, str], int]]) -> None:
        """Refuse a row that falls back on a reply column which other rows of its table fill beside a better one.

        For example, a bare `answer` must not stand in for a missing `solution`.
        """
        first_rows: dict[tuple[int, str], int] = {}
        for reply_rows in all_reply_rows:
            for key, index in reply_rows.items():
                first_rows[key] = min(index, first_rows.get(key, index))
        for (table_number, column), index in first_rows.items():
            if column not in REPLY_NAMES:
                continue
            table = self._tables[table_number]
            for fallback in REPLY_NAMES[REPLY_NAMES.index(column) + 1 :]:
                if (table_number, fallback) in first_rows and as_text(lookup(table.row(index), fallback)):
                    origin = table.origin(first_rows[table_number, fallback])
                    raise UserError(f"{origin} has no reply in `{column}`, as other rows have. Fix or remove the row.")

    def _drop_overlong_rows(self, overlong: dict[int, str]) -> None:
        if len(overlong) == len(self):
            raise UserError(f"Every conversation in {self.source} is over sft.max_tokens. Raise it.")
        if overlong:
            logger.warning("%s. It is one of %d rows that are skipped.", overlong[min(overlong)], len(overlong))
            self._row_ids = np.setdiff1d(self._row_ids, list(overlong))

    @functools.cached_property
    def _template_shows_tools(self) -> bool:
        return self._renderer.shows_tools([self._interpreter_tool])

    def _expect_media(self) -> None:
        if self.reason_for_images:
            self._renderer.expect_images(self.reason_for_images)


def _merge[K, V](per_rank: Sequence[dict[K, V]]) -> dict[K, V]:
    """Merge the ranks' dicts. If several have a key, the lowest rank's value wins."""
    merged: dict[K, V] = {}
    for entries in per_rank:
        for key, value in entries.items():
            merged.setdefault(key, value)
    return merged


def _prompt_digest(messages: Sequence[Message], media: Sequence[Any]) -> _PromptDigest:
    """Digest a row's messages and its media columns. The media must not be attached yet: `Media` hides its bytes."""
    turns = [message["content"] for message in messages if message["role"] in ("user", "tool")]
    system = [message["content"] for message in messages if message["role"] == "system"]
    return _PromptDigest(turns=_digest([turns, media]), system=_digest(system))


def _digest(value: Any) -> int:
    """Return a hash that fits into an int64."""
    digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
