"""This module calls a function in a new interpreter, since compiled code that does not fit may crash or hang."""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: str | None = None
    """One line: the exception, the signal, or that time ran out."""
    missing: str | None = None
    """The module that was not found, where that was the failure."""


def call_isolated(function: str, *arguments: str, seconds: float) -> Outcome:
    """Call `function`, given as `module:name`, in a new process. It must return something that JSON can hold."""
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w+", errors="replace") as log:
        result = Path(folder) / "result"
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(result), function, *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return Outcome(failure=f"it did not finish in {seconds:g} s")
        finally:
            # With the compilers that it started. A process that is stuck in the driver cannot be waited for.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(5)
        if result.exists():
            return Outcome(**json.loads(result.read_text()))
        log.seek(0)
        ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return Outcome(failure=": ".join([f"it {ending}", *log.read().strip().splitlines()[-1:]])[:500])


def _main(result: str, function: str, *arguments: str) -> None:
    try:
        outcome = {"value": pkgutil.resolve_name(function)(*arguments)}
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        outcome = {"failure": " ".join(f"{type(error).__name__}: {error}".split())[:500], "missing": missing}
    Path(result).write_text(json.dumps(outcome))
    # A library's clean-up at exit is one more place to hang.
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
