"""Patches to Triton's autotuner, and to the launch settings of FLA's kernels and of vLLM's copy of them.

Triton would compile a kernel's hundreds of candidates one by one. Here they are compiled together; and on Hopper, for
the heads of 128 that all Qwen3.5 sizes have, only the fastest is.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from triton import Config
from triton.runtime import Autotuner

from model_bridges.architecture import DeltaNetShape
from model_bridges.runtime import distributed

HEAD_DIM = 128
MODULES = r"fla\.(modules|ops\.(common|gated_delta_rule|utils))\.|vllm\..*\.(fla|flash_linear_attention)\."
SETTINGS = {
    "chunk_fwd_kernel_o": Config({"BK": 64, "BV": 64}, num_warps=4, num_stages=3),
    "chunk_bwd_kernel_dqkwg": Config({}, num_warps=4, num_stages=2),
    "chunk_bwd_kernel_dv_local": Config({}, num_warps=4, num_stages=2),
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": Config({"BV": 32}, num_warps=4, num_stages=3),
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": Config({"BV": 32}, num_warps=4, num_stages=2),
    "chunk_gated_delta_rule_fwd_kkt_solve_kernel": Config({"BK": 64}, num_warps=1, num_stages=3),
    "recompute_w_u_fwd_kernel": Config({}, num_warps=4, num_stages=3),
    "prepare_wy_repr_bwd_kernel": Config({}, num_warps=4, num_stages=3),
    "chunk_local_cumsum_scalar_kernel": Config({}, num_warps=1, num_stages=3),
    # Only vLLM's copy of FLA runs these two, and only on prompts.
    "chunk_scaled_dot_kkt_fwd_kernel": Config({"BK": 64}, num_warps=4, num_stages=3),
    "merge_16x16_to_64x64_inverse_kernel": Config({}, num_warps=2, num_stages=3),
}
"""The two recurrences take narrow blocks, which keep the GPU full when a batch has only a few sequences."""
MAX_WARPS_ON_BLACKWELL = {"chunk_gated_delta_rule_fwd_kernel_h_blockdim64": 2, "chunk_fwd_kernel_o": 4}
"""With more warps, these kernels have a race on Blackwell (FLA's issues 945 and 1228).

Triton 3.8 is expected to fix it, but nobody has confirmed that for these kernels.
"""
_run = Autotuner.run
_bench = Autotuner._bench


class _Untuned(Exception):
    """Neither memory nor Triton's folder says which candidate is the fastest."""


def is_hopper() -> bool:
    return distributed.gpu_generation() == 9


def has_settings(shape: DeltaNetShape) -> bool:
    return is_hopper() and shape.key_dim == shape.value_dim == HEAD_DIM


def fix_settings(settings: Mapping[str, Config] = SETTINGS) -> None:
    """Give each imported kernel its one launch setting, so that it is not tuned."""
    for name, tuner in imported_tuners(settings):
        # The two copies of a kernel may take different block sizes.
        if tuner.configs[0].kwargs.keys() == settings[name].kwargs.keys():
            _offer_only(tuner, [settings[name]])


def drop_racy_settings() -> None:
    """On Blackwell, keep the imported kernels' tuners from choosing a setting that gives wrong results."""
    if distributed.gpu_generation() < 10:
        return
    for name, tuner in imported_tuners(MAX_WARPS_ON_BLACKWELL):
        _offer_only(tuner, [config for config in tuner.configs if config.num_warps <= MAX_WARPS_ON_BLACKWELL[name]])


def imported_tuners(kernel_names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the autotuner of each of these kernels that FLA or vLLM has imported."""
    for module_name, module in list(sys.modules.items()):
        if not re.match(MODULES, module_name):
            continue
        for name in vars(module).keys() & kernel_names:
            kernel = vars(module)[name]
            while not isinstance(kernel, Autotuner) and hasattr(kernel, "fn"):
                kernel = kernel.fn
            if isinstance(kernel, Autotuner):
                yield name, kernel


def _offer_only(tuner: Any, configs: list[Config]) -> None:
    tuner.configs = configs
    # FLA's subclass would look each launch's settings up in its files.
    tuner.__class__ = Autotuner


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, launching a tuned kernel only queues it for compilation, so what is computed means nothing."""
    # The pool serves only this thread, so the backward pass must stay in it.
    with _pool(), mock.patch.object(Autotuner, "run", _queue), torch.autograd.set_multithreading_enabled(False):
        yield


def tune_in_parallel() -> None:
    """Compile a kernel's candidates together when it is first reached, where launches cannot be rehearsed."""

    def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        if config is tuner.prune_configs(kwargs)[0]:
            with _pool():
                _queue_candidates(tuner, args, kwargs)
        return _bench(tuner, *args, config=config, **kwargs)

    Autotuner._bench = bench


@contextmanager
def _pool() -> Iterator[None]:
    threads = max(1, len(os.sched_getaffinity(0)) // distributed.local_size())
    # A candidate that does not fit this GPU is for the tuner to discard.
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        yield


def _queue(tuner: Any, *args: Any, **kwargs: Any) -> None:
    try:
        with mock.patch.object(tuner, "_bench", side_effect=_Untuned):
            _run(tuner, *args, **(kwargs | {"warmup": True}))
    except _Untuned:
        _queue_candidates(tuner, args, kwargs)


def _queue_candidates(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for candidate in tuner.prune_configs(kwargs):
        tuner.fn.run(*args, **(kwargs | candidate.all_kwargs() | {"warmup": True}))
