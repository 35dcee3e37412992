#!/usr/bin/env python
"""Measure the CPU time that it takes to launch one micro-batch of a 24-layer Qwen3.5. It needs no GPU.

The model is so narrow that its arithmetic takes no time. Triton's kernels are compiled for Hopper but not launched, and
attention and the weights' gradients are left out. A GPU that finishes a micro-batch sooner waits for the CPU.

    python tools/host_time.py [section.key=value ...]
"""

import functools
import gc
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from benchmarks import dry_gpu
from torch.utils._python_dispatch import TorchDispatchMode

from model_bridges import kernels
from model_bridges.runtime.optional import hide_unusable_packages

SIZES: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}


class LaunchCounter(TorchDispatchMode):
    """Counts the torch operations that would launch a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        only_metadata = function.is_view or "empty" in function.__name__ or "view" in function.__name__
        if not only_metadata:
            self.count += 1
        return function(*arguments, **(keywords or {}))


def main() -> None:
    """Print the fastest of 30 forward and backward passes, and the number of launches in one."""
    torch.set_num_threads(1)
    fused = dry_gpu.install(90)  # Hopper's compute capability.
    hide_unusable_packages()
    from benchmarks import models, trainers
    from benchmarks.workload import Setting, Workload

    from megatron_rl.algorithms.aggregation import Normaliser
    from megatron_rl.algorithms.loss import PolicyLoss
    from megatron_rl.training import passes
    from megatron_rl.training.heads.lm import LMLoss
    from megatron_rl.training.minibatch import MiniBatch

    vars(fused).update(accumulate_product=lambda *_: None, attend=lambda q, k, v, _: q + k + v)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(kernels, "select", lambda *_: fused):
        models.write_config(Path(folder), "tiny", num_hidden_layers=24, linear_num_value_heads=1, **SIZES)
        workload = Workload("tiny", prompts=1, group=2, prompt_tokens=4, new_tokens=3)
        trainer = trainers.make_trainer(Setting(workload, Path(folder), 1, {}, sys.argv[1:], profile=False))
    samples = trainers.make_samples(workload)
    work = trainer.prepare(samples)
    normaliser = Normaliser.over(samples, "token-mean", 1)
    mini_batch = MiniBatch(loss=PolicyLoss(trainer.config.algorithm), normaliser=normaliser, micro_batches=work)
    run = functools.partial(passes.run, trainer.model, work.batches, 1.0, LMLoss(mini_batch))
    run()  # This one compiles the kernels.
    gc.freeze()
    seconds = []
    for _ in range(30):
        start = time.thread_time()
        run()
        seconds.append(time.thread_time() - start)
    dry_gpu.launches.clear()
    with LaunchCounter() as launches:
        run()
    print(f"{1000 * min(seconds):.0f} ms; {dry_gpu.launches.total()} launches by Triton, and {launches.count} by torch")


if __name__ == "__main__":
    main()
