"""The record of one benchmark command: its figures, and what is needed to repeat it."""

import json
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.workload import Figures, Setting, without_profile

OUR_PACKAGES = ("torch", "triton", "vllm", "megatron-core", "transformers")
"""The packages whose versions are recorded for our side."""
PEER_PACKAGES = (*OUR_PACKAGES, "trl", "verl", "unsloth", "ms-swift", "transformer-engine", "causal-conv1d")
"""Those whose versions are recorded for a peer, if it has them."""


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
