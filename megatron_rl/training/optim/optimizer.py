"""The optimizer uses Megatron's gradient buffers and sharding, with AdamW's state on the device or on the host."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from megatron_rl.config import OptimizerConfig
from megatron_rl.training.offload import host_zeros
from megatron_rl.training.optim import adamw
from megatron_rl.training.optim.groups import POLICY, ParamGroup
from megatron_rl.training.optim.overlap import OverlappedGather, OverlappedReduce
from model_bridges.hf.tensor_files import CHUNK, Reader
from model_bridges.model.sharded import Shard, ShardedModel, fill
from model_bridges.runtime import cpu_support, distributed
from model_bridges.slices import TensorSlice

STATES = ("weights", "exp_avg", "exp_avg_sq")
"""The names of a parameter's optimizer state: its master weights, and AdamW's two moments."""
BUCKET_ELEMENTS: int | None = None
"""The size of a bucket of gradients. With None, Megatron chooses it by the number of ranks."""


@dataclass(frozen=True, kw_only=True)
class Slot:
    """The elements of one parameter that this data-parallel rank updates. All tensors are flat."""

    shard: Shard
    group: str
    """The name of the parameter's group."""
    start: int
    """The index of the first element in the flattened parameter."""
    parameter: Tensor
    gradient: Tensor
    state: dict[str, Tensor]
    """Float32 tensors, by the names in `STATES`."""

    def views(self, flat: Tensor) -> Iterator[tuple[str, TensorSlice, Tensor]]:
        """Yield the Hugging Face name, the region and a view for each part of one of the slot's tensors."""
        return self.shard.views(flat, self.start)


