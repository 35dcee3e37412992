"""An engine in a child process."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from megatron_rl.rollout.link import Link
from megatron_rl.rollout.protocol import Launch
from megatron_rl.rollout.transports import ALLOCATOR_VARIABLES
from model_bridges import world

LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
"""An engine that saw these would try to join the trainer's process group."""
VLLM_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # FlashInfer's top-p and top-k are built by nvcc when the engine starts, which takes many minutes.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "TRITON_CACHE_AUTOTUNING": "1",
}
VLLM_CPU_DEFAULTS = {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

type Child = tuple[subprocess.Popen[bytes], Connection]

_spares: list[Child] = []


class EngineProcess(Link):
    """Starts at once, on these of our GPUs. Given a listening socket and a token, it serves other clients too."""

    def __init__(
        self,
        launch: Launch,
        gpus: Sequence[int],
        log: Path,
        timeout: float,
        listener: socket.socket | None = None,
        token: str = "",
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            # One that has crashed left no trace, and a new one will.
            spare = _spares.pop() if _spares and _spares[-1][0].poll() is None else None
            self.process, connection = spare or _spawn(launch.kind, gpus, output, listener, variables)
        super().__init__(connection, f"The engine's log is {log}.", timeout)
        self._send((launch, token, log.absolute()))

    def last_words(self) -> str:
        """The last that vLLM has logged of its progress."""
        with contextlib.suppress(OSError, IndexError):
            return re.findall(r"INFO .*?\] (.{1,80})", self._log.read_text(errors="replace"))[-1]
        return ""

    def close(self) -> None:
        _kill(self.process)


def own_gpus(count: int) -> range:
    """This rank's, and those of the ranks after it."""
    first = world.device().index or 0
    return range(first, first + count)


def start_spares(count: int, tp: int) -> None:
    """Processes that import vLLM while this one imports its own libraries. The rank's first engines take them."""
    _spares.extend(_spawn("vllm", own_gpus(tp), subprocess.DEVNULL) for _ in range(count))


def dismiss_spares() -> None:
    while _spares:
        _kill(_spares.pop()[0])


def _spawn(
    kind: str,
    gpus: Sequence[int],
    output: Any,
    listener: socket.socket | None = None,
    variables: Mapping[str, str] | None = None,
) -> Child:
    ours, theirs = Pipe()
    descriptors = [theirs.fileno(), *([listener.fileno()] if listener else [])]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "megatron_rl.rollout.serving", kind, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            env=_environment(gpus) | dict(variables or {}),
            start_new_session=True,
        )
    return process, ours


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _environment(gpus: Sequence[int]) -> dict[str, str]:
    variables = VLLM_DEFAULTS | ({} if torch.cuda.is_available() else VLLM_CPU_DEFAULTS)
    variables |= {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    for name in variables.keys() & set(ALLOCATOR_VARIABLES):
        # Such memory suits neither vLLM's sleep nor its all-reduce.
        variables[name] = re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", variables[name])
    if count := torch.cuda.device_count():
        name = "ASCEND_RT_VISIBLE_DEVICES" if world.device().type == "npu" else "CUDA_VISIBLE_DEVICES"
        visible = os.environ.get(name, ",".join(map(str, range(count)))).split(",")
        variables[name] = ",".join(visible[index] for index in gpus if index < count)
    return variables | {"PYTHONPATH": os.pathsep.join(sys.path), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
