"""What both sides of a comparison are given, and how they are timed."""

import collections
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from model_bridges.runtime import distributed

GIB = 1 << 30
type Figures = dict[str, Any]
type Turn = Callable[[], None]
"""A side calls this once it has started up, and is then alone on the GPU."""


@dataclass(frozen=True)
class Workload:
    size: str
    prompts: int
    group: int
    prompt_tokens: int
    new_tokens: int
    long_tail: bool = False
    batch: int = 8
    """The sequences in a micro-batch: the peer's, and in the `pass` rows ours too."""
    image_side: int = 0
    """In tokens, of the square image in each prompt. It counts among `prompt_tokens`."""
    batches: tuple[int, ...] = ()
    """The numbers of sequences at which decoding is timed."""

    def prompt_ids(self, steps: int) -> list[list[int]]:
        return np.random.default_rng(0).integers(10, 900, (steps * self.prompts, self.prompt_tokens)).tolist()

    def lengths(self) -> Iterator[int]:
        """Of the responses, the same in every step. A long tail is log-normal around an eighth of the cap."""
        count = self.prompts * self.group
        drawn = np.random.default_rng(0).lognormal(np.log(self.new_tokens / 8), 0.9, count).clip(2, self.new_tokens)
        return itertools.cycle(drawn.astype(int).tolist() if self.long_tail else [self.new_tokens])


@dataclass(frozen=True)
class Setting:
    workload: Workload
    folder: Path
    repeats: int
    vllm: dict[str, Any]
    overrides: list[str]
    profile: bool
    packages: Path | None = None
    """A folder with a peer and the versions that it needs, which come before the installed ones."""


def timed(work: Callable[[], object], repeats: int) -> Figures:
    """The median after one run that does not count."""
    work()
    seconds = []
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    for _ in range(repeats):
        distributed.synchronize()
        start = time.perf_counter()
        work()
        distributed.synchronize()
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds), "peak_gib": peak_gib()}


def medians(steps: list[Figures]) -> Figures:
    """The first step does not count."""
    return {key: statistics.median(step[key] for step in steps[1:]) for key in steps[0]}


def peak_gib() -> float:
    return torch.cuda.max_memory_allocated() / GIB if torch.cuda.is_available() else 0.0


@contextlib.contextmanager
def profiled(figures: Figures) -> Iterator[None]:
    """Adds the milliseconds of the kernels that ran inside, and of the longest waits between them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
        distributed.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    figures["all_kernels_ms"] = sum(event.device_time_total for event in events) / 1e3
    figures["kernels_ms"] = [[e.key[:100], e.count, round(e.device_time_total / 1e3, 2)] for e in events[:60]]
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    idle = collections.defaultdict[str, float](float)
    for last, kernel in itertools.pairwise(sorted(on_device, key=lambda event: event.time_range.start)):
        idle[f"{last.name[:70]} -> {kernel.name[:70]}"] += max(0, kernel.time_range.start - last.time_range.end) / 1e3
    figures["all_idle_ms"] = sum(idle.values())
    longest = sorted(idle.items(), key=lambda pair: -pair[1])[:12]
    figures["kernels_ms"] += [[f"idle: {between}", 0, round(ms, 2)] for between, ms in longest]
