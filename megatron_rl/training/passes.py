"""These functions run micro-batches through Megatron's pipeline schedules. All of them are collective."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl.algorithms.loss_types import Predictions
from megatron_rl.training.out_of_memory import run_or_fail_together
from megatron_rl.training.packing import PackedBatch
from megatron_rl.training.readout import EVERY_ROW, Readout
from model_bridges.model.layers import fp8
from model_bridges.model.layers.head import OutputHead
from model_bridges.model.layers.recomputation import KEEP_ALL, Recomputation
from model_bridges.model.sharded import ShardedModel
from model_bridges.model.stages import Stage
from model_bridges.prefix_tree import PrefixTreeBatch
from model_bridges.runtime import distributed

type HeadLoss = Callable[[int, OutputHead], tuple[Tensor, Tensor]]
"""Takes a micro-batch's index and its output head. Returns the scalar to differentiate, and a vector of results."""
type AuxiliaryLoss = Callable[[int, Stage, PrefixTreeBatch, Tensor], tuple[Tensor, Tensor]]
"""Like `HeadLoss`, but takes the index, the last stage, the micro-batch and the stage's hidden states."""


@fp8.quantising_once()
def run(
    model: ShardedModel,
    batches: Sequence[PackedBatch],
    temperature: float,
    head_loss: HeadLoss,
    recomputation: Recomputation = KEEP_ALL,
    auxiliary_losses: Sequence[AuxiliaryLoss] = (),
) -> list[Tensor]:
    """Run the forward passes, and the backward passes too if gradients are enabled.

    On the last pipeline stage, return for each micro-batch the results of all losses, concatenated in their order. On
    the other stages, return an empty list.
    """
    delta_net = model.architecture.delta_net
    conv_width = delta_net.conv_width if delta_net else 1

    def forward(indices: Iterator[int], stage: Stage) -> tuple[Tensor, Callable[[Tensor], Any]]:
        index = next(indices)
        batch = batches[index]
        tree = PrefixTreeBatch(batch.tokens, batch.segments, conv_width, batch.images)
        if delta_net:
            model.kernels.prepare(tree)
        routes = None if batch.routes is None else distributed.upload(batch.routes)
        hidden = stage(tree, recomputation, routes)
        return hidden, functools.partial(compute_losses, stage, index, tree)

    def compute_losses(stage: Stage, index: int, tree: PrefixTreeBatch, hidden: Tensor) -> tuple[Tensor, int, Tensor]:
        positions = distributed.upload(batches[index].positions)
        targets = distributed.upload(batches[index].targets)
        scalar, results = head_loss(index, stage.head(hidden, positions, targets, temperature))
        for auxiliary_loss in auxiliary_losses:
            auxiliary_scalar, auxiliary_results = auxiliary_loss(index, stage, tree, hidden)
            scalar = scalar + auxiliary_scalar
            results = torch.cat([results, auxiliary_results])
        # Megatron leaves the scalar unscaled if it is given a token count, whatever that is.
        return scalar, 0, results

    # Handing each backward pass to autograd's own thread takes a slow host a tenth longer.
    with torch.autograd.set_multithreading_enabled(False):
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(range(len(batches))) for _ in model.stages],
            model=list(model.stages),
            num_microbatches=len(batches),
            # These two sizes are placeholders, since the stages tell each other their real shapes.
            seq_length=model.layout.tp * model.layout.cp,
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )


@torch.no_grad()
def read[T](
    model: ShardedModel, batches: Sequence[PackedBatch], temperature: float, read_head: Callable[[OutputHead], T]
) -> list[T]:
    """Run forward passes, and return `read_head` of each micro-batch's output head. Only the last stage has any."""
    results: list[T] = []

    def collect(_index: int, head: OutputHead) -> tuple[Tensor, Tensor]:
        results.append(read_head(head))
        return torch.zeros(()), torch.zeros(0)

    run_or_fail_together(lambda: run(model, batches, temperature, collect), model.layout, batches, catch_up=None)
    return results


def predictions(model: ShardedModel, batches: Sequence[PackedBatch], temperature: float) -> list[Predictions]:
    """Return each micro-batch's predictions under its samples' sampling masks. Only the last stage has any."""
    remaining = iter(batches)

    def read_head(head: OutputHead) -> Predictions:
        readout = Readout(next(remaining).samples)
        return readout.predictions(EVERY_ROW, *head.predictions(readout.others))

    return read(model, batches, temperature, read_head)


def logprobs(model: ShardedModel, batches: Sequence[PackedBatch], temperature: float) -> list[Tensor]:
    """Return the log-probs or a scalar head's values, `[predictions]` per micro-batch. Only the last stage has any."""
    return [each.logprobs for each in predictions(model, batches, temperature)]
