"""Pretend GPUs: a size for the planner, and passes that run out of memory."""

import contextlib
from unittest import mock

import torch

from megatron_rl.run import fitting
from model_bridges.model.layers.stack import Layer
from model_bridges.runtime import distributed


@contextlib.contextmanager
def failing(when, layer_number=2):
    """Run out of memory in one layer, if `when(tokens, has_gradients)` says so. Yield a list of the failures.

    A backward pass has then added the later layers' gradients, and may have started to reduce them.
    """
    forward = Layer.forward
    failures = []

    def fail(*_):
        failures.append(distributed.rank())
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")

    def fragile_forward(layer, stream, update, batch):
        stream, update = forward(layer, stream, update, batch)
        if layer.layer_number == layer_number and when(len(stream), torch.is_grad_enabled()):
            if update.requires_grad:
                update.register_hook(fail)
            else:
                fail()
        return stream, update

    with mock.patch.object(Layer, "forward", fragile_forward):
        yield failures


def pretend_hardware(gpu_bytes, host_bytes=2**40):
    """From now on, let this process plan as if it had so much memory."""
    fitting.device_bytes = lambda: gpu_bytes
    distributed.free_host_bytes = lambda: host_bytes
