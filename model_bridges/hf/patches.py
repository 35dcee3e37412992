"""These patches make transformers (5.17 to 5.25) compute with plain torch, and take images where we place them."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

ACCELERATED = ("torch_chunk_gated_delta_rule", "causal_conv1d_fn")


def hide_fla() -> None:
    """Call this before a model's module is imported. FLA's kernels have less precision than float32."""
    sys.modules["fla"] = None  # type: ignore[assignment]


@contextlib.contextmanager
def exact(model: Any) -> Iterator[None]:
    """In float32, use transformers' own torch code. It would otherwise call the kernels that we do."""
    module = sys.modules[type(model).__module__]
    with contextlib.ExitStack() as stack:
        for name in ACCELERATED if model.dtype == torch.float32 else ():
            if hasattr(module, name):
                stack.enter_context(mock.patch.object(module, name, _unaccelerated(getattr(module, name))))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield


def images_at(model: Any, mask: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """transformers finds images by their ids, and refuses a placeholder that was sampled. `mask` is `[1, tokens]`."""
    return mock.patch.object(model.model, "get_placeholder_mask", return_value=(mask[..., None], None))


def _unaccelerated(function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, torch.nn.Module):
        # The `kernels` package, which comes with transformers 5.25, wraps each such function in a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    plain = inspect.unwrap(function)
    accepted = inspect.signature(plain).parameters
    return lambda *args, **kwargs: plain(*args, **{name: value for name, value in kwargs.items() if name in accepted})
