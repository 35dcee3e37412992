"""The registry of everything that we replace inside vLLM, where it has no extension point.

A patch whose target is missing raises at once. So does a method of our subclasses that no longer overrides one of
vLLM's. An upgrade therefore cannot switch either off in silence.
"""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams, envs
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.platforms import current_platform

from megatron_rl.engines.vllm import dependent_launch, verify_kernel
from megatron_rl.engines.vllm.routes import MultiStepRoutes
from megatron_rl.engines.vllm.settings import Settings
from model_bridges.errors import UserError
from model_bridges.runtime import releases

# Only loggers under "vllm" write to the engine's log.
logger = init_logger(f"vllm.{__name__}")


@dataclass(frozen=True, kw_only=True)
class Patch:
    """One replaced attribute."""

    target: str
    """The attribute, as `module:name` or `module:Class.name`."""
    purpose: str
    condition: Callable[[Settings], bool]
    """Whether an engine with these settings gets the patch."""
    replace: Callable[[Any], Any]
    """Takes the original value, and returns the new one."""

    def locate(self) -> tuple[Any, str]:
        """Return the object that has the attribute, and the attribute's name. Raise if there is no such attribute."""
        module, _, path = self.target.partition(":")
        class_name, _, name = path.rpartition(".")
        try:
            owner = pkgutil.resolve_name(f"{module}:{class_name}")
            getattr(owner, name)
        except (ImportError, AttributeError) as error:
            raise _incompatible(self.target) from error
        return owner, name

    def apply(self) -> None:
        """Replace the attribute in this process."""
        owner, name = self.locate()
        setattr(owner, name, self.replace(getattr(owner, name)))


def _optimizing(settings: Settings) -> bool:
    return settings.optimize


def _on_cuda(_settings: Settings) -> bool:
    return current_platform.is_cuda()


def _optimizing_on_cuda(settings: Settings) -> bool:
    return settings.optimize and current_platform.is_cuda()


def _optimizing_on_hopper(settings: Settings) -> bool:
    return _optimizing_on_cuda(settings) and current_platform.is_device_capability(90)


def _flashinfer_all_reduce_is_off(_settings: Settings) -> bool:
    return current_platform.is_cuda() and not envs.VLLM_ALLREDUCE_USE_FLASHINFER


def _always(_settings: Settings) -> bool:
    return True


def _has_images(settings: Settings) -> bool:
    return settings.images


def _adapts_drafts(settings: Settings) -> bool:
    return settings.adaptive_drafts


def _function_returning(value: Any) -> Callable[[Any], Any]:
    """Return a `Patch.replace` that swaps a function for one that only returns `value`."""
    return lambda _original: lambda *_args, **_kwargs: value


