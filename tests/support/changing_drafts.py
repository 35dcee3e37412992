"""vLLM workers whose engine changes the draft length at every step. A single worker shares the scheduler's process."""

import itertools
import pkgutil

from megatron_rl.engines.draft_lengths import DraftLengths
from megatron_rl.engines.vllm import multi_step

_lengths = itertools.cycle(map(int, "3223300102031121"))
"""Each length follows each, once."""
_hopeless = itertools.cycle((True, False, False))
_WORKERS = {"CpuWorker": "support.replaying_worker:Worker", "GpuWorker": "vllm.v1.worker.gpu_worker:Worker"}


def _choose(_self, _batch_size):
    length = next(_lengths)
    print(f"DRAFTS {length}", flush=True)
    return length


def __getattr__(name):
    """Import only the worker that is asked for. vLLM's CPU worker replaces functions of torch that a GPU needs."""
    if name not in _WORKERS:
        raise AttributeError(name)
    return pkgutil.resolve_name(_WORKERS[name])


DraftLengths.choose = _choose
# Steps without draft tokens run with the draft model and without it.
DraftLengths.are_hopeless = property(lambda _self: next(_hopeless))
# A short reply then still has several scheduler steps.
multi_step.MAX_DECODE_STEPS = 3
