"""Activations that are not kept for the backward pass are computed again there: cheap ones alone, or whole layers'."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Recomputation(NamedTuple):
    """Ordered by how much memory it saves."""

    selective: bool = False
    """The outputs of norms, gates, the rotary embedding and the convolution. Each costs one kernel."""
    layers: int = 0
    """So many first layers of each stage keep only their input."""
    states: bool = True
    """The delta rule's state before each chunk, which is no layer's output. It is kept only in spare memory."""

    def saving(self) -> AbstractContextManager[Any]:
        """Inside, autograd keeps the recipe of what `cheap` has marked, in place of the tensor."""
        return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if self.selective else nullcontext()

    def cheap[T: Tensor | tuple[Tensor, ...]](self, compute: Callable[[], T], result: T | None = None) -> T:
        """`compute()`, or the same `result` of another computation. `compute` must hold only what is kept anyway."""
        result = compute() if result is None else result
        if self.selective and torch.is_grad_enabled():
            again = functools.cache(lambda: _all(compute()))
            for index, x in enumerate(_all(result)):
                vars(_root(x))["recipe"] = again, index
        return result


KEEP_ALL = Recomputation()
KEEP_STATES_TOO = Recomputation(states=False)


def _all(result: Tensor | tuple[Tensor, ...]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _root(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _pack(x: Tensor) -> Any:
    recipe = vars(_root(x)).get("recipe")
    return (*recipe, x.shape, x.stride(), x.storage_offset()) if recipe else x.detach()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    again, index, *view = packed
    with torch.no_grad():
        return again()[index].as_strided(*view)
