"""All that differs between versions of vLLM is here. The trainer reads it too, so only functions import vLLM."""

import os
from collections.abc import Collection, Iterator
from typing import Any, Literal

from model_bridges.runtime import distributed, releases

RUNNER_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"
STEPS_PER_TRIP = 8
"""Of multi-step decoding. A new request waits for up to two trips, and a finished one keeps its place as long."""
ONLY_IN_V1 = {"logits_processors", "enable_prompt_embeds"}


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


def with_logprobs(step: Any) -> Iterator[tuple[Any, Any]]:
    """Each request's output, and its new tokens' log-probs if it has any. 0.36 packs a step's into one array."""
    if not hasattr(step, "packed_logprobs"):
        return ((output, output.new_logprobs) for output in step.outputs)
    packed = step.packed_logprobs
    return ((output, packed and packed.slice_request(index)) for index, output in enumerate(step.outputs))


def block_sizes(cache_config: Any) -> set[int] | None:
    """The scheduler takes, frees or caches blocks at multiples of these. None if we have not read this version's."""
    if installed() == "0.26":
        return {group.kv_cache_spec.block_size for group in cache_config.kv_cache_groups}
    if installed() == "0.35":
        return {group.block_size for group in cache_config.kv_cache_groups} | {cache_config.hash_block_size} - {None}
    return None


def runner(routes: bool, options: Collection[str]) -> Literal["V1", "V2"]:
    """V2 needs far less Python for a step. In 0.26 it cannot report routes; 0.35 has no other."""
    if (asked := os.environ.get(RUNNER_VARIABLE)) is not None:
        return "V1" if asked == "0" else "V2"
    return "V1" if installed() == "0.26" and (routes or not ONLY_IN_V1.isdisjoint(options)) else "V2"


def has_known_runners() -> bool:
    """Whether we have read its runners, and so put our sampler, multi-step decoding and delta rule into them."""
    return installed() == "0.26"


def drafts_in_fp8() -> bool:
    """Whether the drafter has its own head in FP8."""
    return has_known_runners() and distributed.has_fp8()
