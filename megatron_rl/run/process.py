"""This module sets a process up for a run. It imports no torch, so that an engine can start importing first."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.engines import children
from megatron_rl.utils import compile_cache, progress
from model_bridges.runtime.optional import hide_unusable_packages, importing

if TYPE_CHECKING:
    from megatron_rl.config import RolloutConfig

UNUSED_AT_THE_START = ("flashinfer", "sklearn", "torch.utils.tensorboard", "wandb")
"""Megatron or transformers would spend seconds on importing them."""
logger = logging.getLogger(__name__)


@contextmanager
def starting(rollout: "RolloutConfig | None" = None, serves: bool = False) -> Iterator[None]:
    """Set the process up for a command that computes. The command imports its module inside the block.

    With `rollout`, the engines' processes start now and import vLLM at the same time, unless this process `serves`.
    """
    colocated = None if serves else rollout
    is_on_one_node = "WORLD_SIZE" in os.environ and os.environ.get("MASTER_ADDR") == "127.0.0.1"
    if is_on_one_node and not serves and not (rollout and rollout.engine == "remote"):
        # NCCL's own choice is the network's interface, where it would listen without authentication.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # This process's torch is not imported yet, so it is a guess. A process that is not needed is dismissed later.
    if colocated and _probably_starts_vllm(colocated) and rank() % colocated.tp == 0:
        children.spares.append(children.spawn())
    with progress.phase("Importing the libraries"), importing(without=UNUSED_AT_THE_START):
        hide_unusable_packages()
        from megatron_rl.engines import process
        from megatron_rl.planning import engine_memory
        from model_bridges.runtime import distributed, releases

        if distributed.accelerator() == "cuda":
            compile_cache.use()
        if colocated:
            process.prepare_spares(engine_memory.likely_processes(colocated), colocated.tp)
        warning = releases.warning()
        if warning:
            logger.warning(warning)
        yield


def _probably_starts_vllm(rollout: "RolloutConfig") -> bool:
    return rollout.is_colocated and rollout.uses_vllm(on_gpus=Path("/dev/nvidiactl").exists())


def rank() -> int:
    return int(os.environ.get("RANK", 0))
