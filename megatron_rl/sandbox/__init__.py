"""This package runs model-written Python, which is untrusted. See docs/environments.md."""

from megatron_rl.sandbox.result import Result
from megatron_rl.sandbox.sandbox import Sandbox

__all__ = ["Result", "Sandbox"]
