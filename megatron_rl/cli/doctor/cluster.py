"""These checks compare a job's ranks with each other, and time the links between them. All ranks run them together."""

import importlib.metadata
import os
import re
import resource
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from megatron_rl import __version__
from megatron_rl.cli.doctor.findings import TESTED, Finding
from model_bridges.runtime import distributed

FILES_PER_RANK = 10
"""Open files that each rank needs for each other rank, as Megatron's groups connect them."""
SHARED_FOLDER_SECONDS = 60
"""A network file system may remember for so long that a file was absent."""


def findings(folder: Path, network: str) -> Iterator[tuple[str, Finding]]:
    """`folder` is a new one for the checks' files, and `network` is NCCL's log."""
    names = distributed.gather(f"rank {distributed.rank()} on {socket.gethostname()}")
    yield "versions", compare_versions(distributed.gather(_versions()), names)
    yield "open files", judge_limits(distributed.gather(resource.getrlimit(resource.RLIMIT_NOFILE)[0]), names)
    yield "shared folder", _shared_folder(folder, names)
    yield "matrix products", judge_speeds(distributed.gather(_product_speed()), names, "TFLOP/s", 0.85)
    rank, size, local = distributed.rank(), distributed.size(), distributed.local_size()
    neighbours = [rank - rank % local + (rank + step) % local for step in (1, -1)]
    rings = {"within a node": neighbours} if local > 1 else {}
    rings |= {"between nodes": [(rank + local) % size, (rank - local) % size]} if size > local else {}
    for name, (following, preceding) in rings.items():
        links = distributed.gather(f"from {names[preceding]} to {names[rank]}")
        yield name, judge_speeds(distributed.gather(_link_speed(following, preceding)), links, "GB/s", 0.5)
    if size > local and distributed.accelerator() == "cuda":
        yield "NCCL's network", judge_networks(distributed.gather(network), names)


def compare_versions(versions: Sequence[dict[str, str]], names: Sequence[str]) -> Finding:
    for own, name in zip(versions, names, strict=True):
        for package in sorted(own.keys() | versions[0].keys()):
            if (theirs := own.get(package)) != (first := versions[0].get(package)):
                detail = f"{package} is {first or 'absent'} for {names[0]}, and {theirs or 'absent'} for {name}."
                return Finding("broken", detail, "Use one environment or image on all nodes.")
    return Finding("working", f"The same on {len(names)} rank(s).")


def judge_limits(limits: Sequence[int], names: Sequence[str]) -> Finding:
    needed, (limit, name) = 256 + FILES_PER_RANK * len(names), min(zip(limits, names, strict=True))
    if 0 <= limit < needed:
        return Finding("broken", f"{name} may open {limit}, and needs about {needed}.", "Raise `ulimit -Hn` there.")
    return Finding("working", f"At least {limit:,}; about {needed:,} are needed.")


def judge_speeds(speeds: Sequence[float], names: Sequence[str], unit: str, fraction: float) -> Finding:
    """One is slow below that fraction of the median."""
    median, ranked = statistics.median(speeds), sorted(zip(speeds, names, strict=True))
    slow = [(speed, name) for speed, name in ranked if speed < fraction * median]
    listed = "; ".join(f"{speed:.3g} ({name})" for speed, name in slow[:8] or ranked[:1])
    return Finding("slow" if slow else "working", f"{median:.3g} {unit} in the median. Slowest: {listed}.")


def judge_networks(logs: Sequence[str], names: Sequence[str]) -> Finding:
    networks = [match[1] if (match := re.search(r"Using network (.+)", log)) else "unknown" for log in logs]
    if "Socket" in networks:
        remedy = "If the nodes have InfiniBand or EFA, install its libraries there; NCCL_DEBUG=INFO shows the search."
        return Finding("slow", f"NCCL uses TCP sockets for {names[networks.index('Socket')]}.", remedy)
    return Finding("skipped" if "unknown" in networks else "working", ", ".join(sorted(set(networks))))


def join_watching_nccl() -> str:
    """Join the job. Returns NCCL's log, the only place where it says which network it has chosen."""
    with tempfile.NamedTemporaryFile("r") as log:
        distributed.join()
        with mock.patch.dict(os.environ, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=log.name):
            dist.all_reduce(torch.zeros(1, device=distributed.device()))
            distributed.synchronize()
        return log.read()


def _versions() -> dict[str, str]:
    installed = {found.name.replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in installed.keys() & {*TESTED, "transformers", "transformer-engine"}}
    driver = Path("/sys/module/nvidia/version")
    return (
        versions
        | {"megatron-rl": __version__}
        | ({"the driver": driver.read_text().strip()} if driver.exists() else {})
    )


def _shared_folder(folder: Path, names: Sequence[str]) -> Finding:
    """Each rank writes a file, and looks for the next node's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"rank_{distributed.rank()}").touch()
        problem = None
    except OSError as error:
        problem = f"cannot write to {folder.parent}: {error.strerror}"
    if not any(distributed.gather(problem)):
        other = (distributed.rank() + distributed.local_size()) % len(names)
        theirs, deadline = folder / f"rank_{other}", time.monotonic() + SHARED_FOLDER_SECONDS
        while not theirs.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        if not theirs.exists():
            problem = f"does not see what {names[other]} wrote to {folder.parent}"
    for name, found in zip(names, distributed.gather(problem), strict=True):
        if found:
            return Finding("broken", f"{name} {found}.", "Put output_dir on a file system that all nodes share.")
    return Finding("working", str(folder.parent))


def _product_speed() -> float:
    side, dtype = (512, torch.float32) if distributed.accelerator() == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(side, side, dtype=dtype, device=distributed.device())
    return 2 * side**3 / _seconds(lambda: matrix @ matrix, 50) / 1e12


def _link_speed(following: int, preceding: int) -> float:
    """All ranks send at once, as they do in training."""
    size = 1 << (24 if distributed.accelerator() == "cpu" else 28)
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=distributed.device())

    def pass_on() -> None:
        operations = [dist.P2POp(dist.isend, sent, following), dist.P2POp(dist.irecv, received, preceding)]
        for request in dist.batch_isend_irecv(operations):
            request.wait()

    # Without a meeting before each, a slow link would hold the whole ring back.
    return size / _seconds(pass_on, 5, distributed.barrier) / 1e9


def _seconds(work: Callable[[], object], repetitions: int, before: Callable[[], None] = lambda: None) -> float:
    """The median."""
    times = []
    for _ in range(repetitions):
        before()
        start = time.perf_counter()
        work()
        distributed.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
