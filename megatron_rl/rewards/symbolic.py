"""This module runs math-verify under limits that end the process. Only the `math` reward's worker imports it."""

import logging
import resource
import signal
import sys
from pathlib import Path

from math_verify import LatexExtractionConfig, parse, verify

from megatron_rl.rewards.builtin import SYMBOLIC_BYTES, SYMBOLIC_SECONDS

# It warns that its own timeouts are off. They cannot interrupt one long integer operation, so ours replace them.
logging.getLogger("math_verify").setLevel(logging.CRITICAL)


def equivalent(reference: str, candidate: str) -> bool:
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + SYMBOLIC_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    # SIGPROF has no handler, so it kills. It counts CPU time: a busy machine does not change a score.
    signal.setitimer(signal.ITIMER_PROF, SYMBOLIC_SECONDS)
    try:
        gold, target = (
            parse(f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)
            for text in (reference, candidate)
        )
        return verify(gold, target, timeout_seconds=None)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