class Optimizer:
    """A distributed AdamW over the policy's parameter group and any `other_groups`.

    Megatron lays out the buffers, shards them over the data-parallel ranks, reduces gradients and gathers weights. The
    update itself is a fused AdamW on each rank's slots, which is what lets the state stay on the host.

    The constructor and all public methods are collective, except for `catch_up`.
    """

    def __init__(self, model: ShardedModel, config: OptimizerConfig, other_groups: Sequence[ParamGroup] = ()) -> None:
        self.config = config
        policy = ParamGroup(name=POLICY, claims=lambda _name: True, clip_grad=config.clip_grad)
        self.groups = {group.name: group for group in (*other_groups, policy)}
        """By name. A parameter belongs to the first group that claims it."""
        self.updates_by_group = Counter[str]()
        self._adamw, self.description = adamw.select(config)

        for shard in model.shards:
            if self.group_of(shard.name) != POLICY:
                # Megatron leaves parameters with this tag out of the gradient norm, and it knows no other tag.
                vars(shard.parameter)["grad_norm_group"] = "mtp"
        overlaps = config.overlap and model.groups.dp_cp.size() > 1
        with cpu_support.constructing():
            ddp_config = DistributedDataParallelConfig(
                use_distributed_optimizer=True,
                grad_reduce_in_fp32=True,
                overlap_grad_reduce=overlaps,
                bucket_size=BUCKET_ELEMENTS,
            )
            self._chunks = [DistributedDataParallel(stage.config, ddp_config, stage) for stage in model.stages]
            # Megatron makes the master weights on the device, so make room for them.
            self.release_gradients()
            self._megatron = megatron_optimizer.get_megatron_optimizer(
                megatron_optimizer.OptimizerConfig(lr=config.lr, use_distributed_optimizer=True),
                self._chunks,
                use_gloo_process_groups=False,
            )
        may_rest = [shard.parameter for shard in model.shards if self.groups[self.group_of(shard.name)].may_rest]
        self._reduce = OverlappedReduce(self._chunks, _not_in_every_pass(model) + may_rest) if overlaps else None
        self._gather = OverlappedGather(self._chunks) if overlaps else None
        self.slots = self._make_slots(model)
        self._streams = (
            [torch.cuda.Stream() for _ in range(2)] if config.is_offloaded and torch.cuda.is_available() else []
        )

    @property
    def updates(self) -> int:
        """How often the policy has been updated."""
        return self.updates_by_group[POLICY]

    def group_of(self, tensor_name: str) -> str:
        """Return the name of the group of a Hugging Face tensor."""
        return next(group.name for group in self.groups.values() if group.claims(tensor_name))

    def load(self, state: str, read: Reader, wanted: Callable[[Slot], bool] = lambda _: True) -> None:
        """Fill one of `STATES` from `read`, in the slots that are `wanted`."""
        self._load(read, wanted, targets=lambda slot: [slot.state[state]])

    def load_weights(self, read: Reader, wanted: Callable[[Slot], bool] = lambda _: True) -> None:
        """Load the master weights and the model's parameters from `read`, in the slots that are `wanted`."""
        self._load(read, wanted, targets=lambda slot: [slot.state["weights"], slot.parameter])
        self._gather_parameters()

    def zero_gradients(self) -> None:
        """Zero the gradient buffers, after allocating them again if they were released."""
        for chunk in self._chunks:
            chunk.restore_grad_buffers(synchronize=False)
            chunk.zero_grad_buffer()

    def release_gradients(self) -> None:
        """Free the memory of the gradient buffers, until the next `zero_gradients`."""
        for chunk in self._chunks:
            chunk.offload_grad_buffers(synchronize=False, empty_cache=torch.cuda.is_available())

    def reduce_after(self, backward_passes: int) -> None:
        """Announce that `reduce_gradients` follows this many backward passes, so that it can overlap the last."""
        if self._reduce:
            self._reduce.expect(backward_passes)

    def catch_up(self, empty_backward_pass: Callable[[], object]) -> None:
        """On a rank whose backward pass broke off, start the reductions that the other ranks start in theirs."""
        if self._reduce:
            self._reduce.catch_up(empty_backward_pass)

    def discard_gradients(self) -> None:
        """Zero the gradients, after finishing any reduction that has started and would still write to them."""
        if self._reduce:
            self._reduce.start_remaining()
            finalize_model_grads(self._chunks)
        self.zero_gradients()

    def reduce_gradients(self, factors: Mapping[str, float] | None = None) -> float:
        """Sum the gradients over the data-parallel ranks into the slots, and return the norm of the policy's.

        A group's gradients are multiplied by its entry in `factors`.
        """
        if self._reduce:
            self._reduce.start_remaining()
        finalize_model_grads(self._chunks)
        for slot in self.slots:
            factor = factors.get(slot.group, 1.0) if factors else 1.0
            if factor != 1:
                slot.gradient.mul_(factor)
        self._megatron.prepare_grads()
        return float(self._megatron.get_grad_norm())

    def gradient_norm(self, group: str) -> float:
        """Return the norm of a group's reduced gradients. `reduce_gradients` gives the policy's more quickly."""
        gradients = [slot.gradient for slot in self.slots if slot.group == group and slot.shard.primary]
        local_square = sum(float(torch.linalg.vector_norm(gradient)) ** 2 for gradient in gradients)
        return math.sqrt(distributed.all_sum(local_square))

    @torch.no_grad()
    def step(self, lr: float, gradient_norms: Mapping[str, float]) -> None:
        """Clip and update each group that has an entry in `gradient_norms`. The other groups stay as they are."""
        steps = {name: self._next_step(self.groups[name], lr, norm) for name, norm in gradient_norms.items()}
        self.updates_by_group.update(steps.keys())
        distributed.synchronize()

        # With two streams, one chunk's state comes up from the host while the previous chunk's goes down.
        streams = itertools.cycle(self._streams or [None])
        for slots in self._slots_by_bucket():
            for slot in slots:
                if slot.group not in steps:
                    continue
                size = 2 * CHUNK if self.config.is_offloaded else len(slot.parameter)
                for start in range(0, len(slot.parameter), size):
                    with torch.cuda.stream(next(streams)):
                        self._update(slot, slice(start, start + size), steps[slot.group])
            for stream in self._streams:
                torch.cuda.current_stream().wait_stream(stream)
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()

        if self._gather:
            self._gather.finish()
        else:
            self._gather_parameters()

    def _load(self, read: Reader, wanted: Callable[[Slot], bool], targets: Callable[[Slot], list[Tensor]]) -> None:
        """Fill the `targets` of each slot that is `wanted`. This is collective."""
        destinations = []
        for slot in filter(wanted, self.slots):
            destinations += slot.shard.prepare_fill(targets(slot), slot.start)
        with distributed.raise_on_all_ranks():
            fill(destinations, read)

    def _next_step(self, group: ParamGroup, lr: float, gradient_norm: float) -> adamw.Step:
        grad_scale = max(1.0, (gradient_norm + 1e-6) / group.clip_grad) if group.clip_grad else 1.0
        return adamw.Step(
            config=self.config,
            lr=lr if group.lr is None else group.lr,
            earlier_updates=self.updates_by_group[group.name],
            grad_scale=torch.tensor(grad_scale, device=distributed.device()),
        )

    def _slots_by_bucket(self) -> Iterator[list[Slot]]:
        """Yield the slots of each bucket, whose weights are then gathered. Without overlap, all are one bucket."""
        if self._gather is None:
            yield self.slots
            return
        for parameter_ids in self._gather.buckets():
            yield [slot for slot in self.slots if id(slot.shard.parameter) in parameter_ids]

    def _gather_parameters(self) -> None:
        for chunk in self._chunks:
            chunk.start_param_sync(force_sync=True)

    def _update(self, slot: Slot, elements: slice, step: adamw.Step) -> None:
        """Update some of a slot's elements. Offloaded state is copied to the device, and back afterwards."""
        stored = [slot.state[name][elements] for name in STATES]
        on_device = [values.to(distributed.device(), non_blocking=True) for values in stored]
        is_matrix = slot.shard.parameter.ndim > 1
        weight_decay = self.config.weight_decay if is_matrix else 0
        self._adamw(step, on_device, slot.gradient[elements], weight_decay)
        slot.parameter[elements].copy_(on_device[0])
        for target, values in zip(stored, on_device, strict=True):
            target.copy_(values, non_blocking=True)

    def _make_slots(self, model: ShardedModel) -> list[Slot]:
        local_parts = list(self._local_parts(model))
        # Offloading frees the master weights on the device, so the states are made before the gradient buffers return.
        states = [self._new_state(master, shard) for shard, _, master in local_parts]
        # The buffers are too large for the blocks that were freed, and an engine that is starting needs that memory.
        torch.cuda.empty_cache()
        self.zero_gradients()
        return [
            Slot(
                shard=shard,
                group=self.group_of(shard.name),
                start=elements.start,
                parameter=shard.parameter.detach().view(-1)[elements],
                gradient=vars(shard.parameter)["main_grad"].view(-1)[elements],
                state=state,
            )
            for (shard, elements, _), state in zip(local_parts, states, strict=True)
        ]

    def _local_parts(self, model: ShardedModel) -> Iterator[tuple[Shard, slice, Tensor]]:
        """Yield each parameter that this rank updates a part of, that part's elements, and its master weights."""
        for optimizer in self._megatron.chained_optimizers:
            if optimizer.is_stub_optimizer:
                continue
            for shard in model.shards:
                if shard.parameter not in optimizer.model_param_gbuf_map:
                    continue
                span = optimizer._get_model_param_range_map(shard.parameter)["param"]
                elements = slice(span.start, span.end)
                master = getattr(shard.parameter, "main_param", None)
                if master is None:
                    # A float32 parameter is its own master.
                    master = shard.parameter.detach().view(-1)[elements]
                yield shard, elements, master

    def _new_state(self, master: Tensor, shard: Shard) -> dict[str, Tensor]:
        """Return the master weights and zero moments, on the device or on the host."""
        if not self.config.is_offloaded:
            return {"weights": master, "exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
        on_host = host_zeros(len(STATES) * len(master), torch.float32)
        state = dict(zip(STATES, on_host.chunk(len(STATES)), strict=True))
        state["weights"].copy_(master)
        if shard.parameter.dtype != torch.float32:
            # Megatron needs the tensor only to attach the gradient to, so its memory can go.
            master.untyped_storage().resize_(0)
        return state


def _not_in_every_pass(model: ShardedModel) -> list[Tensor]:
    """Return the parameters that a backward pass may not reach.

    The output head takes its gradient outside of autograd, and only some micro-batches have images.
    """
    parameters = [stage.head_weight for stage in model.stages if stage.post_process and model.source.has_lm_head]
    for stage in model.stages:
        if stage.vision_encoder:
            parameters.extend(stage.vision_encoder.parameters())
    return parameters
