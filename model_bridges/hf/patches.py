"""Patches of transformers, which make its models compute in plain torch, follow their config and take images."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

ACCELERATED = ("torch_chunk_gated_delta_rule", "causal_conv1d_fn")
"""The functions of a modelling module that transformers replaces with GPU kernels where it can."""


def hide_fla() -> None:
    """Keep transformers from importing FLA, whose kernels are less precise than float32.

    Call this before a model's module is imported.
    """
    sys.modules["fla"] = None  # type: ignore[assignment]


def apply_output_gate_type(model: Any) -> None:
    """Give a model's Gated DeltaNet layers a sigmoid output gate if its config asks for one.

    vLLM reads `output_gate_type`, whereas transformers' classes for Qwen3.5 and Qwen3-Next always use SiLU.
    """
    if getattr(model.config.get_text_config(), "output_gate_type", None) != "sigmoid":
        return
    for name, module in model.named_modules():
        if name.endswith("linear_attn.norm"):
            assert hasattr(module, "activation"), "transformers' gated norm has changed"
            module.activation = "sigmoid"


@contextlib.contextmanager
def exact(model: Any) -> Iterator[None]:
    """Turn off cuDNN's TF32, and make a float32 model use transformers' own torch code.

    The model would otherwise call the same kernels as the trainer, and be no independent reference for it.
    """
    module = sys.modules[type(model).__module__]
    with contextlib.ExitStack() as stack:
        if model.dtype == torch.float32:
            for name in ACCELERATED:
                if hasattr(module, name):  # A model without Gated DeltaNet has neither.
                    stack.enter_context(mock.patch.object(module, name, _unaccelerated(getattr(module, name))))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield


def images_at(model: Any, *, is_image: torch.Tensor, is_video: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Make a model insert the embeddings of images and videos where their masks `[1, tokens]` are true.

    transformers would look for the placeholder's id, and refuse a sequence in which the policy has sampled that id.
    """
    masks = (is_image[..., None], is_video[..., None])
    return mock.patch.object(model.model, "get_placeholder_mask", return_value=masks)


def _unaccelerated(wrapper: torch.nn.Module) -> Callable[..., Any]:
    """Return the torch function that transformers has wrapped in a module of the `kernels` package."""
    function = inspect.getclosurevars(type(wrapper).forward).nonlocals["func"]
    plain = inspect.unwrap(function)
    accepted = inspect.signature(plain).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        accepted_kwargs = {name: value for name, value in kwargs.items() if name in accepted}
        return plain(*args, **accepted_kwargs)

    return call
