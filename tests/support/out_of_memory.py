"""Pretend GPUs: a size for the planner, and passes that run out of memory."""

import contextlib
from unittest import mock

import torch

from megatron_rl.planning import gpu_memory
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


def pretend_hardware(gpu_bytes, host_bytes=2**40, held_bytes=0):
    """From now on, let each rank plan as if it had a card of its own, of which other programs hold `held_bytes`."""
    card = gpu_memory.CardId(node_leader=0, device=distributed.rank())
    free = gpu_bytes - held_bytes - gpu_memory.CONTEXT_BYTES
    gpu_memory.read_card = lambda: gpu_memory.Reading(card=card, total=gpu_bytes, free=free)
    gpu_memory.SETTLING_SECONDS = 0
    distributed.free_host_bytes = lambda: host_bytes
