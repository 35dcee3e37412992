#!/usr/bin/env python
"""Draw each benchmark row's speed against its fastest peer, from the tables of docs/benchmarks.md, as SVG."""

import itertools
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
PEERS = ("verl", "TRL", "ms-swift", "Unsloth", "transformers", "Megatron")
"""The headings of the columns that hold a peer's figure, in the unit of ours."""

# The layout, in pixels.
WIDTH = 680
LEFT = 190
"""Where the bars start."""
RIGHT = 520
"""Where the longest bar ends."""
TOP = 44
ROW_HEIGHT = 28


class Bar(NamedTuple):
    """One benchmark row's speed, as a multiple of its fastest peer's."""

    row: str
    peer: str
    speedup: float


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
    """Return the SVG of the bars of `page`, with a dashed line at the peer's speed."""
    all_bars = list(bars(page))
    largest_speedup = max(1, *(bar.speedup for bar in all_bars))
    peer_length = (RIGHT - LEFT) / largest_speedup
    bottom = TOP + ROW_HEIGHT * len(all_bars)
    height = bottom + ROW_HEIGHT
    parts = [
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{LEFT}" y="24" font-weight="bold">Our speed over that of the fastest timed peer, on one H200</text>',
    ]
    for index, bar in enumerate(all_bars):
        top = TOP + ROW_HEIGHT * index
        length = round(peer_length * bar.speedup)
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 15}" text-anchor="end">{escape(bar.row)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="20" fill="#4c84c4"/>',
            f'<text x="{LEFT + length + 8}" y="{top + 15}">{bar.speedup:.2f} x {bar.peer}</text>',
        ]
    peer_x = round(LEFT + peer_length)
    parts += [
        f'<path d="M{peer_x} {TOP - 6}V{bottom}" stroke="#000" stroke-dasharray="4 3"/>',
        f'<text x="{peer_x}" y="{bottom + 16}" text-anchor="middle">the peer</text>',
    ]
    attributes = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    print(chart(PAGE.read_text()), end="")
