"""Write an export's model card. It replaces the source model's card, which describes other weights and scores."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import yaml
from huggingface_hub import metadata_load

from megatron_rl.checkpoint.manifest import Manifest, Training
from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from model_bridges.errors import UserError
from model_bridges.hf.hub import is_hub_id

NAME = "README.md"
_LICENSE_KEYS = ("license", "license_name", "license_link")


def describe_training(config: Config, command: str, earlier: Training | None = None) -> Training:
    """Describe a run for its card. `earlier` is the description from before a resume, whose data stays listed."""
    sources = [data_set.data.train for data_set in config.data_sets if data_set.data.train]
    if config.rollout.engine == "replay" and command == "train":
        sources = [str(config.rollout.replay_path)]
    data_names = list(earlier.data) if earlier else []
    data_names += [_public_name(source) for source in sources]
    return Training(
        base=_public_name(config.model.path),
        data=list(dict.fromkeys(data_names)),
        method=_method(config, command),
        template_arguments=config.data.template_variables,
    )


def training_in_run_folder(run: Path) -> Training | None:
    """Describe a run from its config.yaml, if it has one. This is for older checkpoints, which lack a description."""
    try:
        config = load_config(run / "config.yaml")
        command = (run / ".command").read_text()
        return describe_training(config, command)
    except (UserError, OSError):
        return None


def write_card(folder: Path, manifest: Manifest, *, source: Path, adapter_code: str | None = None) -> None:
    """Write the card into `folder`.

    `source` is the folder with the source model's card. For an adapter's export, `adapter_code` is the code to load it.
    """
    is_adapter = adapter_code is not None
    metadata = {"library_name": "peft" if is_adapter else "transformers"} | _license_metadata(source)
    title = "Trained with megatron-rl" if manifest.progress.step else "Converted with megatron-rl"
    lines = ["---", yaml.safe_dump(metadata).strip(), "---", "", f"# {title}", ""]
    lines += [f"- {name}: {value}" for name, value in _facts(manifest, is_adapter=is_adapter).items()]
    if adapter_code is not None:
        lines += ["", "```python", adapter_code, "```"]
    (folder / NAME).write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")


def _facts(manifest: Manifest, *, is_adapter: bool) -> dict[str, str]:
    """Return the items of the card's list, as Markdown by their titles."""
    progress = manifest.progress
    training = progress.training
    facts = {}
    if training:
        facts["Base model"] = _inline_code(training.base)
        facts["Data"] = ", ".join(_inline_code(name) for name in training.data)
        facts["Method"] = training.method
    else:
        facts["Base model"] = _inline_code(_public_name(progress.model_path or "not recorded"))
    if manifest.lora:
        form = "as an adapter" if is_adapter else "merged into the weights"
        facts["LoRA"] = f"rank {manifest.lora.rank}, alpha {manifest.lora.alpha:g}, {form}"
        if manifest.lora.targets:
            facts["LoRA targets"] = _inline_code(", ".join(manifest.lora.targets))
    if progress.adapter_path:
        facts["Continued from the adapter"] = _inline_code(_public_name(progress.adapter_path))
    facts["Steps"] = str(progress.step)
    if training and training.template_arguments:
        facts["Give the chat template these arguments"] = _inline_code(json.dumps(training.template_arguments))
    return facts


def _method(config: Config, command: str) -> str:
    if command == "sft":
        return "supervised fine-tuning"
    if command == "reward-model":
        return "reward modeling on preference pairs (Bradley-Terry loss)"
    if command == "dpo":
        loss = config.preference.loss.rpartition(":")[2]
        return f"preference optimization (loss {_inline_code(loss)}, beta {config.preference.beta:g})"
    algorithm = config.algorithm
    # A user's function is named without its file, whose path may be private.
    advantage = algorithm.advantage.rpartition(":")[2]
    loss = algorithm.loss.rpartition(":")[2]
    kind = "reinforcement learning with a teacher" if algorithm.teacher_coef else "reinforcement learning"
    preset = str(algorithm.preset)
    return f"{kind} (preset {_inline_code(preset)}, advantage {_inline_code(advantage)}, loss {_inline_code(loss)})"


def _public_name(source: str) -> str:
    """Shorten a path or a URL to its last part, since cards get published. A hub id stays whole."""
    if "://" in source:
        return PurePosixPath(urlsplit(source).path).name
    return source if is_hub_id(source) else Path(source).absolute().name


def _inline_code(text: str) -> str:
    """Quote a user's text as Markdown code on one line."""
    return "`" + re.sub(r"[`\s]+", " ", text) + "`"


def _license_metadata(source: Path) -> dict[str, Any]:
    """Return the license that the source's card states, which a model made from it has to keep."""
    try:
        metadata = metadata_load(source / NAME) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return {key: metadata[key] for key in _LICENSE_KEYS if isinstance(metadata.get(key), str)}
