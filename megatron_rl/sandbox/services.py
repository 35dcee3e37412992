"""A service is what an environment, a tool or a reward gets by naming a parameter. `sandbox` is the only one."""

import inspect
from collections.abc import Callable
from typing import Any

from megatron_rl.config import SandboxConfig
from megatron_rl.sandbox import Sandbox
from megatron_rl.utils import plugins
from model_bridges.errors import UserError


class Services:
    """A rank's services, so that all who use the sandbox share its queue. It is set up only if someone asks."""

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self._sandbox: Sandbox | None = None

    def wanted_by(self, function: Callable[..., Any], title: str) -> dict[str, Any]:
        if "sandbox" not in inspect.signature(function).parameters:
            return {}
        if not plugins.is_async(function):
            raise UserError(f"{title} takes `sandbox`, so it must be `async def` and await `sandbox.run(code)`.")
        if self._sandbox is None:
            self._sandbox = Sandbox(self._config)
            self._sandbox._check()
        return {"sandbox": self._sandbox}

    def raise_outage(self) -> None:
        if self._sandbox:
            self._sandbox._raise_outage()
