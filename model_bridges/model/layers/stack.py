"""The residual stream: pre-norm layers, and the stack that runs those of one pipeline stage.

A layer does not add its output to the stream. It returns both, and the next layer's norm adds them in the same kernel,
which saves reading and writing the stream once per layer.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from megatron.core.models.hybrid.hybrid_block import HybridStack
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model_bridges.model.layers.base import Batch, Build
from model_bridges.model.layers.norm import StreamNorm
from model_bridges.model.layers.recomputation import KEEP_ALL, nested_span

_checkpoint = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Layer(nn.Module):
    """A norm followed by a body, which is attention, Gated DeltaNet, an MLP or a MoE.

    `make_body` builds the body from the layer's number, which counts from 1 across all stages.
    """

    def __init__(
        self, build: Build, make_body: Callable[[int], nn.Module], layer_number: int, **_megatron_kwargs: object
    ) -> None:
        super().__init__()
        self.layer_number = layer_number
        self.config = build.config
        self.norm = StreamNorm(build)
        self.body = make_body(layer_number)

    def forward(self, stream: Tensor, update: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the stream with the previous layer's `update` added, and this layer's update.

        All are `[tokens, 1, hidden]`.
        """
        normed, stream = self.norm(stream, update)
        # The recipe starts from the new stream, which is saved anyway, so it need not keep `update` alive.
        batch.recomputation.cheap(lambda: self.norm(stream, None)[0], normed)
        return stream, self.body(normed, batch)


class Stack(HybridStack):
    """The layers of one pipeline stage, followed on the last stage by the final norm."""

    def forward(self, stream: Tensor, batch: Batch) -> Tensor:
        """Map the stage's input `[tokens, 1, hidden]` to its output of the same shape."""
        # A layer that is recomputed entirely needs no selective recomputation inside.
        checkpointed_batch = replace(batch, recomputation=KEEP_ALL)
        update = None
        layers = list(self.layers)
        recomputed = layers[: batch.recomputation.layers]
        if batch.recomputation.nested:
            for span in itertools.batched(recomputed, nested_span(len(recomputed))):
                stream = _added(stream, update)
                stream, update = _checkpoint(_run_checkpointed, span, stream, checkpointed_batch)
        else:
            stream, update = _run_checkpointed(recomputed, stream, checkpointed_batch)
        for layer in layers[len(recomputed) :]:
            with batch.recomputation.saving():
                stream, update = layer(stream, update, batch)
        assert update is not None
        if self.post_process:
            return self.final_norm(stream, update)[0]
        return stream + update


def _run_checkpointed(layers: Sequence[nn.Module], stream: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Run layers that each keep only their input. Return the stream, and the last layer's update if there is one."""
    update = None
    for layer in layers:
        stream = _added(stream, update)
        _, update = _checkpoint(layer, stream, None, batch)
    return stream, update


def _added(stream: Tensor, update: Tensor | None) -> Tensor:
    """Return the stream with `update` added. That leaves a checkpoint one input to keep instead of two."""
    return stream if update is None else stream + update
