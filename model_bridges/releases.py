"""Releases of Triton that must not be used."""

from packaging.version import Version


def miscompiles_on_hopper(triton_version: str) -> bool:
    """These compute wrong gradients of the delta rule on an H100 or H200, with no error."""
    return Version("3.4") <= Version(triton_version) < Version("3.7.1")
