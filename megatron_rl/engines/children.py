"""The processes that engines run in. This module imports no torch, so one can start before the trainer has."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
"""An engine that saw these would try to join the trainer's process group."""
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""torch reads the first that is set."""


@dataclass(frozen=True)
class Child:
    """It imports torch. Told its kind and its variables, it imports that engine's library. Then it awaits a model."""

    process: subprocess.Popen[bytes]
    connection: Connection

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


spares: list[Child] = []
"""Started before their engines, which take them."""


def spawn(output: Any = subprocess.DEVNULL, listener: socket.socket | None = None) -> Child:
    ours, theirs = Pipe()
    descriptors = [theirs.fileno(), *([listener.fileno()] if listener else [])]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "megatron_rl.engines.rpc.serving", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            env=inherited_variables(),
            start_new_session=True,
        )
    return Child(process, ours)


def dismiss_spares(keep: int = 0) -> None:
    while len(spares) > keep:
        spares.pop().kill()


def inherited_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    for name in variables.keys() & set(ALLOCATOR_VARIABLES):
        # Such memory suits neither vLLM's sleep nor its all-reduce.
        variables[name] = re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", variables[name])
    return variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
