"""A program that compiles vLLM's small decode kernels for a simulated Hopper GPU, with our dependent launch.

For each kernel it prints `name=first,second,pdl`: its first two instructions that touch global memory or concern the
launch, and whether it is launched with PDL.
"""

import pkgutil
import re
from unittest import mock

import torch
from benchmarks import dry_gpu
from triton.backends.nvidia.driver import CudaDriver
from vllm.platforms import current_platform

HEADS, KEY_HEADS, DIM = 32, 16, 128
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM


def launch_each():
    """Launch the kernels through vLLM's own functions, for one request at the 4B's shapes."""
    from vllm.kernels.triton.fused_sigmoid_gate_mul import fused_sigmoid_gate_mul
    from vllm.model_executor.layers.mamba.ops import causal_conv1d, gdn_replayssm, ssu_dispatch
    from vllm.models.qwen3_5.common import fused_gdn_gated_norm
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent_replayssm

    def bf16(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    def delta_rule_inputs(ring):
        gates, rates = bf16(1, HEADS), torch.zeros(HEADS)
        shapes = (HEADS, DIM, DIM), (HEADS, ring, DIM), (KEY_HEADS, ring, DIM), (HEADS, ring)
        return [bf16(1, CHANNELS), gates, gates, rates, rates], [torch.zeros(2, *shape) for shape in shapes]

    index, flag, x = torch.ones(1).int(), torch.zeros(1, dtype=torch.int8), bf16(1, HEADS * DIM)
    causal_conv1d.causal_conv1d_update(
        bf16(1, CHANNELS), bf16(2, CHANNELS, 3), bf16(CHANNELS, 4), activation="silu", conv_state_indices=index
    )
    ssu_dispatch.plan_replayssm_decode(index, index, index, flag, buffer_len=16)
    inputs, caches = delta_rule_inputs(ring=16)
    fused_recurrent_replayssm.fused_recurrent_gated_delta_rule_replayssm(
        *inputs, 1.0, *caches, x.view(1, 1, HEADS, DIM), index, index, flag
    )
    inputs, caches = delta_rule_inputs(ring=20)
    positions = index, index, index, torch.arange(2).int()
    gdn_replayssm.gdn_replayssm_verify(
        *inputs, *caches, *positions, x.view(1, HEADS, DIM), max_query_len=4, logical_window=16, scale=1.0
    )
    with mock.patch.object(fused_gdn_gated_norm, "calc_rows_per_block", return_value=1):
        fused_gdn_gated_norm.fused_gdn_gated_rms_norm(x, x, bf16(DIM), x, 1e-6, HEADS, DIM, True, "silu")
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        fused_sigmoid_gate_mul(x, x)


if __name__ == "__main__":
    dry_gpu.install(90)
    # Without an active driver, vLLM replaces Triton with a stub.
    with mock.patch.object(CudaDriver, "is_active", return_value=True):
        import vllm.triton_utils  # noqa: F401
    current_platform.get_device_name = lambda _index=0: "NVIDIA H200"
    current_platform.is_arch_support_pdl = lambda: True
    from megatron_rl.engines.vllm import patches

    for patch in patches.PATCHES:
        if patch.target in patches.SMALL_DECODE_KERNELS:
            patch.apply()
    launch_each()
    for target in patches.SMALL_DECODE_KERNELS:
        compiled_variants = pkgutil.resolve_name(target).device_caches[0][0]
        (compiled,) = compiled_variants.values()
        first, second, *_ = re.findall(r"griddepcontrol\.\w+|\w+\.global", compiled.asm["ptx"])
        print(f"{compiled.name}={first},{second},{compiled.metadata.launch_pdl}")
