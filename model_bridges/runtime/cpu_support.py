"""This module lets Megatron-Core run without a GPU. These are the only patches of Megatron or torch.

Megatron names the CUDA device throughout. Its modules are given a stand-in for `torch` that answers with the CPU,
so that no other library sees a change and no operator pays for one.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core.transformer.moe import token_dispatcher


class _Idle(contextlib.nullcontext[None]):
    """A stream or an event: on the CPU there is nothing to wait for."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        super().__init__()

    def __getattr__(self, _name: str) -> type["_Idle"]:
        return _Idle


class _StandIn:
    def __init__(self, original: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _already_on_cpu(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """Megatron converts the experts' token counts only while it copies them from a GPU."""
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


_TORCH = _StandIn(
    torch,
    cuda=_StandIn(
        torch.cuda,
        current_device=lambda: "cpu",
        is_current_stream_capturing=lambda: False,
        **dict.fromkeys(["Stream", "stream", "current_stream", "default_stream", "synchronize"], _Idle),
    ),
    **{name: _on_cpu(getattr(torch, name)) for name in ("empty", "full", "ones", "tensor", "zeros")},
)


@contextlib.contextmanager
def constructing() -> Iterator[None]:
    """Build Megatron's models and optimizers inside this. It does nothing on a GPU."""
    if torch.cuda.is_available():
        yield
        return
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = _TORCH
    token_dispatcher.maybe_move_tensor_to_cpu = _already_on_cpu
    original = torch.Tensor.type

    def type_(tensor: torch.Tensor, *target: Any) -> Any:
        """The distributed optimizer sorts parameters by names such as `torch.cuda.FloatTensor`."""
        return original(tensor, *target) if target else original(tensor).replace("torch.", "torch.cuda.")

    with mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor), mock.patch.object(torch.Tensor, "type", type_):
        yield
