"""An engine in a child process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Pipe
from pathlib import Path

import torch

from megatron_rl.rollout.link import Link
from megatron_rl.rollout.protocol import Launch
from model_bridges import world

LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
"""An engine that saw these would try to join the trainer's process group."""
VLLM_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "TRITON_CACHE_AUTOTUNING": "1",
}
VLLM_CPU_DEFAULTS = {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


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
        ours, theirs = Pipe()
        descriptors = [theirs.fileno(), *([listener.fileno()] if listener else [])]
        log.parent.mkdir(parents=True, exist_ok=True)
        with theirs, log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "megatron_rl.rollout.serving", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                env=_environment(gpus) | dict(variables or {}),
                start_new_session=True,
            )
        super().__init__(ours, f"The engine's log is {log}.", timeout)
        self._send((launch, token))

    def close(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def _environment(gpus: Sequence[int]) -> dict[str, str]:
    variables = VLLM_DEFAULTS | ({} if torch.cuda.is_available() else VLLM_CPU_DEFAULTS)
    variables |= {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    if count := torch.cuda.device_count():
        name = "ASCEND_RT_VISIBLE_DEVICES" if world.device().type == "npu" else "CUDA_VISIBLE_DEVICES"
        visible = os.environ.get(name, ",".join(map(str, range(count)))).split(",")
        variables[name] = ",".join(visible[index] for index in gpus if index < count)
    return variables | {"PYTHONPATH": os.pathsep.join(sys.path), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
