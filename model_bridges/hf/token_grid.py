"""The rule by which transformers' processors choose the size of an image, or of a video's frames."""

import math

MAX_SIDE_TOKENS = 4096
"""The longest side of an image or a frame, in tokens. vLLM's vision encoder has no rotary angles beyond it."""


def token_grid(
    height: int, width: int, *, cell: int, frames: int, least_pixels: int, most_pixels: int, max_tokens: int
) -> tuple[int, int]:
    """Return the rows and columns of tokens that `frames` frames of this size in pixels are each resized to.

    `cell` is the side of one token in pixels. `least_pixels` and `most_pixels` are for all frames together.
    transformers' rounding can exceed the latter, above all for a thin strip, so `max_tokens` limits each frame too.
    """
    sides = (height, width)
    pixels = frames * height * width
    counts = [round(side / cell) for side in sides]
    rounded_pixels = frames * math.prod(counts) * cell**2
    if rounded_pixels > most_pixels:
        shrink = math.sqrt(pixels / most_pixels)
        counts = [math.floor(side / shrink / cell) for side in sides]
    elif rounded_pixels < least_pixels:
        grow = math.sqrt(least_pixels / pixels)
        counts = [math.ceil(side * grow / cell) for side in sides]
    short = max(1, min(*counts, math.isqrt(max_tokens)))
    long = max(1, min(max(counts), max_tokens // short, MAX_SIDE_TOKENS))
    return (short, long) if height <= width else (long, short)
