"""The work that every side of a benchmark row is given, and the helpers that time it."""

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
WARM_UP_TOKENS = 512
type Figures = dict[str, Any]
"""A side's measurements, by name."""
type WaitForGpu = Callable[[], None]
"""A side calls this once it has started up. It returns when that side may use the GPU alone."""


@dataclass(frozen=True)
class Workload:
    """The model and the amount of work in one step."""

    size: str
    """A key of `models.SIZES`, for random weights. Or a model on the hub, whose real weights get GSM8K's prompts."""
    prompts: int
    group: int
    """The number of responses per prompt."""
    prompt_tokens: int
    new_tokens: int
    """The length of every response, or with `median_tokens` the maximum."""
    median_tokens: int | None = None
    """If it is set, the responses' lengths are log-normal around it."""
    batch: int = 8
    """The number of sequences in a micro-batch: the peer's, and in the `pass` rows ours too."""
    image_side: int = 0
    """The side, in tokens, of the square image in each prompt, or 0 for none. It counts among `prompt_tokens`."""
    batches: tuple[int, ...] = ()
    """The numbers of sequences at which decoding is timed."""
    lora_rank: int = 0
    """The rank of the adapters that both sides train, or 0 to train all weights."""
    rows: int = 0
    """The number of prompts that `generate` samples in all. It is a multiple of `prompts`."""
    recipe: str = ""
    """The file in `configs/` that a `fit` row runs."""
    card_gib: float = 0
    """The GPU memory that a `fit` row may use."""

    @property
    def has_real_weights(self) -> bool:
        return "/" in self.size

    def prompt_ids(self, steps: int) -> list[list[int]]:
        """Return random prompts for `steps` steps. Every call gives the same ones."""
        shape = (steps * self.prompts, self.prompt_tokens)
        return np.random.default_rng(0).integers(low=10, high=900, size=shape).tolist()

    def prompt_texts(self, steps: int) -> list[str]:
        """Return those prompts as text, for a tokenizer in which token n is the word `n`."""
        return [" ".join(map(str, ids)) for ids in self.prompt_ids(steps)]

    def lengths(self) -> Iterator[int]:
        """Return an endless iterator over the responses' lengths. Every step gets the same ones."""
        if self.median_tokens is None:
            return itertools.repeat(self.new_tokens)
        generator = np.random.default_rng(0)
        lengths = generator.lognormal(mean=np.log(self.median_tokens), sigma=0.9, size=self.prompts * self.group)
        return itertools.cycle(lengths.clip(2, self.new_tokens).astype(int).tolist())

    def warm_up_lengths(self, steps: int) -> list[int]:
        """Return the responses' lengths for so many untimed steps. Those only compile kernels, so they can be short."""
        lengths = itertools.islice(self.lengths(), steps * self.prompts * self.group)
        return [min(length, WARM_UP_TOKENS) for length in lengths]


@dataclass(frozen=True)
class Setting:
    """Everything that a side is given: the workload, and the command line's options."""

    workload: Workload
    folder: Path
    """A temporary folder that holds the model, and whatever a side writes."""
    repeats: int
    vllm: dict[str, Any]
    """vLLM engine arguments, for all sides."""
    overrides: list[str]
    """Config overrides for our side, as `section.key=value`."""
    profile: bool
    packages: Path | None = None
    """A folder with a peer and the versions that it needs, which come before the installed ones."""
    environment: Path | None = None
    """A virtual environment with a peer that runs as a program of its own."""
    peer_overrides: tuple[str, ...] = ()
    """Settings for verl or Unsloth, as `key=value` with the peer's own keys."""


def timed(work: Callable[[], object], repeats: int) -> Figures:
    """Run `work` once as a warm-up, and then `repeats` times. Return the median seconds and the peak memory."""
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
    """Return each figure's median over the steps after the first, which is a warm-up."""
    return {key: statistics.median(step[key] for step in steps[1:]) for key in steps[0]}


def peak_gib() -> float:
    """Return the most GPU memory that this process's tensors have taken, or 0 without a GPU."""
    return torch.cuda.max_memory_allocated() / GIB if torch.cuda.is_available() else 0.0


@contextlib.contextmanager
def profiled(figures: Figures) -> Iterator[None]:
    """Profile the GPU inside the block, and add the results to `figures`, in milliseconds.

    `all_kernels_ms` and `all_idle_ms` are totals. `kernels_ms` lists the kernels that took longest, each as
    `[name, launches, ms]`, and then the longest idle times between two kernels.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
        distributed.synchronize()
    # The profiler's times are in microseconds.
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    figures["all_kernels_ms"] = sum(kernel.device_time_total for kernel in kernels) / 1e3
    figures["kernels_ms"] = [
        [kernel.key[:100], kernel.count, round(kernel.device_time_total / 1e3, 2)] for kernel in kernels[:60]
    ]

    launches = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    launches.sort(key=lambda event: event.time_range.start)
    idle_ms = collections.defaultdict[str, float](float)
    for before, after in itertools.pairwise(launches):
        gap = max(0, after.time_range.start - before.time_range.end)
        idle_ms[f"{before.name[:70]} -> {after.name[:70]}"] += gap / 1e3
    figures["all_idle_ms"] = sum(idle_ms.values())
    longest = sorted(idle_ms.items(), key=lambda item: -item[1])[:12]
    figures["kernels_ms"] += [[f"idle: {between}", 0, round(ms, 2)] for between, ms in longest]


def without_profile(figures: Figures) -> Figures:
    """Leave out the kernels' times, which go only to the JSON file."""
    return {name: value for name, value in figures.items() if name != "kernels_ms"}