def _with_our_verify_kernel(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap `gdn_replayssm_verify`, so that it calls our kernel for a large batch of the usual states."""

    def gdn_replayssm_verify(*tensors: Tensor, max_query_len: int, logical_window: int, scale: float) -> None:
        states = tensors[5]
        slots = tensors[11]
        is_large = len(slots) * states.shape[1] >= verify_kernel.MIN_HEADS
        has_usual_states = states.dtype == torch.float32 and states.shape[2:] == (128, 128)
        if is_large and has_usual_states and logical_window <= verify_kernel.HISTORY:
            verify_kernel.verify(*tensors, logical_window=logical_window, scale=scale)
        else:
            original(*tensors, max_query_len=max_query_len, logical_window=logical_window, scale=scale)

    return gdn_replayssm_verify


def _without_placeholder_drafts(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap the scheduler's constructor, so that it never pads a new request of one token with placeholder drafts.

    A padded request counts as decoding. Gated DeltaNet would then read a recurrent state that no prefill has written.
    """

    def __init__(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        # vLLM pads only while it has no table of draft lengths by batch size. This table is constant.
        if scheduler.dynamic_sd_lookup is None and scheduler.num_spec_tokens:
            scheduler.dynamic_sd_lookup = [scheduler.num_spec_tokens] * (scheduler.max_num_running_reqs + 1)

    return __init__


def _without_temperature_limit(original: Callable[[SamplingParams], None]) -> Callable[[SamplingParams], None]:
    """Wrap the checks of `SamplingParams`, which have the limit of OpenAI's API. The sampler itself has none."""

    def _verify_args(parameters: SamplingParams) -> None:
        temperature = parameters.temperature
        parameters.temperature = min(temperature, 1.0)
        original(parameters)
        parameters.temperature = temperature

    return _verify_args


def _with_zeros_while_profiling(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap the core of a Gated DeltaNet layer, which leaves its output uninitialized in vLLM's profiling run.

    That memory may hold NaNs. From logits that are NaN, vLLM's sampler can pick a token beyond a small vocabulary, and
    then fails with an illegal memory access.
    """

    def _forward_core(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if get_forward_context().attn_metadata is None:
            core_attn_out.zero_()
        original(layer, mixed_qkv, b, a, core_attn_out)

    return _forward_core


def _every_query_length(config: Any, longest: int) -> dict[int, int]:
    """Map each number of tokens per request in a decode step to the largest batch that gets a graph for it."""
    return dict.fromkeys(range(1, longest + 1), config.scheduler_config.max_num_seqs)


def in_memory_order(cache: Tensor) -> Tensor:
    """Return a view of a layer's cache `[blocks, ...]`, whose other dimensions are in the order of their strides."""
    dimensions = sorted(range(1, cache.dim()), key=cache.stride, reverse=True)
    return cache.permute(0, *dimensions)


def _copying_whole_blocks(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap the function that copies cache blocks, so that it sees each block as one contiguous range of memory.

    vLLM views a block as `[heads, tokens, channels]`, but stores it by token. It would make a separate copy for each
    token and head. For the prompt forks of 256 requests, that takes a second.
    """

    def copy_kv_cache_blocks_inplace(caches: Iterable[Tensor], *args: Any) -> None:
        original([in_memory_order(cache) for cache in caches], *args)

    return copy_kv_cache_blocks_inplace


def _max_tokens_per_image(_info: Any, seq_len: int, mm_counts: Any) -> dict[str, int]:
    return {"image": seq_len}


SMALL_DECODE_KERNELS = (
    "vllm.model_executor.layers.mamba.ops.causal_conv1d:_causal_conv1d_update_kernel",
    "vllm.model_executor.layers.mamba.ops.ssu_dispatch:_plan_replayssm_decode_kernel",
    "vllm.model_executor.layers.mamba.ops.gdn_replayssm:_gdn_replayssm_verify_kernel",
    (
        "vllm.third_party.flash_linear_attention.ops.fused_recurrent_replayssm:"
        "fused_recurrent_gated_delta_rule_replayssm_kernel"
    ),
    "vllm.models.qwen3_5.common.fused_gdn_gated_norm:_fused_gdn_gated_rms_norm_kernel",
    "vllm.kernels.triton.fused_sigmoid_gate_mul:_fused_sigmoid_gate_mul_kernel",
)
"""Triton kernels between the matrix products of Qwen3.5's decode step, which vLLM launches without PDL."""

PATCHES = (
    Patch(
        target="vllm.v1.core.sched.scheduler:Scheduler.__init__",
        purpose="prefill a prompt of one token under speculative decoding, or it would sample from a stale state",
        condition=_always,
        replace=_without_placeholder_drafts,
    ),
    Patch(
        target="vllm.sampling_params:SamplingParams._verify_args",
        purpose="sample at temperatures above 2",
        condition=_always,
        replace=_without_temperature_limit,
    ),
    Patch(
        target="vllm.sampling_params:_MAX_TEMP",
        purpose="keep a temperature below 0.01, as the trainer does, and not raise it",
        condition=_always,
        replace=lambda _original: 0.0,
    ),
    Patch(
        target="vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention._forward_core",
        purpose="keep uninitialized memory out of the logits of the profiling run",
        condition=_on_cuda,
        replace=_with_zeros_while_profiling,
    ),
    Patch(
        target="vllm.config.vllm:VllmConfig.get_decode_cudagraph_query_lens",
        purpose="capture a CUDA graph for each draft length at each batch size, since the scheduler may choose any",
        condition=_adapts_drafts,
        replace=lambda _original: _every_query_length,
    ),
    Patch(
        target="vllm.distributed.aux_output_connector.worker:InlineAuxOutputWorkerConnector",
        purpose="report the routes of every decode step under multi-step decoding",
        condition=_optimizing,
        replace=lambda _original: MultiStepRoutes,
    ),
    Patch(
        target="vllm.model_executor.models.registry:_run_in_subprocess",
        purpose="inspect the model's class in this process, and not in one that imports vLLM again",
        condition=_optimizing,
        replace=lambda _original: lambda inspect_model: inspect_model(),
    ),
    Patch(
        target="gc:unfreeze",
        purpose="spare the garbage collector its walks over all imported libraries after graph capture",
        condition=_optimizing,
        replace=_function_returning(None),
    ),
    Patch(
        target="vllm.compilation.compiler_interface:trigger_inductor_lazy_init",
        purpose="skip preparing torch.compile for compilations after the start, since there are none",
        condition=_optimizing_on_cuda,
        replace=_function_returning(None),
    ),
    # vLLM's warm-up steps still run, because they size its workspaces before the CUDA graphs are captured.
    Patch(
        target="vllm.sampling_params:SamplingParams.for_sampler_warmup",
        purpose="warm up plain sampling, and not penalties, bad words, top-p and top-k",
        condition=_optimizing,
        replace=lambda _original: staticmethod(lambda: SamplingParams(logprobs=0)),
    ),
    Patch(
        target="vllm.v1.sample.ops.topk_topp_sampler:register_top_k_top_p_warmups",
        purpose="leave compiling the top-p and top-k kernels to the first request that needs them",
        condition=_optimizing_on_cuda,
        replace=_function_returning(None),
    ),
    Patch(
        target="vllm.models.qwen3_5.nvidia.model:has_flashinfer",
        purpose="use vLLM's Triton norms for Qwen3.5, which stay compiled between starts, and not FlashInfer's",
        condition=_optimizing_on_cuda,
        replace=_function_returning(False),
    ),
    Patch(
        target="vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:gdn_replayssm_verify",
        purpose="verify draft tokens with our Gated DeltaNet kernel, which uses tensor cores",
        condition=_optimizing_on_hopper,
        replace=_with_our_verify_kernel,
    ),
    *(
        Patch(
            target=kernel,
            purpose="launch it while the kernel before it still runs",
            condition=_optimizing_on_hopper,
            replace=dependent_launch.enable,
        )
        for kernel in SMALL_DECODE_KERNELS
    ),
    Patch(
        target="vllm.v1.worker.gpu.model_runner:copy_kv_cache_blocks_inplace",
        purpose="copy a cache block at once, and not token by token",
        condition=_optimizing,
        replace=_copying_whole_blocks,
    ),
    Patch(
        target="vllm.model_executor.layers.fused_allreduce_gemma_rms_norm:_can_use_flashinfer",
        purpose="make Qwen3.5's fused all-reduce obey VLLM_ALLREDUCE_USE_FLASHINFER=0, or it would build for minutes",
        condition=_flashinfer_all_reduce_is_off,
        replace=_function_returning((False, 0)),
    ),
    Patch(
        target="vllm.model_executor.models.qwen3_vl:Qwen3VLProcessingInfo.get_mm_max_tokens_per_item",
        purpose="bound an image by the sequence's length, since vLLM would ask a processor that needs a tokenizer",
        condition=_has_images,
        replace=lambda _original: _max_tokens_per_image,
    ),
    Patch(
        target="vllm.model_executor.models.qwen3_vl:Qwen3VLMultiModalProcessor.requires_tokenizer",
        purpose="build the image processor without a tokenizer, since we never call that processor",
        condition=_has_images,
        replace=lambda _original: False,
    ),
)

_applied: set[str] = set()


def apply(settings: Settings) -> None:
    """Apply each patch whose condition holds. The engine's process and each worker's call this."""
    for patch in PATCHES:
        if patch.target in _applied or not patch.condition(settings):
            continue
        patch.apply()
        _applied.add(patch.target)


def log_applied() -> None:
    """Log the patches of this process. vLLM sets its loggers up only when it creates a config."""
    for patch in PATCHES:
        if patch.target in _applied:
            logger.info("Patched %s, to %s.", patch.target, patch.purpose)


def why_no_early_launches() -> str | None:
    """Return why this process launches `SMALL_DECODE_KERNELS` as vLLM does, or None if it launches them early."""
    return None if _applied.issuperset(SMALL_DECODE_KERNELS) else "the device is no Hopper GPU"


def check_overrides(subclass: type, vllm_class: type) -> None:
    """Raise if `subclass` marks a method with `@override`, and `vllm_class` has no method of that name."""
    for name, method in vars(subclass).items():
        if getattr(method, "__override__", False) and not hasattr(vllm_class, name):
            raise _incompatible(f"{vllm_class.__module__}:{vllm_class.__name__}.{name}")


def _incompatible(target: str) -> UserError:
    return UserError(
        f"vLLM {releases.installed('vllm')} has no {target}, which megatron-rl relies on. "
        f"Install vLLM {releases.SUPPORTED['vllm']}."
    )
