"""Compile tuned kernels side by side. On first use Triton would compile their hundreds of candidates one by one."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton

from model_bridges import world


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, launching a tuned kernel only queues it for compilation, so what is computed means nothing."""
    threads = max(1, len(os.sched_getaffinity(0)) // world.local_size())
    with (
        ThreadPoolExecutor(threads) as pool,
        # A candidate that does not fit this GPU is for the tuner to discard.
        triton.AsyncCompileMode(pool, ignore_errors=True),
        mock.patch.object(triton.runtime.Autotuner, "run", _queue),
        # The mode holds only in this thread.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def _queue(tuner: Any, *args: Any, **kwargs: Any) -> None:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    for config in [tuner.best_config] if hasattr(tuner, "best_config") else tuner.prune_configs(kwargs):
        tuner.fn.run(*args, **(kwargs | config.all_kwargs() | {"warmup": True}))
