"""This package trains Qwen3.5 with GRPO on Megatron-Core and vLLM. docs/python.md describes its Python API."""

from typing import TYPE_CHECKING, Any

import lazy_loader

from megatron_rl.utils.version import __version__ as __version__
from model_bridges.errors import RunError as RunError
from model_bridges.errors import UserError as UserError

if TYPE_CHECKING:
    from megatron_rl.algorithms.policy_losses import sequence_mean as sequence_mean
    from megatron_rl.algorithms.samples import Sample as Sample
    from megatron_rl.api import Result as Result
    from megatron_rl.api import dpo as dpo
    from megatron_rl.api import evaluate as evaluate
    from megatron_rl.api import generate as generate
    from megatron_rl.api import open_run as open_run
    from megatron_rl.api import sft as sft
    from megatron_rl.api import train as train
    from megatron_rl.api import train_reward_model as train_reward_model
    from megatron_rl.run.run import Run as Run

# These names are imported when they are first used, so that importing the package does not import torch.
_import_name, _, _LAZY_NAMES = lazy_loader.attach(
    __name__,
    submod_attrs={
        "algorithms.policy_losses": ["sequence_mean"],
        "algorithms.samples": ["Sample"],
        "api": ["Result", "dpo", "evaluate", "generate", "open_run", "sft", "train", "train_reward_model"],
        "run.run": ["Run"],
    },
)


def __getattr__(name: str) -> Any:
    if name == "Run":
        # Its module imports Megatron, which fails on a broken optional package unless that is hidden first.
        from model_bridges.runtime.optional import hide_unusable_packages

        hide_unusable_packages()
    return _import_name(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_NAMES})
