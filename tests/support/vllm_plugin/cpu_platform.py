"""vLLM's CPU platform, with `cpu_kernels` in place of its compiled kernels."""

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
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        if config.parallel_config.worker_cls.startswith(("support.replaying_worker", "support.changing_drafts")):
            config.scheduler_config.async_scheduling = True  # As on a GPU.

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Install the kernels. Each worker calls this before it builds the model."""
        from vllm import _cpu_ops, _custom_ops
        from vllm.model_executor.layers.fused_moe import fused_moe
        from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
        from vllm.model_executor.models import qwen3_vl
        from vllm.v1.sample.ops import topk_topp_sampler

        vars(_cpu_ops).update(cpu_kernels.CPU_OPS)
        vars(_custom_ops).update(cpu_kernels.FP8_OPS)
        fused_moe.fused_experts = cpu_kernels.mix_fp8_experts
        # For the compiled kernels, the convolution's weights would be repacked and the experts padded.
        torch.cpu._is_avx512_bf16_supported = lambda: False
        CPUUnquantizedExperts.output_alignment = 1
        CPUUnquantizedExperts.apply = cpu_kernels.apply_local_experts
        # The interpreter cannot run the top-k kernel, or multiply the encoder's position table in bf16.
        # vLLM has torch versions of both.
        topk_topp_sampler.HAS_TRITON = qwen3_vl.HAS_TRITON = False
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
