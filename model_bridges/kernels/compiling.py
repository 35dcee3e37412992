"""Compile tuned kernels side by side. On first use Triton would compile their hundreds of candidates one by one."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from triton.runtime import Autotuner

from model_bridges import world

_run = Autotuner.run


class _Untuned(Exception):
    """Neither memory nor Triton's folder says which candidate is the fastest."""


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, launching a tuned kernel only queues it for compilation, so what is computed means nothing."""
    # The pool serves only this thread, so the backward pass must stay in it.
    with _pool(), mock.patch.object(Autotuner, "run", _queue), torch.autograd.set_multithreading_enabled(False):
        yield


def tune_in_parallel() -> None:
    """For a process whose launches we cannot rehearse: each kernel's candidates compile when it is first reached."""
    seen = set()

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if tuner not in seen:
            seen.add(tuner)
            with _pool():
                _queue(tuner, *args, **kwargs)
        return _run(tuner, *args, **kwargs)

    Autotuner.run = run


@contextmanager
def _pool() -> Iterator[None]:
    threads = max(1, len(os.sched_getaffinity(0)) // world.local_size())
    # A candidate that does not fit this GPU is for the tuner to discard.
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        yield


def _queue(tuner: Any, *args: Any, **kwargs: Any) -> None:
    rehearsal = kwargs | {"warmup": True}
    try:
        with mock.patch.object(tuner, "_bench", side_effect=_Untuned):
            _run(tuner, *args, **rehearsal)
    except _Untuned:
        for candidate in tuner.prune_configs(kwargs):
            tuner.fn.run(*args, **(rehearsal | candidate.all_kwargs()))
