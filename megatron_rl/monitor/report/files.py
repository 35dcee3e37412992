"""Read the files of a run's folder for a report, even while they are being written."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_rl.config.secrets import without_secrets
from megatron_rl.config.yaml_text import MAX_BYTES, parse_yaml
from megatron_rl.monitor.curves import Curves, curves_of, with_evaluations
from model_bridges.errors import UserError


class RunFiles:
    """A run's folder. Nothing outside it is read, and a damaged file is noted in `omissions` instead of raising."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Name a run's output_dir.")
        self.folder = folder.resolve()
        self.omissions: list[str] = []
        """Sentences for the page, which say what it leaves out."""

    def note_omission(self, message: str) -> None:
        """Have the page say that it leaves something out. Each message appears once."""
        if message not in self.omissions:
            self.omissions.append(message)

    def find(self, name: str) -> Path | None:
        """Return the path of a file in the run's folder, or None if there is no such file.

        People share the page, so a link or a `..` that leads outside the folder is not followed.
        """
        try:
            path = (self.folder / name).resolve()
            if not path.is_relative_to(self.folder):
                self.note_omission(f"{name:.200} lies outside the run's folder, and was not read.")
                return None
            return path if path.is_file() else None
        except (OSError, ValueError, RuntimeError):
            return None

    def read_jsonl(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield the objects of a JSONL file. A missing file has none."""
        path = self.find(name)
        if path is None:
            return
        with path.open("rb") as file:
            for line in file:
                if not line.strip():
                    continue
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError):
                    value = None
                if isinstance(value, dict):
                    yield value
                else:
                    self.note_omission(f"{name} has a damaged or unfinished line, which is left out.")

    def curves(self) -> tuple[Curves, int]:
        """Return all metrics, and the last finished step."""
        training = curves_of(self.read_jsonl("metrics.jsonl"))
        last_step = max(training.pop("step", {}), default=0)
        return with_evaluations(training, curves_of(self.read_jsonl("eval.jsonl"))), last_step

    def steps_in(self, folder: str) -> list[int]:
        """Return the N of each `step_N.jsonl` in a subfolder, in order."""
        matches = (re.fullmatch(r"step_(\d+)\.jsonl", path.name) for path in self.folder.glob(f"{folder}/step_*"))
        return sorted(int(match[1]) for match in matches if match)

    def config(self, *, show_options: bool) -> dict[str, Any]:
        """Return the run's config as the page may show it. Texts under `options` are hidden unless `show_options`."""
        return without_secrets(self.config_with_secrets(), show_options=show_options)

    def config_with_secrets(self) -> dict[str, Any]:
        """Return the content of config.yaml. It is not validated, since another release may have written it."""
        path = self.find("config.yaml")
        if path is None:
            return {}
        try:
            with path.open("rb") as file:
                values = parse_yaml(file.read(MAX_BYTES), "config.yaml")
        except UserError as error:
            self.note_omission(str(error))
            return {}
        return values if isinstance(values, dict) else {}


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Return a config's values as text, by dotted keys such as `optimizer.lr`."""
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten_config(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            flat[f"{prefix}{key}"] = value
        else:
            flat[f"{prefix}{key}"] = json.dumps(value, default=str)
    return flat
