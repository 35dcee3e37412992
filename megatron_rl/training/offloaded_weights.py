"""`OffloadedWeights` moves the policy's weights to host memory while the engines sample (`train.offload_weights`)."""

from collections.abc import Iterable, Sequence
from typing import override

import torch
from torch import Tensor

from megatron_rl.training.offload import HostWeights, host_zeros
from megatron_rl.training.optim.optimizer import Optimizer
from model_bridges import slices
from model_bridges.hf.lora import adapter_names
from model_bridges.hf.tensor_files import CHUNK
from model_bridges.mapping import is_experts
from model_bridges.model.sharded import ShardedModel
from model_bridges.runtime import distributed
from model_bridges.slices import TensorSlice
from model_bridges.weights import ShardedWeights


class OffloadedWeights(ShardedWeights):
    """The `Weights` of a model that gives up its device memory between `offload` and `reload`.

    A sync reads the copy in host memory, a slice at a time, so `offload` must come first. LoRA adapters are still
    merged on the device, which gives the engines the same bits as `ShardedWeights` does.

    The optimizer's state never moves, so a checkpoint can be saved at any time. That includes float32 weights that are
    their own master weights. Only the constructor is collective.
    """

    def __init__(self, model: ShardedModel, optimizer: Optimizer) -> None:
        parameters = [shard.parameter for shard in model.shards]
        self._frozen = HostWeights([parameter for parameter in parameters if not parameter.requires_grad])
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        master_storages = {slot.state["weights"].untyped_storage() for slot in optimizer.slots}
        storages = dict.fromkeys(parameter.untyped_storage() for parameter in trained)
        self._buffers = {storage: _Buffer(storage) for storage in storages if storage not in master_storages}
        """Megatron's buffers of trained weights, by their storage."""
        self.is_offloaded = False
        self._frozen.upload()

        super().__init__(model)
        self._parts = {name: self._in_chunks(name, regions) for name, regions in self._parts.items()}
        for stage in model.stages:
            stage.register_forward_pre_hook(self._refuse_while_offloaded)

    def offload(self) -> None:
        """Copy the trained weights to the host, and free the device memory of all weights."""
        if self.is_offloaded:
            return
        for buffer in self._buffers.values():
            buffer.offload()
        self._frozen.release()
        self.is_offloaded = True
        self.finish_reading()

    def reload(self) -> None:
        """Put the weights back on the device."""
        for buffer in self._buffers.values():
            buffer.reload()
        self._frozen.upload()
        self.is_offloaded = False

    @override
    def read(self, name: str, region: TensorSlice) -> Tensor:
        if not self.is_offloaded:
            raise RuntimeError("The weights in host memory may be outdated. Call `offload` before a sync.")
        return super().read(name, region)

    @override
    def finish_reading(self) -> None:
        """Return the freed memory to the driver. The engines are other processes, and cannot use torch's cache."""
        distributed.synchronize()
        torch.cuda.empty_cache()

    @override
    def _values(self, parameter: Tensor) -> Tensor:
        if not parameter.requires_grad:
            return self._frozen.copies[parameter]
        buffer = self._buffers.get(parameter.untyped_storage())
        return buffer.on_host(parameter) if buffer else parameter.detach()

    @override
    def _view(self, name: str, region: TensorSlice) -> Tensor:
        return super()._view(name, region).to(distributed.device(), non_blocking=True)

    def _in_chunks(self, name: str, regions: Sequence[TensorSlice]) -> list[TensorSlice]:
        """Cut a tensor's regions, so that a sync never uploads one as large as the embedding at once."""
        # A merge is rounded with random numbers that depend on its region. Experts already go a few at a time.
        has_adapter = adapter_names(name)[0] in self._views
        if has_adapter or is_experts(name):
            return list(regions)
        return [chunk for region in regions for chunk in slices.cut(region, CHUNK)]

    def _refuse_while_offloaded(self, _stage: torch.nn.Module, _inputs: Iterable[object]) -> None:
        """Raise an error in place of a forward pass that would read freed memory."""
        if self.is_offloaded:
            raise RuntimeError("The trainer's weights are in host memory. Put the engines to sleep before a pass.")


class _Buffer:
    """A device storage with a copy in host memory. It is freed in place, so that all views of it work again later."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        self._device_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._host_bytes = host_zeros(storage.nbytes(), torch.uint8)

    def on_host(self, view: Tensor) -> Tensor:
        """Return the part of the host's copy that corresponds to a view of the storage."""
        return self._host_bytes.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())

    def offload(self) -> None:
        self._host_bytes.copy_(self._device_bytes)
        self._storage.resize_(0)

    def reload(self) -> None:
        self._storage.resize_(len(self._host_bytes))
        self._device_bytes.copy_(self._host_bytes, non_blocking=True)
