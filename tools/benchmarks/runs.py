"""Opens a run whose steps a benchmark times, and which never saves a checkpoint."""

import contextlib
from typing import Any
from unittest import mock

from megatron_rl.config import Config
from megatron_rl.run import resuming
from megatron_rl.run.opening import open_run
from megatron_rl.run.run import Run

_open_runs = contextlib.AsyncExitStack()
"""It is never closed, since closing a run saves it. The side's process exits without any clean-up."""


async def open_unsaved_run(config: Config, *args: Any, **kwargs: Any) -> Run:
    """Open a run with the arguments of `open_run`, also where the disk has no room for its checkpoint."""
    with mock.patch.object(resuming, "_check_disk"):
        return await _open_runs.enter_async_context(open_run(config, *args, **kwargs))
