import cpu_kernels
import torch
from vllm.platforms.cpu import CpuPlatform

# These paths would repack weights for compiled kernels.
torch.cpu._is_amx_tile_supported = lambda: False
for name, kernel in cpu_kernels.TORCH_OPS.items():
    setattr(torch.ops._C, name, kernel)


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        # The first call that comes after vLLM's own ops can be imported.
        from vllm import _custom_ops

        vars(_custom_ops).update(cpu_kernels.CUSTOM_OPS)
        return super().get_attn_backend_cls(*args, **kwargs)
