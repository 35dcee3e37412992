"""The engines that are colocated with this rank, and the weight sync into them."""

import asyncio
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from megatron_rl.rollout import staging
from megatron_rl.rollout.placement import Placement
from megatron_rl.rollout.process import EngineProcess
from megatron_rl.rollout.protocol import Generation, Request
from model_bridges import world
from model_bridges.errors import RunError
from model_bridges.weights import Weights

VLLM_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "TRITON_CACHE_AUTOTUNING": "1",
}
VLLM_CPU_DEFAULTS = {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


class Engine:
    """Every rank has one. Of each `rollout.tp` ranks the first runs the processes, on all of their GPUs."""

    def __init__(self, placement: Placement, logs: Path) -> None:
        self.placement, self._asleep = placement, False
        self._staging: staging.Staging | None = None
        self._processes = [
            EngineProcess(placement.launch, logs / f"engine_{world.rank()}_{index}.log", _environment(placement.tp))
            for index in range(placement.processes if placement.leads else 0)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.close()

    async def generate(self, request: Request, group: int) -> Generation:
        """A group stays on one engine, which can then reuse its prompt."""
        return await self._processes[group % len(self._processes)].generate(request)

    async def started(self) -> None:
        with world.sharing_errors():
            await self._call("busy")

    async def load_weights(self, weights: Weights, seed: int, version: int) -> None:
        """Wake, replace every weight, and prove it. All ranks call this together."""
        if self._staging is None:
            self._staging = staging.Staging(weights)
            with world.sharing_errors():
                await asyncio.gather(*(process.call("attach", self._staging.handle()) for process in self._processes))
        if self._asleep:
            # The other ranks must have freed their memory too.
            world.barrier()
            await self._call("wake", "weights")
        checksums = dict.fromkeys(weights.shapes, 0)
        for entries in self._staging.buckets:
            for entry, checksum in zip(entries, weights.fill(self._staging.buffer, entries), strict=True):
                checksums[entry.name] += checksum
            world.synchronize()
            await self._call("load", entries)
        seeds = np.random.SeedSequence([seed, version, world.rank()]).generate_state(len(self._processes)).tolist()
        with world.sharing_errors():
            commits = (
                process.call("commit", checksums, own) for process, own in zip(self._processes, seeds, strict=True)
            )
            for wrong in filter(None, await asyncio.gather(*commits)):
                raise RunError(
                    f"After the weight sync, {len(wrong)} of the engine's parameters differ from the trainer's: "
                    f"{', '.join(wrong[:5])}. Sampling from them would train the wrong policy. Check rollout.vllm for "
                    "an option that stores weights in another form, such as quantization."
                )
            if self._asleep:
                await self._call("wake", "kv_cache")
        self._asleep = False

    async def rest(self) -> None:
        """Give the GPU's memory to the trainer, where the placement says so."""
        if self.placement.sleeps and not self._asleep:
            with world.sharing_errors():
                await self._call("sleep")
            self._asleep = True

    async def _call(self, method: str, *arguments: Any) -> None:
        await asyncio.gather(*(process.call(method, *arguments) for process in self._processes))


def _environment(tp: int) -> dict[str, str]:
    defaults = VLLM_DEFAULTS if torch.cuda.is_available() else VLLM_DEFAULTS | VLLM_CPU_DEFAULTS
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if count := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[world.device().index :][:tp])
    return variables | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
