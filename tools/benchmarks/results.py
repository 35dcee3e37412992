"""The results file. It has a record of each benchmark command: its figures, and what is needed to repeat it."""

import collections
import itertools
import json
import math
import shlex
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from benchmarks.workload import Figures, Setting, Workload, without_profile

OUR_PACKAGES = ("torch", "triton", "vllm", "megatron-core", "transformers")
"""The packages whose versions are recorded for our side."""
PEERS = {
    "transformers": "transformers",
    "TRL": "trl",
    "verl": "verl",
    "Unsloth": "unsloth",
    "ms-swift": "ms-swift",
    "Megatron": "megatron-core",
}
"""Each peer's package, by the peer's name."""
PEER_PACKAGES = sorted({*OUR_PACKAGES, *PEERS.values(), "transformer-engine", "causal-conv1d"})
"""The packages whose versions are recorded for a peer, if it has them."""


class Record(BaseModel):
    """What the manual uses of one line of the results file."""

    row: str
    name: str
    """The row, with the options and overrides that change what our side does."""
    card: str
    commit: str
    versions: dict[str, str]
    workload: Workload
    sides: dict[str, Figures]
    peer: str = ""
    """A key of `PEERS`, if the side `peers` was timed."""
    peer_versions: dict[str, str] = {}

    @property
    def ours(self) -> Figures:
        return self.sides["ours"]

    @property
    def speedup(self) -> float:
        """Our speed, as a multiple of the peer's."""
        return self.sides["peers"]["seconds"] / self.ours["seconds"]

    @property
    def peer_with_version(self) -> str:
        return f"{self.peer} {self.peer_versions[PEERS[self.peer]]}"


def name_of(row: str, overrides: Sequence[str], *, drafts: float | None, batch: int | None) -> str:
    """Return the `Record.name` of a command."""
    options = [f"{option} {value:g}" for option, value in (("--drafts", drafts), ("--batch", batch)) if value]
    return " ".join([row, *options, *overrides])


def describe_command(row: str, commit: str | None) -> dict[str, Any]:
    """Return this process's command, card, commit and versions."""
    return {
        "row": row,
        "command": shlex.join(["python", "tools/benchmark.py", *sys.argv[1:]]),
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "commit": commit or subprocess.getoutput("git describe --always --dirty"),
        "versions": {name: metadata.version(name) for name in OUR_PACKAGES},
    }


def peer_versions(setting: Setting) -> dict[str, str]:
    """Return the versions that the peer with this setting imports."""
    if setting.environment:
        folders = [str(folder) for folder in setting.environment.glob("lib/python*/site-packages")]
    else:
        folders = [str(setting.packages), *sys.path] if setting.packages else sys.path
    versions = {}
    for name in PEER_PACKAGES:
        first_found = next(iter(metadata.distributions(name=name, path=folders)), None)
        if first_found:
            versions[name] = first_found.version
    return versions


def append(path: Path, description: dict[str, Any], sides: dict[str, Figures]) -> None:
    """Add the command's record to a results file, as one line of JSON."""
    record = description | {"sides": {name: without_profile(figures) for name, figures in sides.items()}}
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def read(path: Path) -> list[Record]:
    """Return the file's records in which our side was timed. A later one replaces one of the same name and peer.

    Raise a `ValueError` unless they all have one commit, one kind of card and the same versions.
    """
    in_file = [Record.model_validate_json(line) for line in path.read_text().splitlines()]
    records = list({(record.name, record.peer): record for record in in_file if "ours" in record.sides}.values())
    if not records:
        raise ValueError(f"{path} has no figure of ours.")
    first = records[0]
    for record, field in itertools.product(records, ("commit", "card", "versions")):
        if getattr(record, field) != getattr(first, field):
            raise ValueError(
                f"In {path}, `{record.name}` and `{first.name}` differ in their {field}. "
                "Measure the older one again, or delete its line."
            )
    return records


def with_fastest_peers(records: Sequence[Record]) -> list[Record]:
    """Return one record of each name. Where several peers were timed, it is the one that we lead by least."""
    by_name = collections.defaultdict[str, list[Record]](list)
    for record in records:
        by_name[record.name].append(record)
    return [min(alike, key=lambda record: record.speedup if record.peer else math.inf) for alike in by_name.values()]
