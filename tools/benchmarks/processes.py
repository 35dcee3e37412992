"""Run each side of a row in a process of its own. They start up together, and are then timed one after another."""

import contextlib
import dataclasses
import fcntl
import gc
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import IO, NamedTuple

import torch

from benchmarks.workload import GIB, Figures, Setting, Workload, without_profile
from megatron_rl.monitor.console import setup_logging
from megatron_rl.utils import compile_cache
from model_bridges.runtime.optional import hide_unusable_packages


class Job(NamedTuple):
    """What one process measures."""

    function: str
    """`module:name` within `benchmarks`."""
    setting: Setting


def run_jobs(jobs: dict[str, Job], lock_file: IO[str]) -> dict[str, Figures]:
    """Start a process for each job, wait until all are ready, and let them measure one at a time."""
    context = multiprocessing.get_context("spawn")
    connections = {}
    processes = {}
    for name, job in jobs.items():
        connections[name], child_end = context.Pipe()
        processes[name] = context.Process(target=_side_main, args=(job.function, job.setting, child_end))
        processes[name].start()
        child_end.close()
    results = {}
    try:
        for connection in connections.values():
            connection.recv()  # "ready"
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        for name, connection in connections.items():
            connection.send("go")
            results[name] = connection.recv()
            print(name, without_profile(results[name]), file=sys.stderr)
            processes[name].join()
    except EOFError:
        sys.exit("One side failed; its error is above.")
    finally:
        for process in processes.values():
            process.kill()
    return results


def _side_main(function: str, setting: Setting, connection: Connection) -> None:
    """Run one side in this process, send its figures to the parent, and exit without any clean-up."""

    def wait_for_gpu() -> None:
        torch.cuda.empty_cache()
        gc.freeze()
        connection.send("ready")
        connection.recv()  # "go"

    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", TRITON_CACHE_AUTOTUNING="1")
    # With FlashInfer's sampler, the peer would wait minutes for nvcc to build a kernel that no row uses.
    os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0")
    if setting.packages:
        sys.path.insert(0, str(setting.packages))
    setup_logging(rank=0)
    hide_unusable_packages()
    compile_cache.use()
    measure = pkgutil.resolve_name(f"benchmarks.{function}")
    connection.send(measure(setting, wait_for_gpu))
    os._exit(0)


@contextlib.contextmanager
def holding_the_rest(workload: Workload) -> Iterator[Workload]:
    """Hold all GPU memory but the workload's `card_gib`. Yield the workload with the amount that is really left."""
    if not torch.cuda.is_available():
        yield workload
        return
    free, _ = torch.cuda.mem_get_info()
    spare = free - int(workload.card_gib * GIB)
    # On a card of just that size, this process's CUDA context takes a little of it.
    if spare < -GIB:
        sys.exit(f"This row needs {workload.card_gib} GiB of GPU memory, and only {free / GIB:.1f} are free.")
    held = torch.empty(max(0, spare), dtype=torch.uint8, device="cuda")
    free, _ = torch.cuda.mem_get_info()
    yield dataclasses.replace(workload, card_gib=free / GIB)
    del held
