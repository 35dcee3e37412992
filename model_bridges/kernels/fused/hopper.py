"""FLA's fastest launch settings on Hopper for heads of 128, which all Qwen3.5 sizes have.

Its tuner would spend minutes compiling the others; elsewhere it is left to do that. The two recurrences take narrow
blocks, which keep the GPU full when a batch has only a few sequences.
"""

import pkgutil
from collections.abc import Mapping

import torch
from triton import Config
from triton.runtime import Autotuner

HEAD_DIM = 128
SETTINGS = {
    "ops.common.chunk_o:chunk_fwd_kernel_o": Config({"BK": 64, "BV": 64}, num_warps=4, num_stages=3),
    "ops.common.chunk_o:chunk_bwd_kernel_dqkwg": Config({}, num_warps=4, num_stages=2),
    "ops.common.chunk_o:chunk_bwd_kernel_dv_local": Config({}, num_warps=4, num_stages=2),
    "ops.common.chunk_delta_h:chunk_gated_delta_rule_fwd_kernel_h_blockdim64": Config({"BV": 32}, 4, 3),
    "ops.common.chunk_delta_h:chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": Config({"BV": 32}, 4, 2),
    "ops.gated_delta_rule.chunk_fwd:chunk_gated_delta_rule_fwd_kkt_solve_kernel": Config({"BK": 64}, 1, 3),
    "ops.gated_delta_rule.wy_fast:recompute_w_u_fwd_kernel": Config({}, num_warps=4, num_stages=3),
    "ops.gated_delta_rule.wy_fast:prepare_wy_repr_bwd_kernel": Config({}, num_warps=4, num_stages=3),
    "ops.utils.cumsum:chunk_local_cumsum_scalar_kernel": Config({}, num_warps=1, num_stages=3),
}


def is_hopper() -> bool:
    return torch.cuda.get_device_capability()[0] == 9


def fix_settings(settings: Mapping[str, Config]) -> None:
    for name, config in settings.items():
        kernel = pkgutil.resolve_name(f"fla.{name}")
        while not isinstance(kernel, Autotuner):
            kernel = kernel.fn
        kernel.configs = [config]
