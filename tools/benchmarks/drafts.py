"""Settings for timing speculative decoding with random weights, which by themselves accept no draft token."""

from typing import Any

import numpy as np

DRAFT_TOKENS = 3


def synthetic_config(tokens_per_step: float) -> dict[str, Any]:
    """Return a `speculative_config` with which a decode step with all draft tokens yields so many tokens on average.

    Each further draft token has the same chance. vLLM's `synthetic_acceptance_length` would always accept the first
    ones and never the last, so that an engine which drafts fewer would look better than it is.
    """
    positions = np.arange(1, DRAFT_TOKENS + 1)
    chances = np.linspace(0, 1, 1001)
    yields = 1 + (chances[:, None] ** positions).sum(1)
    rates = np.interp(tokens_per_step, yields, chances) ** positions
    return {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates.round(4).tolist()}


def draft_overrides(tokens_per_step: float) -> list[str]:
    """Return the config overrides that turn speculative decoding on, with that synthetic acceptance."""
    return [
        f"rollout.speculative_tokens={DRAFT_TOKENS}",
        f"rollout.vllm.speculative_config={synthetic_config(tokens_per_step)}",
    ]
