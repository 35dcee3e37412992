"""This module compiles autotuned kernels in parallel. Triton would compile their hundreds of candidates one by one."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from triton.runtime import Autotuner

from model_bridges.runtime import distributed

_run, _bench = Autotuner.run, Autotuner._bench


class _Untuned(Exception):
    """Neither memory nor Triton's folder says which candidate is the fastest."""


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
