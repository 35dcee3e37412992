"""This module validates a YAML file with `section.key=value` overrides, or says what to change."""

import difflib
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from megatron_rl.config.schema import Config
from megatron_rl.utils import shipped
from model_bridges.errors import UserError

MAX_BYTES = 1 << 20
MAX_NESTING = 16
MAX_VALUES = 100_000
"""Counted with aliases expanded: a few lines of nested aliases can stand for billions of values."""


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    try:
        with shipped.locate(path).open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a config. Is it a data file?")
    values = parse_yaml(text, str(path))
    if values is None:
        values = {}
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines, such as `output_dir: runs/test`.")
    # A run's own config.yaml also records the package versions, and is a valid config.
    values.pop("versions", None)
    return validate(Config, values, overrides, str(path))


def validate[T: BaseModel](schema: type[T], values: dict[str, Any], overrides: Sequence[str], origin: str) -> T:
    # A section whose keys are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None or key not in schema.model_fields}
    for override in overrides:
        values = _override(schema, values, override)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            key, problem = _explain(schema, detail)
            # A key with a choice of types fails once for each.
            problems[key] = f"{problems[key]}, or {problem.removeprefix('should be ')}" if key in problems else problem
        lines = [f"{key}: {problem}" if key else problem for key, problem in problems.items()]
        raise UserError(f"{origin}: " + "\n  ".join(lines)) from None


def keys(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its pydantic field, sections included."""
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys(kind, f"{prefix}{name}.")


def _override(schema: type[BaseModel], values: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"Cannot read the override {override!r}: write it as section.key=value.")
    field = dict(keys(schema)).get(key)
    is_text = field is not None and field.annotation in (str, Path, str | None, Path | None)
    # YAML would take `Answer: 4` for a mapping and `007` for a number.
    value = text if is_text and text != "null" else parse_yaml(text, f"The override {key}")
    if key == "rewards" and isinstance(value, str):
        value = [value]

    def put(section: Any, names: list[str]) -> Any:
        if not names:
            return value
        if section is not None and not isinstance(section, dict):
            raise UserError(f"Cannot set {key}: what holds `{names[0]}` is a value, not a section.")
        section = section or {}
        return section | {names[0]: put(section.get(names[0]), names[1:])}

    return put(values, key.split("."))


def _explain(schema: type[BaseModel], detail: ErrorDetails) -> tuple[str, str]:
    known = dict(keys(schema))
    parts = [str(part) for part in detail["loc"] if not isinstance(part, int)]
    key = ".".join(parts)
    if detail["type"] == "extra_forbidden":

        def likeness(other: str) -> float:
            whole = difflib.SequenceMatcher(None, key, other).ratio()
            return whole + difflib.SequenceMatcher(None, parts[-1], other.rpartition(".")[2]).ratio()

        return key, f"unknown key; the nearest is {max(known, key=likeness)}"
    if detail["type"] == "missing":
        required = [name for name, field in known.items() if name.startswith(f"{key}.") and field.is_required()]
        return (required[0] if required else key), "this key is required"
    while parts and ".".join(parts) not in known:
        parts.pop()
    if detail["type"] == "value_error":
        return ".".join(parts), detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "model_type":
        return ".".join(parts), f"should be a section of `key: value` lines (got {detail['input']!r:.60})"
    return ".".join(parts), f"{detail['msg'].removeprefix('Input ')} (got {detail['input']!r:.60})"


def parse_yaml(text: bytes | str, origin: str) -> Any:
    try:
        _check_size(text, origin)
        node = yaml.compose(text, yaml.SafeLoader)
        if node is not None:
            _check_nodes(node, origin)
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML in UTF-8 or UTF-16: {str(error).splitlines()[0]}.") from None


def _check_size(text: bytes | str, origin: str) -> None:
    """Runs on the event stream, since building the nodes recurses."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise UserError(f"{origin} is nested more than {MAX_NESTING} levels deep, the limit for a config.")


def _check_nodes(root: yaml.Node, origin: str) -> None:
    pending = [root]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if str(key.value) in seen:
                    raise UserError(f"{origin} line {key.start_mark.line + 1} sets `{key.value}` again; keep one.")
                seen.add(str(key.value))
                pending.append(value)
    raise UserError(f"{origin} expands to more than {MAX_VALUES:,} values, the limit for a config.")
