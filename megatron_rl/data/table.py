"""A `Table` is one source's numbered rows, which stay in their compact form and become dicts when asked for."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from megatron_rl.data.rows import Row, fold, without_nulls


@dataclass(frozen=True)
class Table:
    place: str
    """What precedes a row's number in messages: `train.jsonl line`."""
    numbers: Sequence[int]
    row: Callable[[int], Row]
    arrow: pa.Table | None = None
    checksum: int = 0
    """Of its contents, to tell that they have changed."""

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def name(self) -> str:
        return self.place.rpartition(" ")[0]

    def origin(self, index: int) -> str:
        return f"{self.place} {self.numbers[index]}"

    def as_written(self, row: Row) -> Row:
        """In JSON a null in a value is meant, as a tool call's argument for one. In Arrow it is another row's key."""
        return row if self.arrow is None else {name: without_nulls(value) for name, value in row.items()}

    def rows_with(self, names: Collection[str]) -> Iterable[Row]:
        """Every row, with at least these columns: converting the others out of Arrow would take most of a load."""
        if self.arrow is None:
            return map(self.row, range(len(self)))
        wanted = {part for name in names for part in (fold(name), fold(name).partition(".")[0])}
        kept = [key for key in self.arrow.column_names if fold(key) in wanted] or self.arrow.column_names
        return itertools.chain.from_iterable(b.to_pylist() for b in self.arrow.select(kept).to_batches(1024))


def arrow_table(name: str, arrow: pa.Table, checksum: int) -> Table:
    narrow = [field for field in arrow.schema if "float" in str(field.type)]

    def row(index: int) -> Row:
        values = arrow.slice(index, 1).to_pylist()[0]
        return values | {field.name: _shortest(values[field.name], field.type) for field in narrow}

    return Table(f"{name} row", range(1, len(arrow) + 1), row, arrow, checksum)


def fingerprint(tables: Sequence[Table]) -> str:
    checksum = sum(number * table.checksum for number, table in enumerate(tables, 1)) % (1 << 32)
    return f"{sum(map(len, tables)):,} rows with the checksum {checksum:08x}"


def _shortest(value: Any, kind: pa.DataType) -> Any:
    """A float32 as the decimal that was meant: 0.1, and not 0.10000000149011612."""
    if isinstance(value, float) and kind != pa.float64():
        return float(str(np.dtype(kind.to_pandas_dtype()).type(value)))
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _shortest(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_shortest(item, kind.value_type) for item in value]
    return value
