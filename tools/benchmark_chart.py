#!/usr/bin/env python
"""Draw each benchmark row's speed against its fastest peer, from the tables of docs/benchmarks.md, as SVG."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from benchmarks.chart import Bar, draw

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
PEERS = ("verl", "TRL", "ms-swift", "Unsloth", "transformers", "Megatron")
"""The headings of the columns that hold a peer's figure, in the unit of ours."""


def bars(page: str) -> Iterator[Bar]:
    """Yield a bar for each table row of the Markdown `page` that has a figure for a peer."""
    for row in _table_rows(page):
        speedups = {peer: _speedup(row, peer) for peer in PEERS if row.get(peer)}
        if not speedups:
            continue
        fastest_peer = min(speedups, key=lambda peer: speedups[peer])
        # The cell may describe the row after a colon.
        name = row["Row"].split(":")[0].replace("`", "")
        yield Bar(name, fastest_peer, speedups[fastest_peer])


def _table_rows(page: str) -> Iterator[dict[str, str]]:
    """Yield each row of each Markdown table, as its cells by their headings."""
    for is_table, lines in itertools.groupby(page.splitlines(), key=lambda line: line.startswith("|")):
        if not is_table:
            continue
        headings, _separator, *rows = [_cells(line) for line in lines]
        for cells in rows:
            yield dict(zip(headings, cells, strict=True))


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def _speedup(row: dict[str, str], peer: str) -> float:
    """Return our speed over the peer's. The table of steps is in seconds, and the other in tokens per second."""
    is_in_seconds = "Ours" in row
    if is_in_seconds:
        return _number(row[peer]) / _number(row["Ours"])
    return _number(row["Tokens a second"]) / _number(row[peer])


def _number(cell: str) -> float:
    return float(cell.replace(",", ""))


def chart(page: str) -> str:
    """Return the SVG of the bars of `page`."""
    return draw(list(bars(page)), "H200")


if __name__ == "__main__":
    print(chart(PAGE.read_text()), end="")
