"""This module reads one JSON, JSONL, Parquet, CSV or TSV file as a `Table` of numbered rows."""

import csv
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.json as pj
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from megatron_rl.data.rows import ANSWER_NAMES, PROMPT_NAMES, Row, fold, lookup
from megatron_rl.data.spreadsheet_numbers import is_ambiguous, respellings
from model_bridges.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
MAX_ROW_CHARS = 8_000_000
_HEADER_LINES = 20
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """Numbered rows, which stay in their compact form and become dicts when they are asked for."""

    place: str
    """What precedes a row's number in messages: `train.jsonl line`."""
    numbers: Sequence[int]
    row: Callable[[int], Row]
    arrow: pa.Table | None = None
    read_column: Callable[[str, pa.DataType, Collection[str]], pa.ChunkedArray] | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def origin(self, index: int) -> str:
        return f"{self.place} {self.numbers[index]}"

    def column(self, name: str, kind: pa.DataType, without: Collection[str]) -> pa.ChunkedArray | None:
        """A whole column at once; or None, if the rows' values differ in type or one has a column of `without`."""
        if self.arrow is not None:
            return self.arrow[name]
        try:
            return self.read_column(name, kind, without) if self.read_column else None
        except pa.ArrowException:
            return None

    def rows_with(self, name: str) -> Iterable[Row]:
        """Every row, with at least the column `name`: converting the others out of Arrow would take most of a load."""
        if self.arrow is None:
            return map(self.row, range(len(self)))
        wanted = [key for key in self.arrow.column_names if fold(key) in (fold(name), fold(name).partition(".")[0])]
        batches = self.arrow.select(wanted).to_batches(max_chunksize=1024)
        return itertools.chain.from_iterable(batch.to_pylist() for batch in batches)


def arrow_table(name: str, arrow: pa.Table) -> Table:
    return Table(f"{name} row", range(1, len(arrow) + 1), lambda i: arrow.slice(i, 1).to_pylist()[0], arrow)


def read_table(path: Path, prompt_key: str | None) -> Table:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} is not a kind of file that can be read. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            return arrow_table(str(path), pq.ParquetFile(path).read())
        return _read_csv(path, prompt_key) if suffix in (".csv", ".tsv") else _read_json(path, prompt_key)
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it again with the encoding UTF-8.") from None
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return "utf-16" if file.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def _lines(path: Path) -> Iterator[str]:
    """Lines that end in `\\n` whatever they ended in. One over the limit is refused before the rest of it is read."""
    with path.open(encoding=_encoding(path)) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARS:
                raise UserError(f"{path} line {number} is over the limit of {MAX_ROW_CHARS:,} characters. Shorten it.")
            yield line


def _read_json(path: Path, prompt_key: str | None) -> Table:
    """Read JSON or JSONL. The content decides which, as each is often saved under the other's name."""
    with path.open(encoding=_encoding(path)) as file:
        start = file.read(MAX_ROW_CHARS).lstrip()
    first, _, rest = start.partition("\n")
    several_lines = first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")
    is_document = first.startswith("[") or first.strip() == "{" or path.suffix.lower() == ".json"
    if start and is_document and not several_lines:
        return _read_document(path, prompt_key)
    numbers, lines = [], []
    for number, line in enumerate(_lines(path), 1):
        if not line.isspace():
            numbers.append(number)
            lines.append(line)

    def row(index: int) -> Row:
        try:
            value = from_json(lines[index].lstrip("\ufeff"))  # Files joined with `cat` keep their byte-order marks.
        except ValueError as error:
            cause = str(error).replace("line 1 column", "column").partition(" at line")[0]
            raise UserError(f"{path} line {numbers[index]} is not JSON: {cause}. Mend or remove it.") from None
        if not isinstance(value, dict):
            raise UserError(f'{path} line {numbers[index]} is not an object. Write each row as {{"prompt": ...}}.')
        return value

    def read_column(name: str, kind: pa.DataType, without: Collection[str]) -> pa.ChunkedArray:
        # A value in a column of the type null is an error.
        absent = {spelled: pa.null() for key in without for spelled in (key, key.capitalize(), key.upper())}
        options = pj.ParseOptions(pa.schema(absent | {name: kind}), unexpected_field_behavior="ignore")
        with pa.OSFile(str(path)) as file:
            return pj.read_json(file, parse_options=options)[name]

    return Table(f"{path} line", numbers, row, read_column=read_column)


