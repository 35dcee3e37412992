"""This module finds a user's function by `file.py:name` or `module:name`."""

import difflib
import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_rl.utils import shipped
from model_bridges.errors import UserError


def file_of(spec: str, kind: str) -> Path | None:
    """The file of a `file.py:name`, which must exist."""
    place = spec.rpartition(":")[0]
    file = shipped.locate(Path(place).expanduser()) if place.endswith(".py") else None
    if file and not file.is_file():
        raise UserError(f"The {kind} `{spec}` names the file {file.absolute()}, which does not exist.")
    return file


def resolve(spec: str, kind: str, builtins: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """The built-in or user's function that `spec` names. `kind` is the word for it in messages, such as `reward`."""
    if spec in builtins:
        return builtins[spec]
    place, colon, name = spec.rpartition(":")
    if not colon:
        raise UserError(f"Unknown {kind} `{spec}`. Use one of {', '.join(builtins)}, or file.py:name, or module:name.")
    file = file_of(spec, kind)
    try:
        module = _import_file(file.resolve()) if file else importlib.import_module(place)
    except Exception as error:
        raise UserError(f"Importing the {kind} `{spec}` failed with {describe(error)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        near = difflib.get_close_matches(name, dir(module), n=1)
        raise UserError(f"{place} has no function `{name}`." + (f" Did you mean `{near[0]}`?" if near else ""))
    return function


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def describe(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(("<", sys.prefix, sys.base_prefix, _PACKAGE))]
    place = f" ({users[-1].filename} line {users[-1].lineno})" if users else ""
    return f"{type(error).__name__}: {error}{place}"


_PACKAGE = str(Path(__file__).parents[1])


@functools.cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_plugin_{abs(hash(path))}_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # So that the file can import its neighbours, as it could when run as a script.
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
