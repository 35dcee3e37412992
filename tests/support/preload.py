"""What the fork server imports, so that each rank and each command starts in a moment."""

import importlib

from model_bridges.runtime.optional import hide_unusable_packages, importing

with importing(without=()):
    hide_unusable_packages()
    for name in ("loops.rl", "loops.supervised", "cli.commands", "engines.rpc.serving", "engines.transformers.backend"):
        importlib.import_module(f"megatron_rl.{name}")
    importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
