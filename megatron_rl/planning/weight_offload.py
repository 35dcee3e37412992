"""What `train.offload_weights` changes in the trainer's memory. Sizes are in bytes on one GPU."""

import dataclasses

import torch

from megatron_rl.config import Config
from megatron_rl.planning import costs
from megatron_rl.planning.memory import Footprint
from model_bridges.architecture import Architecture
from model_bridges.hf.tensor_files import CHUNK
from model_bridges.model.layout import Layout

EXPERT_BUCKET_BYTES = costs.GIB / 2
"""The experts that a sync sends to one of an engine's workers at a time."""


def with_offloaded_weights(trainer: Footprint, config: Config, model: Architecture, layout: Layout) -> Footprint:
    """Return the footprint of a trainer whose weights wait in host memory while the engines sample."""
    itemsize = getattr(torch, config.model.dtype).itemsize
    frozen = trainer.frozen_weights
    are_own_masters = config.model.dtype == "float32" and not config.optimizer.is_offloaded
    downloaded = 0 if are_own_masters else trainer.trained_weights

    embedding = itemsize * model.vocab * model.hidden
    streaming = _reading_bytes(config, model, layout, itemsize)
    if layout.tp * layout.pp * layout.ep > 1:
        # A rank keeps what it sends to other ranks until the bucket is full. The largest bucket is the embedding's.
        streaming += embedding / layout.tp
    return dataclasses.replace(
        trainer,
        on_host=trainer.on_host + frozen + downloaded,
        offloaded_weights=frozen + downloaded,
        downloaded=downloaded,
        # The sync's buffer exists only during a sync.
        staging=0,
        streaming=trainer.staging + streaming,
    )


def _reading_bytes(config: Config, model: Architecture, layout: Layout, itemsize: int) -> float:
    """Return the bytes of the slices that a sync has uploaded and still holds."""
    largest_slice = itemsize * max(CHUNK, model.hidden * model.widest_mlp / layout.tp)
    if model.experts:
        largest_slice = max(largest_slice, EXPERT_BUCKET_BYTES * config.rollout.tp / layout.ep / layout.pp)
    # The slice before this one is still alive, and so are up to eight chunks that wait for their checksums.
    total = 2 * largest_slice + 8 * CHUNK * itemsize
    if config.model.lora_rank:
        # A merge makes a copy, through three chunks of four bytes per element.
        total += largest_slice + 3 * 4 * CHUNK
    return total
