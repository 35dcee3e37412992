"""vLLM workers whose engine changes the draft length at every step. A single worker shares the scheduler's process."""

import itertools

from vllm.v1.worker import gpu_worker

from megatron_rl.engines.draft_lengths import DraftLengths
from support import replaying_worker

_lengths = itertools.cycle(map(int, "0010203112132233"))
"""Each length follows each, once."""


def _choose(_self, _batch_size):
    length = next(_lengths)
    print(f"DRAFTS {length}", flush=True)
    return length


DraftLengths.choose = _choose
CpuWorker = replaying_worker.Worker
GpuWorker = gpu_worker.Worker
