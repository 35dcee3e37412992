"""This module sees to it that no key of a config.json is ignored in silence, since an engine may honour it."""

import functools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from model_bridges.errors import UserError

_ONLY: dict[str, tuple[Any, ...]] = {
    "output_gate_type": ("silu", "swish"),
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
"""Keys that change what a model computes, with the values that it is built for here. Null is always one."""
_WITHOUT_EFFECT = re.compile(
    r"_.*|mtp_.*|unsloth.*|transformers.*|.*_token_id|.*dtype|is_llama_config|use_cache|use_mrope|auto_map|model_name"
    r"|full_attention_interval|rope_(theta|scaling)|partial_rotary_factor|tie_word_embeddings|head_dim|hidden_size"
)
"""Or read under another name."""
logger = logging.getLogger(__name__)


def check_keys(path: Path, values: dict[str, Any], defaults: dict[str, Any]) -> None:
    """`defaults` has the keys that transformers knows for this type of model."""
    unknown = []
    for name, key, value, is_known in _entries(values, defaults, ""):
        if key in _ONLY and value is not None and value not in _ONLY[key]:
            usual = f" Only {_ONLY[key][0]} is." if _ONLY[key] else ""
            raise UserError(f"{path}: {name} is {value!r:.60}, which changes the model and is not supported.{usual}")
        if not is_known and key not in _ONLY and value is not None and not _WITHOUT_EFFECT.fullmatch(key):
            unknown.append(name)
    if unknown:
        _warn_once(", ".join(unknown[:8]))


def _entries(values: dict[str, Any], defaults: Any, prefix: str) -> Iterator[tuple[str, str, Any, bool]]:
    for key, value in values.items():
        yield prefix + key, key, value, defaults is None or key in defaults
        if isinstance(value, dict) and key in ("text_config", "vision_config", "rope_parameters", "rope_scaling"):
            # transformers checks the keys of the rotary settings itself.
            yield from _entries(value, (defaults or {}).get(key) if key.endswith("config") else None, f"{prefix}{key}.")


@functools.cache
def _warn_once(names: str) -> None:
    logger.warning("The model's config.json has %s, which the trainer ignores and an engine may not.", names)
