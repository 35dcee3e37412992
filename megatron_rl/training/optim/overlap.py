"""This module overlaps data-parallel communication with computation, one bucket of parameters at a time.

The buckets and their asynchronous collectives are Megatron's. Its own hooks cannot tell when a bucket is ready or
needed, because our layers read weights and add gradients straight in its buffers.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

type BucketGroup = Any
"""Megatron's `_ParamAndGradBucketGroup`: the buckets that share one collective."""


class OverlappedReduce:
    """Reduces a bucket's gradients as soon as the last backward pass has finished with it.

    A backward pass may not reach the `late` parameters, so their buckets wait for `start_remaining`. All ranks must
    start their collectives in the same order, so nothing here may depend on a rank's data.
    """

    def __init__(self, chunks: Sequence[DistributedDataParallel], late: Collection[Tensor]) -> None:
        self._groups = _bucket_groups(chunks)
        for chunk in chunks:
            # Megatron's hooks then only add autograd's gradients to the buffer. The buckets keep the setting.
            chunk.ddp_config = dataclasses.replace(chunk.ddp_config, overlap_grad_reduce=False)
        self._nodes: list[Any] = []
        """The parameters' autograd nodes. One that is kept alive runs once per pass, even without a gradient."""
        self._hooks_per_pass: dict[BucketGroup, int] = {}
        self._hooks_left: dict[BucketGroup, int] = {}
        self._started: set[BucketGroup] = set()

        late_ids = {id(parameter) for parameter in late}
        for group in self._groups:
            # In a first batch, Megatron would start the reduction a second time.
            group.is_first_batch = False
            if any(id(parameter) in late_ids for parameter in group.params):
                continue
            self._hooks_per_pass[group] = len(group.params)
            for parameter in group.params:
                node = get_gradient_edge(parameter).node
                node.register_hook(functools.partial(self._on_gradient, group))
                self._nodes.append(node)

    def expect(self, backward_passes: int) -> None:
        """Announce that the gradients are complete after this many more backward passes."""
        self._hooks_left = {group: hooks * backward_passes for group, hooks in self._hooks_per_pass.items()}

    def catch_up(self, backward_pass: Callable[[], object]) -> None:
        """After a backward pass that broke off, start the reductions that it has missed, in the other ranks' order.

        That order is autograd's, so it takes another `backward_pass`, which may have no samples.
        """
        unstarted = [group for group in self._hooks_left if group not in self._started]
        self._hooks_left = {group: self._hooks_per_pass[group] for group in unstarted}
        if unstarted:
            backward_pass()

    def start_remaining(self) -> None:
        """Start the reductions that no backward pass has started. This is collective."""
        for group in self._groups:
            if group not in self._started:
                group.start_grad_sync()
        self._hooks_left = {}
        self._started = set()

    def _on_gradient(self, group: BucketGroup, *_: object) -> None:
        if group not in self._hooks_left:
            return
        self._hooks_left[group] -= 1
        if self._hooks_left[group] == 0:
            self._started.add(group)
            group.start_grad_sync()


class OverlappedGather:
    """All-gathers a bucket's weights as soon as they are updated. The methods are collective."""

    def __init__(self, chunks: Sequence[DistributedDataParallel]) -> None:
        self._groups = _bucket_groups(chunks)
        for group in self._groups:
            group.ddp_config = dataclasses.replace(group.ddp_config, overlap_param_gather=True)

    def buckets(self) -> Iterator[set[int]]:
        """Yield the ids of each bucket's parameters. Asking for the next bucket starts this one's all-gather."""
        for group in self._groups:
            yield {id(parameter) for parameter in group.params}
            group.start_param_sync()

    def finish(self) -> None:
        """Wait for the all-gathers.

        On a GPU, only later kernels wait. The host goes on, to wake the engines or to start the next forward pass.
        """
        for group in self._groups:
            group.finish_param_sync(skip_next_bucket_dispatch=True)


def _bucket_groups(chunks: Sequence[DistributedDataParallel]) -> list[BucketGroup]:
    return [group for chunk in chunks for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)]
