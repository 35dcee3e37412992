"""This kernel runs attention over a prefix tree batch as one variable-length call."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from model_bridges.prefix_tree import PrefixTreeBatch

# torch 2.14 takes fewer key heads than query heads only when told to. 2.11 always does, and lacks the argument.
OPTIONS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def attend(q: Tensor, k: Tensor, v: Tensor, forest: PrefixTreeBatch) -> Tensor:
    """`plain.attend` on `[tokens, heads, dim]`: each segment's queries against its ancestors' keys and its own."""
    own, seen = forest.spans, forest.context
    if forest.context_tokens is not None:
        k, v = k.index_select(0, forest.context_tokens), v.index_select(0, forest.context_tokens)
    # The causal mask is aligned with the last key, so a segment sees all of its ancestors.
    output = varlen_attn(
        q, k, v, own.offsets, seen.offsets, max(own.lengths), max(seen.lengths), window_size=(-1, 0), **OPTIONS
    )
    assert isinstance(output, Tensor)
    return output
