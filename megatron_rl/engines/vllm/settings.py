"""The settings that our scheduler, worker and patches read from vLLM's config."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

KEY = "megatron_rl"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Our part of `VllmConfig.additional_config`. vLLM sends it to every worker, and keys its compile cache by it."""

    optimize: bool
    """Whether our optimizations may be used. Each also has a condition of its own."""
    images: bool
    """Whether the model has its vision encoder."""
    fp8: bool
    """Whether the model's matrices are quantized to FP8."""
    adaptive_drafts: bool = False
    """Whether our scheduler chooses the number of draft tokens for each decode step."""
    base_worker: str = ""
    """The worker class that vLLM would have used. Ours extends it."""

    @classmethod
    def read(cls, vllm_config: Any) -> Self:
        return cls(**vllm_config.additional_config[KEY])

    def as_additional_config(self) -> dict[str, Any]:
        return {KEY: dataclasses.asdict(self)}
