#!/usr/bin/env python
"""Print docs/config.md, from the config's schema."""

import json
import typing

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from megatron_rl.config import Config
from megatron_rl.config.loading import MAX_BYTES, MAX_NESTING, keys

INTRODUCTION = f"""# Config

<!-- Made by `tools/config_reference.py > docs/config.md`. -->

A config is a YAML file of at most {MAX_BYTES >> 20} MiB and {MAX_NESTING} levels. Any key can be overridden after it on
the command line, as `section.key=value`. Only `model.path`, `output_dir` and a source of data are required. An unknown
key is an error that names the nearest one. A run's own `config.yaml` is a valid config.
"""


def reference() -> str:
    sections: dict[str, list[str]] = {}
    for key, field in keys(Config):
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            continue
        key = key.replace("data.mix.", "data.mix.NAME.")
        default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`"
        meaning = " ".join((field.description or "").split())
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(field.annotation))}."
        sections.setdefault(key.rpartition(".")[0] or "Top level", []).append(f"| `{key}` | {default} | {meaning} |")
    tables = [
        "\n".join([f"## {name}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
        for name, rows in sorted(sections.items(), key=lambda item: item[0] != "Top level")
    ]
    return "\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    print(reference(), end="")
