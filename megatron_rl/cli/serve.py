"""The `serve` command, which keeps engines running on this machine's GPUs, for a trainer that runs elsewhere."""

import asyncio
import contextlib
import logging
import signal
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch

from megatron_rl.cli.serve_teacher import TeacherService
from megatron_rl.config import Config
from megatron_rl.engines.messages import Describe
from megatron_rl.engines.placement import Placement, place, with_auto_drafts
from megatron_rl.engines.process import EngineProcess
from megatron_rl.engines.registry import Registry
from megatron_rl.engines.rpc.client import EngineLost
from megatron_rl.planning.memory import Footprint
from megatron_rl.run import early_checks
from megatron_rl.run.collecting import make_collector, make_renderer
from megatron_rl.run.defaults import with_defaults
from megatron_rl.run.starting import starting_model
from megatron_rl.utils import preemption
from megatron_rl.utils.progress import phase
from megatron_rl.utils.sockets import listen
from model_bridges.errors import RunError, UserError
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


class Service(Protocol):
    """The model that a machine's servers run: the policy, or a teacher."""

    path: str
    placement: Placement
    registry: Registry
    """Where the servers list their addresses, so that a trainer can find them."""

    def loaded(self, address: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Return a context inside which the server that has just started at `address` is ready for a trainer."""


class PolicyService:
    """Serves the policy for rollouts. The servers start without weights, and get them from the trainer."""

    def __init__(self, config: Config, scratch: Path) -> None:
        if config.rollout.engine == "replay":
            raise UserError("serve needs an engine that samples. Remove rollout.engine=replay.")
        self.path = config.model.path
        self.registry = Registry(config.output_dir)
        # A server has its GPUs to itself, so it never needs to sleep.
        rollout = config.rollout.model_copy(update={"sleep": False})
        gpus = _gpu_count(rollout.tp)
        if rollout.engines_per_gpu not in ("auto", 1):
            early_checks.check_gpus_can_be_shared("several engines", "set rollout.engines_per_gpu=1")
        early_checks.check_engines(self.path, rollout, gpus=gpus, local_gpus=gpus)

        # A built-in model is written into output_dir. Use another folder, since the trainer may be writing it too.
        source = starting_model(config.model_copy(update={"output_dir": scratch}))
        # The engines are sized for the longest prompt in the data.
        with phase("Reading the data"):
            collector = make_collector(
                config,
                make_renderer(config, source),
                source.architecture.max_positions,
                ("train", "eval") if config.data.train or config.data.mix else ("eval",),
            )
        demand = collector.demand(rollout.sequences_in_flight, routes=config.train.replay_routes)
        rollout = with_auto_drafts(rollout, source, demand, on_servers=True)
        self.placement = place(rollout, source, config.model.dtype, demand, trainer=Footprint(), served_gpus=gpus)

    def loaded(self, address: str) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()


def serve(config: Config, *, host: str, port: int, teacher: bool = False) -> None:
    """Run servers for the policy, or for the `teacher`, until SIGTERM or Ctrl-C.

    The servers listen on `port` and the ports after it, or on free ports if it is 0.
    """
    if distributed.size() > 1:
        raise UserError("serve uses all of a machine's GPUs. Start it once on each machine, without torchrun.")
    with contextlib.suppress(asyncio.CancelledError, KeyboardInterrupt), tempfile.TemporaryDirectory() as scratch:
        asyncio.run(_serve(config, Path(scratch), host=host, first_port=port, teacher=teacher))


async def _serve(config: Config, scratch: Path, *, host: str, first_port: int, teacher: bool) -> None:
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    preemption.ignore_signals()

    config = with_defaults(config, "train")
    service: Service = TeacherService(config, scratch) if teacher else PolicyService(config, scratch)
    logger.info("Serving %s with %s.", service.path, service.placement.describe())

    # Each server takes `tp` consecutive GPUs. With several engines per GPU, several servers take the same ones.
    tp = service.placement.tp
    gpu_groups = [range(first, first + tp) for first in range(0, _gpu_count(tp), tp)]
    gpus_by_server = gpu_groups * service.placement.processes
    token = service.registry.token()
    with contextlib.ExitStack() as stack:
        listeners = []
        for index in range(len(gpus_by_server)):
            port = first_port + index if first_port else 0
            listeners.append(stack.enter_context(_listen(host, port)))
        servers = [
            _keep_running(config, service, gpus, listener, token)
            for gpus, listener in zip(gpus_by_server, listeners, strict=True)
        ]
        await asyncio.gather(*servers)
    raise RunError("Every server on this machine has failed.")


def _gpu_count(tp: int) -> int:
    """Return the number of this machine's GPUs. A machine without any runs one server, of `tp` CPU workers."""
    return torch.cuda.device_count() or tp


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host} port {port}: {error}. Change --host or --port.") from None


async def _keep_running(
    config: Config, service: Service, gpus: Sequence[int], listener: socket.socket, token: str
) -> None:
    """Run one server, and start its engine again whenever it ends. Return once it has failed to start too often.

    The listening socket outlives each engine, so a trainer finds the next one at the same address.
    """
    hostname = socket.gethostname()
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = hostname
    address = f"{host}:{port}"
    log = config.output_dir / "logs" / f"server_{hostname}_{port}.log"
    # NCCL lets processes share a GPU only if it believes that they are on different hosts.
    variables = {"NCCL_HOSTID": f"{hostname}:{port}"} if service.placement.processes > 1 else {}

    has_been_ready = False
    failed_starts = 0
    with listener, service.registry.listing(address):
        while failed_starts <= config.rollout.max_retries:
            engine = EngineProcess(
                service.placement.spec,
                gpus,
                log,
                timeout=config.rollout.engine_timeout,
                listener=listener,
                token=token,
                variables=variables,
            )
            with contextlib.closing(engine):
                try:
                    with phase(f"Starting {address}", detail=engine.last_words):
                        reply = await engine.call(Describe())
                    if reply["description"] and not has_been_ready:
                        logger.info("%s", reply["description"])
                    async with service.loaded(address):
                        logger.info("%s is ready, as process %d.", address, engine.process.pid)
                        has_been_ready = True
                        failed_starts = 0
                        await engine.ended.wait()
                except EngineLost:
                    # If the very first start fails, the settings are likely wrong, and a retry would not help.
                    if not has_been_ready:
                        raise
                    failed_starts += 1
            logger.warning("%s: %s", address, engine.failure)
    logger.warning("%s does not start any more, and is given up.", address)
