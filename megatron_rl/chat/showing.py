"""This module shows tokens to a person as the model reads them."""

import itertools
import re
from collections.abc import Iterable

from megatron_rl.chat.renderer import Renderer
from megatron_rl.utils.text import shorten

EXAMPLE_CHARS = 1200
TRAINED = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_REPEATED = re.compile(r"(<\|\w+\|>)\1{3,}")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def shown(renderer: Renderer, tokens: Iterable[int], trained: Iterable[bool], most: int) -> str:
    """With special tokens, with brackets around what carries a loss, and with an image's placeholders counted."""
    text = ""
    for is_trained, run in itertools.groupby(zip(tokens, trained, strict=False), key=lambda pair: bool(pair[1])):
        piece = renderer.spelled([int(token) for token, _ in run])
        text += piece.join(TRAINED) if is_trained else piece
    text = _REPEATED.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1])}", text)
    text = _CONTROL.sub(lambda character: repr(character[0])[1:-1], shorten(text, most))
    return "\n".join(f"  | {line}" for line in text.split("\n"))
