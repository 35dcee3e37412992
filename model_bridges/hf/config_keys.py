"""Check that the trainer silently ignores no key of a config.json, since an inference engine may honour it."""

import functools
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from model_bridges.errors import UserError

logger = logging.getLogger(__name__)

_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "output_gate_type": ("silu", "swish", "sigmoid"),
    "attn_output_gate": (True,),
    "is_causal": (True,),
    "layer_scale": (False,),
    "norm_topk_prob": (True,),
    "qkv_bias": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "mrope_interleaved": (True,),
    "deepstack_visual_indexes": ([],),
    "rope_interleaved": (False,),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "logit_scale": (1,),
}
"""Keys that change what a model computes, with the values that our layers implement. Null is always accepted.

For example, `logit_scale` must be 1 or null, and `attn_logit_softcapping` must be null.
"""
_HARMLESS_KEY = re.compile(
    r"_.*|mtp_.*|unsloth.*|transformers.*|.*_token_id|.*dtype|is_llama_config|use_cache|use_mrope|auto_map|model_name"
    r"|full_attention_interval|rope_(theta|scaling)|partial_rotary_factor|tie_word_embeddings|head_dim|hidden_size"
    r"|language_model_only"
)
"""Keys that need no warning: they have no effect, like `use_cache`, or are read by another name, like `rope_theta`."""


class _Setting(NamedTuple):
    """One key of a config.json, at any depth."""

    full_name: str
    """Such as `text_config.head_dim`."""
    key: str
    value: Any
    is_known: bool
    """Whether transformers knows the key."""


def check_keys(path: Path, values: dict[str, Any], defaults: dict[str, Any], family_keys: Collection[str]) -> None:
    """Refuse a config with a value that our layers do not implement, and warn about unknown keys.

    `defaults` is transformers' default config for this type of model, which has all the keys that it knows.
    `family_keys` are left to the model's family.
    """
    unknown = []
    for full_name, key, value, is_known in _settings(values, defaults, prefix=""):
        if value is None or key in family_keys:
            continue
        if key in _SUPPORTED_VALUES:
            supported = _SUPPORTED_VALUES[key]
            if value not in supported:
                hint = f" Only {supported[0]} is." if supported else ""
                raise UserError(
                    f"{path}: {full_name} is {value!r:.60}, which changes the model and is not supported.{hint}"
                )
        elif not is_known and not _HARMLESS_KEY.fullmatch(key):
            unknown.append(full_name)
    if unknown:
        _warn_once(", ".join(unknown[:8]))


def _settings(values: dict[str, Any], defaults: dict[str, Any] | None, prefix: str) -> Iterator[_Setting]:
    """Yield the keys of a config and of its nested sections. Without `defaults`, every key counts as known."""
    for key, value in values.items():
        yield _Setting(prefix + key, key, value, is_known=defaults is None or key in defaults)
        if not isinstance(value, dict):
            continue
        if key in ("text_config", "vision_config"):
            section_defaults = defaults.get(key) if defaults else None
            yield from _settings(value, section_defaults, prefix=f"{prefix}{key}.")
        elif key in ("rope_parameters", "rope_scaling"):
            # transformers checks the keys of the rotary settings itself.
            yield from _settings(value, defaults=None, prefix=f"{prefix}{key}.")


@functools.cache
def _warn_once(names: str) -> None:
    logger.warning("The model's config.json has %s, which the trainer ignores and an engine may not.", names)
