"""Makes the linear layers of vLLM's Qwen3.5 use `skinny_gemm` for small batches."""

from collections.abc import Callable
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from megatron_rl.engines.vllm import skinny_gemm
from megatron_rl.engines.vllm.settings import Settings
from model_bridges.runtime import distributed

TIMED_HIDDEN_SIZES = (2048, 2560)
"""Those of the 2B and the 4B. In a larger model, the gaps between kernels are a smaller share of a decode step."""


def why_off(vllm_config: Any) -> str | None:
    """Return why this engine leaves its matrix products to cuBLAS, or None if it does not."""
    text_config = vllm_config.model_config.hf_text_config
    has_timed_shapes = (
        text_config.model_type == "qwen3_5_text"
        and text_config.hidden_size in TIMED_HIDDEN_SIZES
        and vllm_config.parallel_config.tensor_parallel_size == 1
    )
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    is_bf16 = vllm_config.model_config.dtype == torch.bfloat16 and not vllm_config.model_config.quantization
    if has_timed_shapes and is_bf16 and not Settings.read(vllm_config).fp8 and distributed.gpu_generation() == 9:
        return None
    return "they were timed only for Qwen3.5's 2B and 4B, in bf16 on one Hopper GPU"


def install(model: Any, multiprocessors: int) -> None:
    """Replace the method of each large linear layer in the decoder layers of a policy or a draft model."""
    # Engines of other models need not import this.
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5DecoderLayer

    for layer in model.modules():
        if not isinstance(layer, Qwen3_5DecoderLayer):
            continue
        if layer.layer_type == "linear_attention":
            linears = layer.linear_attn.in_proj_qkvz, layer.linear_attn.out_proj
            _overlap_gates(layer.linear_attn, multiprocessors)
        else:
            linears = layer.self_attn.qkv_proj, layer.self_attn.o_proj
        for linear in (*linears, layer.mlp.down_proj):
            linear.quant_method = _SkinnyMethod(multiprocessors)
        layer.mlp.gate_up_proj.quant_method = _SkinnyMethod(multiprocessors, activation=layer.mlp.act_fn)
        layer.mlp.act_fn = nn.Identity()


def _overlap_gates(delta_net: Any, multiprocessors: int) -> None:
    """Make a Gated DeltaNet layer compute its gates with a skinny GEMM that runs beside its main projection.

    vLLM computes them on a second stream. For a small batch, it is faster to stay on one.
    """

    def is_skinny(tokens: int, linear: Any) -> bool:
        tiling = skinny_gemm.choose_tiling(tokens, linear.weight, swiglu=False, multiprocessors=multiprocessors)
        return tiling is not None

    vllm_forward = delta_net.forward_cuda
    second_stream = delta_net._ba_stream
    vllm_method = delta_net.in_proj_ba.quant_method
    our_method = _SkinnyMethod(multiprocessors, overlaps=True)

    def forward_cuda(hidden_states: Tensor, **kwargs: Any) -> Tensor:
        tokens = len(hidden_states)
        overlaps = is_skinny(tokens, delta_net.in_proj_qkvz) and is_skinny(tokens, delta_net.in_proj_ba)
        # Without the second stream, vLLM computes the gates right after the main projection.
        delta_net._ba_stream = None if overlaps else second_stream
        delta_net.in_proj_ba.quant_method = our_method if overlaps else vllm_method
        return vllm_forward(hidden_states, **kwargs)

    delta_net.forward_cuda = forward_cuda


class _SkinnyMethod(UnquantizedLinearMethod):
    """Multiplies a layer's input with its weight. For an MLP's first layer, it applies the SwiGLU `activation` too."""

    def __init__(
        self, multiprocessors: int, *, activation: Callable[[Tensor], Tensor] | None = None, overlaps: bool = False
    ) -> None:
        super().__init__()
        self._multiprocessors = multiprocessors
        self._activation = activation
        self._overlaps = overlaps

    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        swiglu = self._activation is not None
        tiling = skinny_gemm.choose_tiling(len(x), layer.weight, swiglu=swiglu, multiprocessors=self._multiprocessors)
        if tiling and bias is None:
            return skinny_gemm.linear(x, layer.weight, tiling, swiglu=swiglu, overlaps=self._overlaps)
        y = F.linear(x, layer.weight, bias)
        return y if self._activation is None else self._activation(y)
