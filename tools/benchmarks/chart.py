"""The chart of our speed against that of each row's fastest peer, as SVG."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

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


def draw(bars: Sequence[Bar], card: str) -> str:
    """Return the SVG of the bars, with a dashed line at the peer's speed."""
    largest_speedup = max(1, *(bar.speedup for bar in bars))
    peer_length = (RIGHT - LEFT) / largest_speedup
    bottom = TOP + ROW_HEIGHT * len(bars)
    height = bottom + ROW_HEIGHT
    title = f"Our speed over that of the fastest timed peer, on one {card}"
    parts = [
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{LEFT}" y="24" font-weight="bold">{title}</text>',
    ]
    for index, bar in enumerate(bars):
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
