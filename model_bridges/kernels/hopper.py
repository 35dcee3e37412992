"""These are FLA's fastest launch settings on Hopper for heads of 128, which all Qwen3.5 sizes have.

Its tuner would spend minutes compiling the others; elsewhere it is left to do that. The two recurrences take narrow
blocks, which keep the GPU full when a batch has only a few sequences.
"""

import re
import sys
from collections.abc import Mapping

import torch
from triton import Config
from triton.runtime import Autotuner

from model_bridges.architecture import DeltaNetShape

HEAD_DIM = 128
MODULES = r"fla\.(modules|ops\.(common|gated_delta_rule|utils))\.|vllm\..*\.(fla|flash_linear_attention)\."
SETTINGS = {
    "chunk_fwd_kernel_o": Config({"BK": 64, "BV": 64}, num_warps=4, num_stages=3),
    "chunk_bwd_kernel_dqkwg": Config({}, num_warps=4, num_stages=2),
    "chunk_bwd_kernel_dv_local": Config({}, num_warps=4, num_stages=2),
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": Config({"BV": 32}, num_warps=4, num_stages=3),
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": Config({"BV": 32}, num_warps=4, num_stages=2),
    "chunk_gated_delta_rule_fwd_kkt_solve_kernel": Config({"BK": 64}, num_warps=1, num_stages=3),
    "recompute_w_u_fwd_kernel": Config({}, num_warps=4, num_stages=3),
    "prepare_wy_repr_bwd_kernel": Config({}, num_warps=4, num_stages=3),
    "chunk_local_cumsum_scalar_kernel": Config({}, num_warps=1, num_stages=3),
    # Only vLLM's copy of FLA runs these two, and only on prompts.
    "chunk_scaled_dot_kkt_fwd_kernel": Config({"BK": 64}, num_warps=4, num_stages=3),
    "merge_16x16_to_64x64_inverse_kernel": Config({}, num_warps=2, num_stages=3),
}


def is_hopper() -> bool:
    return torch.cuda.get_device_capability()[0] == 9


def suits(shape: DeltaNetShape) -> bool:
    return is_hopper() and shape.key_dim == shape.value_dim == HEAD_DIM


def fix_settings(settings: Mapping[str, Config] = SETTINGS) -> None:
    """Pin the settings of the imported kernels. They are found by name, as vLLM moves its copy between versions."""
    for name, module in list(sys.modules.items()):
        if re.match(MODULES, name):
            for title in settings.keys() & vars(module).keys():
                kernel = vars(module)[title]
                while not isinstance(kernel, Autotuner) and hasattr(kernel, "fn"):
                    kernel = kernel.fn
                if isinstance(kernel, Autotuner) and kernel.configs[0].kwargs.keys() == settings[title].kwargs.keys():
                    kernel.configs = [settings[title]]
