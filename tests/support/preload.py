"""What the fork server imports, so that each rank and each command starts in a moment."""

from model_bridges.runtime.optional import hide_unusable_packages

hide_unusable_packages()

import transformers.models.qwen3_5.modeling_qwen3_5  # noqa: E402, F401
