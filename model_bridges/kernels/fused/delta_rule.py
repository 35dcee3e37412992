"""FLA's gated delta rule."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.utils.cache import CachedAutotuner
from fla.ops.utils.index import prepare_chunk_indices
from packaging.version import Version
from torch import Tensor

from model_bridges.errors import UserError
from model_bridges.forest import Forest, Spans

CHUNK = 64


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, spans: Spans, state: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor | None]:
    output, state = chunk_gated_delta_rule(
        *(x[None] for x in (q, k, v, log_decay, beta)),
        initial_state=state,
        output_final_state=keep,
        cu_seqlens=spans.offsets,
        cu_seqlens_cpu=spans.host_offsets,
    )
    # Not `output[0]`, whose backward pass would fill and copy a tensor of this size.
    return output.squeeze(0), state


def prepare(forest: Forest) -> None:
    """FLA uploads its chunk table with a blocking copy and then caches it, so ask for it between micro-batches."""
    for level in forest.levels:
        prepare_chunk_indices(level.spans.offsets, CHUNK, cu_seqlens_cpu=level.spans.host_offsets)


def check_installation() -> None:
    if torch.cuda.get_device_capability()[0] == 9 and Version("3.4") <= Version(triton.__version__) < Version("3.7.1"):
        raise UserError(
            f"Triton {triton.__version__} computes wrong delta-rule gradients on Hopper GPUs. "
            "Run `pip install triton==3.7.1`; pip's warning that torch wants another version can be ignored."
        )


def _compile_candidates_together(tuner: Any, arguments: dict[str, Any]) -> list[Any]:
    """FLA tunes each kernel on first use and would compile its candidates one by one, which takes minutes."""
    candidates = triton.runtime.Autotuner.prune_configs(tuner, arguments)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for candidate in candidates:
            tuner.fn.run(*tuner.nargs.values(), **(arguments | candidate.all_kwargs() | {"warmup": True}))
    return candidates


CachedAutotuner.prune_configs = _compile_candidates_together
