"""What a check finds, and the commands that findings recommend."""

import importlib.util
import shlex
import shutil
import sys
from dataclasses import dataclass
from typing import Literal

TESTED = {"torch": "2.11.0", "megatron-core": "0.21.0", "vllm": "0.26.0", "fla-core": "0.5.2", "triton": "3.7.1"}
"""As in constraints.txt and overrides.txt, which an installed package does not have at hand."""
NEWEST = {"torch": "2.14", "vllm": "0.35"}
"""What `make test-latest` has passed with, on a CPU."""
PYTHON = shlex.quote(sys.executable)


@dataclass(frozen=True)
class Finding:
    status: Literal["working", "absent", "broken", "skipped"]
    detail: str
    """The version, or the cause."""
    remedy: str = ""


def pip(verb: Literal["install", "uninstall"], arguments: str) -> str:
    """For this interpreter. An environment from uv has no pip, and the one on the PATH would change another."""
    has_pip = importlib.util.find_spec("pip") is not None
    if not has_pip and shutil.which("uv"):
        return f"uv pip {verb} --python {PYTHON} {arguments}"
    return ("" if has_pip else f"{PYTHON} -m ensurepip && ") + f"{PYTHON} -m pip {verb} {arguments}"


def pin(distribution: str) -> str:
    return f"{distribution}=={TESTED[distribution]}"


def install(distribution: str) -> str:
    return pip("install", pin(distribution))


def reinstall(*distributions: str) -> str:
    """Without their dependencies, which would bring back the Triton that torch asks for."""
    return pip("install", f"--force-reinstall --no-deps {' '.join(map(pin, distributions))}")


def describe_version(distribution: str, version: str) -> str:
    tested = TESTED[distribution]
    if version.partition("+")[0] == tested:
        return version
    is_newest = ".".join(version.split(".")[:2]) == NEWEST.get(distribution)
    return f"{version} ({'tested on a CPU only; all' if is_newest else 'the'} tests ran on {tested})"
