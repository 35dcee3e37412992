"""All that differs between versions of vLLM is here. The trainer reads it too, so only functions import vLLM."""

from typing import Any

from model_bridges.runtime import releases


def installed() -> str | None:
    return releases.installed("vllm")


def image_options() -> dict[str, Any]:
    """0.35 normalises the pixels inside its encoder by default, and our patches are normalised already."""
    from vllm import EngineArgs

    return {"mm_device_do_normalize": False} if hasattr(EngineArgs, "mm_device_do_normalize") else {}


def waive_tokenizer() -> None:
    """0.35 refuses to make its image processor without one, though we never call that processor."""
    from vllm.model_executor.models.qwen3_vl import Qwen3VLMultiModalProcessor

    Qwen3VLMultiModalProcessor.requires_tokenizer = False


def block_sizes(cache_config: Any) -> set[int] | None:
    """The scheduler takes, frees or caches blocks at multiples of these. None if we have not read this version's."""
    if installed() == "0.26":
        return {group.kv_cache_spec.block_size for group in cache_config.kv_cache_groups}
    if installed() == "0.35":
        return {group.block_size for group in cache_config.kv_cache_groups} | {cache_config.hash_block_size} - {None}
    return None


def is_unfused(sampler: Any) -> bool:
    """Whether it is the first model runner's. The second, which is all that 0.35 has, samples in kernels of its own."""
    return type(sampler).__module__ == "vllm.v1.sample.sampler"
