"""This module keeps a run's record true: it writes config.yaml, and says what differs when the run is started again."""

import contextlib
import logging
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import yaml

from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from megatron_rl.config.secrets import HIDDEN, without_secrets
from megatron_rl.planning.choices import MEMORY_KEYS
from megatron_rl.run.earlier_files import replace_keeping
from megatron_rl.utils.version import __version__
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint

PACKAGES = ("torch", "megatron-core", "transformers", "vllm", "fla-core", "triton")
REFERENCE = "reference"
logger = logging.getLogger(__name__)


def write_config(config: Config) -> None:
    """Write the run's config.yaml, with the versions of its libraries. An earlier one is kept beside it."""
    versions = {"megatron-rl": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    text = yaml.safe_dump(config.model_dump(mode="json") | {"versions": versions}, sort_keys=False)
    replace_keeping(config.output_dir / "config.yaml", text.encode())


def changes(config: Config, before: Progress, fingerprints: Mapping[str, str]) -> str:
    """Return a line for each key that differs from the run's config.yaml, and for each source with other contents."""
    try:
        earlier = load_config(config.output_dir / "config.yaml")
    except UserError as error:
        return f"\n  It cannot be compared with the run's own. {error}"
    old, old_shown = _values_by_key(earlier)
    new, new_shown = _values_by_key(config)
    # Earlier releases recorded fixed defaults for these keys, and no value of theirs changes the policy's gradient.
    automatic = {key for key in (*MEMORY_KEYS, "train.mtp_weight") if new[key] == "auto"}
    changed = [key for key in old | new if old.get(key) != new.get(key) and key not in automatic]
    lines = [f"{key}: {old_shown.get(key)} -> {new_shown.get(key)}" for key in changed]
    for name, now in fingerprints.items():
        if name != REFERENCE and before.fingerprints.get(name, now) != now:
            lines.append(f"the contents of {name}: {before.fingerprints[name]} -> {now}")
    return "".join(f"\n  {line}" for line in lines)


def _values_by_key(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a config's values by their dotted keys: as they are, and as they may be shown."""
    values = config.model_dump(mode="json", exclude={"output_dir"})
    real = dict(_flat(values))
    shown = dict.fromkeys(real, HIDDEN) | dict(_flat(without_secrets(values)))
    return real, shown


def weights_fingerprint(model: HFCheckpoint) -> str:
    """Return a checksum of all the tensors that a frozen model computes with."""
    return model.fingerprint(model.shapes)


def check_reference(config: Config, before: Progress, fingerprint: str) -> None:
    """Refuse a KL reference with other weights than before. No checkpoint holds it, so a resume reads it again."""
    key = "reference.path" if config.reference.path else "model.path"
    path = config.reference.path or config.model.path
    if before.fingerprints.get(REFERENCE, fingerprint) != fingerprint:
        raise UserError(
            f"{key}, {path}, has other weights than this run's KL reference, which came from "
            f"{before.reference_path or before.model_path}. Name that model again. To go on with a new reference, "
            f"name it as {key} for a run in another output_dir."
        )
    if REFERENCE not in before.fingerprints and before.model_path != path:
        logger.warning("The KL reference is now %s, and the run began with %s.", path, before.model_path)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
