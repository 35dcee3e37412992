"""This module tells the launch scripts whether a run that failed is worth starting again."""

import contextlib
import os
from pathlib import Path
from typing import Literal

STATE = "MEGATRON_RL_STATE"
"""The scripts set this to a file's path. They restart a run that had `started`, if no rank says that it `gave up`."""


def note(state: Literal["started", "gave up"]) -> None:
    if path := os.environ.get(STATE):
        with contextlib.suppress(OSError), Path(path).open("a") as file:
            file.write(f"{state}\n")
