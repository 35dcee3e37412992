"""This fast path measures plain prompts by column, five times faster. It leaves odd tables to the check by row."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_rl.data.rows import fold
from megatron_rl.data.tables import MAX_ROW_CHARS, Table

MIN_ROWS = 20_000
_MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))


@dataclass(frozen=True)
class PlainPrompts:
    lengths: list[int]
    """In characters, with the system message."""
    chunks: list[pa.Array]

    def texts(self) -> Iterator[str]:
        """Each row's user message."""
        for chunk in self.chunks:
            yield from chunk.to_pylist()


def plain_prompts(table: Table, key: str, system_length: int, without: Collection[str] = ()) -> PlainPrompts | None:
    """Measure column `key`, counting `system_length` for a missing system message. Columns in `without` give None."""
    if len(table) < MIN_ROWS or key not in (first := table.row(0)) or set(map(fold, without)) & set(map(fold, first)):
        return None
    kind = _MESSAGES if isinstance(first[key], list) else pa.string()
    if (column := table.column(key, kind, without)) is None or column.null_count or len(column) != len(table):
        return None
    lengths, chunks = list[int](), []
    for batch in pa.table([column], [key]).to_batches(max_chunksize=1 << 16):
        if (found := _split(batch[0], system_length)) is None:
            return None
        texts, sizes = found[0], found[1] + pc.utf8_length(found[0]).to_numpy()
        # Blank text, messages that are written as text, and an image's marker.
        unusual = pc.or_(pc.utf8_is_space(texts), pc.match_substring_regex(texts, r"^$|^\[\s*\{|<image>"))
        if pc.any(unusual).as_py() or sizes.max(initial=0) > MAX_ROW_CHARS:
            return None
        lengths += sizes.tolist()
        chunks.append(texts)
    return PlainPrompts(lengths, chunks)


def _split(prompts: pa.Array, system_length: int) -> tuple[pa.Array, np.ndarray] | None:
    """The user messages and the system messages' lengths, if each row has one of the first and at most one other."""
    systems = np.full(len(prompts), system_length)
    if _is_text(prompts):
        return prompts, systems
    if not (pa.types.is_list(prompts.type) or pa.types.is_large_list(prompts.type)):
        return None
    messages, rows = prompts.flatten(), np.arange(len(prompts)).repeat(pc.list_value_length(prompts).to_numpy())
    if not pa.types.is_struct(messages.type) or not {"role", "content"} <= set(messages.type.names):
        return None
    roles, contents = pc.struct_field(messages, "role"), pc.struct_field(messages, "content")
    if not (_is_text(roles) and _is_text(contents)):
        return None
    user, system = (pc.equal(roles, role).to_numpy(zero_copy_only=False) for role in ("user", "system"))
    if not (user | system).all() or not np.array_equal(rows[user], np.arange(len(prompts))):
        return None
    if not np.diff(rows[system]).all():
        return None
    systems[rows[system]] = pc.utf8_length(contents.filter(system)).to_numpy()
    return contents.filter(user), systems


def _is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string()) and not values.null_count
