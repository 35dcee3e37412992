"""Load a config from a YAML file and `section.key=value` overrides, and explain the mistakes in it."""

import difflib
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from megatron_rl.config import other_trainers
from megatron_rl.config.schema import Config
from megatron_rl.config.yaml_text import MAX_BYTES, MAX_NESTING, nesting_error, parse_yaml
from megatron_rl.utils import shipped
from model_bridges.errors import UserError

MAX_PROBLEMS = 12
"""The most problems that one error explains. Finding the nearest key takes milliseconds for each."""
_TEXT_TYPES = (str, Path, str | None, Path | None)

type Overrides = Sequence[str | Mapping[str, Any]]
"""Each override is `section.key=value`, or a mapping from keys to values.

A section in a mapping, as in `{"train": {"steps": 5}}`, changes only the keys that it has.
"""


def load_config(path: Path, overrides: Overrides = ()) -> Config:
    """Read the YAML file at `path`, apply `overrides` and validate the result."""
    try:
        with shipped.locate(path).open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a config. Is it a data file?")

    text_keys = {key for key, field in keys(Config) if field.annotation in _TEXT_TYPES}
    values = parse_yaml(text, str(path), text_keys)
    if values is None:
        values = {}
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines, such as `output_dir: runs/test`.")
    # The config.yaml in a run's folder also records the package versions, and must still load as a config.
    values.pop("versions", None)
    return validate(Config, values, overrides, str(path))


def validate[T: BaseModel](schema: type[T], values: dict[str, Any], overrides: Overrides, origin: str) -> T:
    """Apply `overrides` to `values` and return them as a `schema`. Errors name `origin`, which is usually the file."""
    # A section whose keys are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None or key not in schema.model_fields}

    # A file may write `optimizer.lr: 1e-5` at its top level.
    dotted_keys = [key for key in values if "." in str(key) and str(key).partition(".")[0] in schema.model_fields]
    for key in dotted_keys:
        value = values.pop(key)
        _set_key(values, key, value, file=origin)

    for override in overrides:
        if isinstance(override, str):
            key, value = _parse_override(schema, override)
            _set_key(values, key, value)
        else:
            for key, value in _flatten_sections(schema, override):
                _set_key(values, key, value)

    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{origin}: {_explain_all(schema, error)}") from None


def keys(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key of `schema` with its pydantic field. A section is yielded before its keys."""
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        # A section may be the field's type, or an argument of it, as in `list[RewardConfig]`.
        for annotation in (field.annotation, *typing.get_args(field.annotation)):
            if is_section(annotation):
                yield from keys(annotation, f"{prefix}{name}.")


def is_section(annotation: Any) -> TypeGuard[type[BaseModel]]:
    """Return whether a field of this type is a section, which has keys, and not a single value."""
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _parse_override(schema: type[BaseModel], override: str) -> tuple[str, Any]:
    """Return the key and the value of `section.key=value`."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"Cannot read the override {override!r}: write it as section.key=value.")
    field = dict(keys(schema)).get(key)
    is_text = field is not None and field.annotation in _TEXT_TYPES
    if is_text and text != "null":
        # YAML would read `Answer: 4` as a mapping and `007` as a number.
        return key, text
    return key, parse_yaml(text, f"The override {key}")


def _flatten_sections(
    schema: type[BaseModel], values: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield dotted keys and their values. A dict that is not a section, such as `env.options`, stays one value."""
    fields = dict(keys(schema))
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in fields and is_section(fields[key].annotation) and isinstance(value, dict):
            yield from _flatten_sections(schema, value, f"{key}.")
        else:
            yield key, value


def _set_key(values: dict[str, Any], key: str, value: Any, *, file: str | None = None) -> None:
    """Set a dotted key in nested dicts. A key that comes from a `file` must not be set already."""
    *section_names, name = key.split(".")
    if len(section_names) > MAX_NESTING:
        raise nesting_error(f"{key:.60}")
    section = values
    for section_name in section_names:
        child = section.get(section_name)
        if not isinstance(child, dict | None):
            raise UserError(f"Cannot set {key}: `{section_name}` is a value, not a section.")
        # Copy the section, because a YAML alias may share it with another key.
        section[section_name] = dict(child or {})
        section = section[section_name]
    if file and name in section:
        raise UserError(f"{file} sets `{key}` twice. Remove one of the two.")
    section[name] = value


def _explain_all(schema: type[BaseModel], error: ValidationError) -> str:
    """Return one line for each key that is wrong."""
    problems: dict[str, str] = {}
    for detail in error.errors()[:MAX_PROBLEMS]:
        key, problem = _explain(schema, detail)
        if key in problems:
            # A key that takes several types has an error for each of them.
            problems[key] += f", or {problem.removeprefix('should be ')}"
        else:
            problems[key] = problem

    lines = [f"{key}: {problem}" if key else problem for key, problem in problems.items()]
    unexplained = error.error_count() - MAX_PROBLEMS
    if unexplained > 0:
        lines.append(f"and {unexplained:,} more")
    return "\n  ".join(lines)


def _explain(schema: type[BaseModel], detail: ErrorDetails) -> tuple[str, str]:
    """Return the dotted key that one of pydantic's errors is about, and what is wrong with it."""
    fields = dict(keys(schema))
    parts = [str(part) for part in detail["loc"] if not isinstance(part, int)]
    key = ".".join(parts)
    if detail["type"] == "extra_forbidden":
        advice = other_trainers.advice_for(parts[-1])
        if advice:
            return key, f"unknown key; {advice}"
        nearest = max(_keys_to_suggest(parts, list(fields)), key=lambda known_key: _similarity(parts, known_key))
        return key, f"unknown key; the nearest is {nearest}"
    if detail["type"] == "missing":
        # For a missing section, name the key that it needs: `model.path`, not `model`.
        required = (name for name, field in fields.items() if name.startswith(f"{key}.") and field.is_required())
        return next(required, key), "this key is required"

    # The location may go on past the key, into a dict or with the name of a union's member.
    while parts and ".".join(parts) not in fields:
        parts.pop()
    key = ".".join(parts)
    if detail["type"] == "value_error":
        return key, detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "model_type":
        problem = "should be a section of `key: value` lines"
    else:
        problem = detail["msg"].removeprefix("Input ")
    return key, f"{problem} (got {detail['input']!r:.60})"


def _keys_to_suggest(unknown_parts: Sequence[str], known_keys: Sequence[str]) -> Sequence[str]:
    """Return the keys that an unknown one may mean. A name such as `lr` means the policy's, unless it says `critic`."""
    if difflib.get_close_matches("critic", unknown_parts):
        return known_keys
    other_names = {key.rpartition(".")[2] for key in known_keys if not key.startswith("critic.")}
    repeated = {f"critic.{name}" for name in other_names}
    return [key for key in known_keys if key not in repeated]


def _similarity(unknown_parts: Sequence[str], known_key: str) -> float:
    """Return how alike two keys are, from 0 to 2.

    The last part also counts by itself, so that a key in the wrong section is found: `train.lr` suggests
    `optimizer.lr`. A long key is cut, because the comparison takes quadratic time.
    """
    whole_key = difflib.SequenceMatcher(None, ".".join(unknown_parts)[:100], known_key)
    last_part = difflib.SequenceMatcher(None, unknown_parts[-1][:100], known_key.rpartition(".")[2])
    return whole_key.ratio() + last_part.ratio()
