"""Activation recomputation, which saves memory by computing activations again in the backward pass.

Whole layers use torch's checkpointing. Selective recomputation works on single tensors: `Recomputation.cheap` attaches
a recipe to a tensor, and inside `Recomputation.saving` autograd saves that recipe instead of the tensor.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Recomputation(NamedTuple):
    """Which activations are recomputed. As tuples, these settings sort by how much memory they save."""

    selective: bool = False
    """Recompute the outputs of norms, gates, the rotary embedding and the convolution. Each costs one kernel."""
    layers: int = 0
    """Recompute the first N layers of each stage entirely, and keep only their inputs."""
    states: bool = True
    """Recompute the delta rule's state before each chunk. These states are kept only when there is memory to spare."""
    nested: bool = False
    """Of those layers' inputs, keep only the first of each `nested_span`. That costs yet another forward pass."""

    def saving(self) -> AbstractContextManager[Any]:
        """Return a context in which autograd saves recipes instead of the tensors that `cheap` has marked."""
        if not self.selective:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)

    def cheap[T: Tensor | tuple[Tensor, ...]](self, compute: Callable[[], T], result: T | None = None) -> T:
        """Return `compute()`, marked as cheap to recompute. If `result` already has its value, mark that instead.

        `compute` stays alive until the backward pass, so it should refer only to tensors that are saved anyway.
        """
        if result is None:
            result = compute()
        if self.selective and torch.is_grad_enabled():
            # With the cache, several outputs and several readers of one output share one recomputation.
            recompute = functools.cache(lambda: _as_sequence(compute()))
            for index, output in enumerate(_as_sequence(result)):
                vars(_base_of(output))["recipe"] = (recompute, index)
        return result


KEEP_ALL = Recomputation()
"""Keeps every layer's activations, and recomputes only the delta rule's states."""
KEEP_STATES_TOO = Recomputation(states=False)


def nested_span(layers: int) -> int:
    """Return how many consecutive layers, of `layers` that are recomputed, share an outer checkpoint.

    The backward pass holds one input per span and those of one span's layers, which is least at the square root.
    """
    return max(1, math.isqrt(layers))


def _as_sequence(result: Tensor | tuple[Tensor, ...]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _base_of(x: Tensor) -> Tensor:
    """Return the tensor that `x` is a view of, or `x` itself. The recipe is kept there, so that any view finds it."""
    return x if x._base is None else x._base


def _pack(x: Tensor) -> Any:
    """Return what autograd saves for `x`: its recipe and its view's geometry if it is marked, or else the tensor."""
    recipe = vars(_base_of(x)).get("recipe")
    if recipe is None:
        return x.detach()
    recompute, index = recipe
    return recompute, index, x.shape, x.stride(), x.storage_offset()


def _unpack(packed: Any) -> Tensor:
    """Return the tensor that `_pack` was given, recomputing it if necessary."""
    if isinstance(packed, Tensor):
        return packed
    recompute, index, shape, stride, storage_offset = packed
    with torch.no_grad():
        return recompute()[index].as_strided(shape, stride, storage_offset)
