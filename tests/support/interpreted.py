"""Under Triton's interpreter: a real trainer on the kernels that touch its buffers or route its tokens."""

import sys
from pathlib import Path

from model_bridges.kernels import fused, plain
from support import trainers

KERNELS = ("rms_norm", "add_rms_norm", "delta_gates", "route", "sort_by_expert", "add_gated")

if __name__ == "__main__":
    vars(plain).update({name: getattr(fused, name) for name in KERNELS})
    logprob_error, _, gradient_error, _ = trainers.parity(Path(sys.argv[1]), "")
    print(f"errors: {logprob_error} {gradient_error}")