def _read_document(path: Path, prompt_key: str | None) -> Table:
    try:
        rows = from_json(path.read_text(encoding=_encoding(path)))
    except UnicodeError:
        raise
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}. Mend it.") from None
    if isinstance(rows, dict):
        lists = [key for key, value in rows.items() if isinstance(value, list)]
        prompts = [lookup(rows, name) for name in ([prompt_key] if prompt_key else PROMPT_NAMES)]
        if any(prompt is not None for prompt in prompts) or not lists:
            rows = [rows]
        elif len(lists) > 1:
            raise UserError(f"{path} holds several lists ({', '.join(lists)}). Save the one to use as its own file.")
        else:
            rows = rows[lists[0]]
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        if not isinstance(row, dict):
            raise UserError(f'{path} row {number} is not an object. Write the file as [{{"prompt": ...}}, ...].')
        # Its bytes are quicker to count than its characters, and no fewer.
        if len(text := to_json(row)) > MAX_ROW_CHARS and len(text.decode()) > MAX_ROW_CHARS:
            raise UserError(f"{path} row {number} is over the limit of {MAX_ROW_CHARS:,} characters. Shorten it.")
    return Table(f"{path} row", range(1, len(rows) + 1), rows.__getitem__)


def _read_csv(path: Path, prompt_key: str | None) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    skipped, delimiter, header = _find_header(path, prompt_key)
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} line {skipped} names the column `{repeated[0]}` twice. Rename one.")
    reader = csv.reader(itertools.islice(_lines(path), skipped, None), delimiter=delimiter, strict=True)
    numbers, rows, line = [], [], skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip() and cells != header:
                if len(cells) != len(header) and (any(cells[len(header) :]) or any(header[len(cells) :])):
                    raise csv.Error(f"it has {len(cells)} cells where the header has {len(header)}")
                numbers.append(line)
                rows.append(tuple(cells))  # Which the garbage collector need not walk.
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path} line {line} cannot be read: {error}. Remove it if it is not a row. Put a cell that holds "
            f'{delimiter!r} or " in double quotes, and write each " inside it twice.'
        ) from None
    columns = {name: [cells[index] for cells in rows] for index, name in enumerate(header) if name}
    for name, column in columns.items():
        if fold(name) not in _prompt_names(prompt_key):
            if changes := _respellings(path, name, column, numbers, delimiter):
                columns[name] = [changes.get(cell, cell) for cell in column]
        elif column and fold(column[-1]).rstrip(":") in ("total", "totals", "grand_total"):
            raise UserError(f"{path} line {numbers[-1]} looks like a row of totals, and not like a task. Remove it.")
    return Table(
        f"{path} line",
        numbers,
        lambda index: {name: column[index] or None for name, column in columns.items()},
        read_column=lambda name, kind, _: pa.chunked_array([pa.array(columns[name], kind)]),
    )


def _prompt_names(prompt_key: str | None) -> set[str]:
    return {fold(prompt_key), fold(prompt_key).partition(".")[0]} if prompt_key else set(PROMPT_NAMES)


def _find_header(path: Path, prompt_key: str | None) -> tuple[int, str, list[str]]:
    """The number, delimiter and cells of the first line that names the prompt's column. Above it is a title."""
    names = _prompt_names(prompt_key)
    lines = list(itertools.islice(_lines(path), _HEADER_LINES))
    for number, line in enumerate(lines, 1):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if names.intersection(map(fold, cells)):
                return number, delimiter, [cell.strip() for cell in cells]
    raise UserError(
        f"{path} has no header with a prompt column ({', '.join(sorted(names))}) in its first {_HEADER_LINES} lines; "
        f"it starts with {''.join(lines[:1]).strip()!r:.80}. Add a header, or set data.prompt_key to a column in it."
    )


def _respellings(path: Path, name: str, cells: list[str], numbers: list[int], delimiter: str) -> dict[str, str]:
    found = respellings(distinct := set(cells), decimal_commas=delimiter == ";")
    if (
        delimiter == ";"
        and fold(name) in ANSWER_NAMES
        and (unclear := set(filter(is_ambiguous, distinct - found.keys())))
    ):
        number, cell = next(pair for pair in zip(numbers, cells, strict=True) if pair[1] in unclear)
        logger.warning(
            "%s line %d has the answer %s, and in a file with semicolons its mark may or may not be a decimal point. "
            "It is kept as written. To be sure, save the file with commas between cells and points in numbers.",
            *(path, number, cell),
        )
    return found
