"""vLLM workers whose engine changes the draft length at every step. A single worker shares the scheduler's process."""

import itertools

from vllm.v1.worker import gpu_worker

from megatron_rl.engines.draft_lengths import DraftLengths
from support import replaying_worker

_lengths = itertools.cycle(map(int, "32233000102031121"))
"""Each length follows each. The third step in a row without drafts becomes several decode steps."""


def _choose(_self, _batch_size):
    length = next(_lengths)
    print(f"DRAFTS {length}", flush=True)
    return length


DraftLengths.choose = _choose
DraftLengths.are_hopeless = True
CpuWorker = replaying_worker.Worker
GpuWorker = gpu_worker.Worker
