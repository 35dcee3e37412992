"""What is known of the releases of the libraries that we run on."""

import functools
import importlib.metadata

from packaging.version import Version

ON_GPU = {"torch": "2.11", "vllm": "0.26"}
ON_CPU_ONLY = {"torch": "2.14", "vllm": "0.35"}
"""What the tests have passed with."""


@functools.cache
def installed(distribution: str) -> str | None:
    """Such as "0.26". None where it is absent, as vLLM may be."""
    try:
        version = Version(importlib.metadata.version(distribution))
    except importlib.metadata.PackageNotFoundError:
        return None
    return f"{version.major}.{version.minor}"


def warning(*distributions: str) -> str | None:
    """For those that are installed in a version that has never run on a GPU."""
    untried = {name: own for name in distributions if (own := installed(name)) not in (None, ON_GPU[name])}
    if not untried:
        return None
    tested = {True: "tested on a CPU only", False: "never tested"}
    found = " and ".join(f"{name} {own} ({tested[own == ON_CPU_ONLY[name]]})" for name, own in untried.items())
    known = " and ".join(f"{name} {version}" for name, version in ON_GPU.items())
    return f"megatron-rl has never run on a GPU with {found}. If this run fails, install {known}."


def miscompiles_on_hopper(triton_version: str) -> bool:
    """These compute wrong gradients of the delta rule on an H100 or H200, with no error."""
    return Version("3.4") <= Version(triton_version) < Version("3.7.1")


def routes_need_prefix_caching() -> bool:
    """vLLM 0.35 files the experts' routes under the prefix cache's hashes."""
    return installed("vllm") != "0.26"
