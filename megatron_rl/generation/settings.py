"""What must stay the same for `generate` to resume a file: the model, the rows, and how they are sampled and kept."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from megatron_rl.chat.template_files import read_template
from megatron_rl.config import Config
from megatron_rl.config.data_sets import SetConfig
from megatron_rl.config.secrets import without_secrets
from megatron_rl.generation.selection import Selection
from megatron_rl.rollout.collector import DataSet

_SAMPLING_KEYS = {"max_new_tokens", "temperature", "top_p", "top_k", "stop", "ignore_eos", "quantization"}
"""The keys of `rollout` that change the samples. The others say where and how fast they are drawn."""
_FREE_DATA_KEYS = {"train", "eval", "mix", "chat_template", "shuffle", "keep_solved", "keep_unsolved"}
"""Files are compared by their contents, so they may move. `generate` does not read the other keys."""
_MEDIA_LIMIT_KEYS = {"max_image_pixels", "max_video_bytes", "max_video_seconds"}
"""They only refuse a row, with an error that asks the user to raise them."""
_FREE_ENV_KEYS = {"max_seconds", "max_tool_seconds", "max_reward_seconds", "max_crashes", "pass_variables", "gateway"}
"""An error may ask the user to change one of these, and then to resume."""


def digest_settings(
    config: Config, selection: Selection, data_sets: Sequence[DataSet], *, weights: str, adapter: str | None
) -> dict[str, str]:
    """Return a digest of each setting, by its key or flag. `weights` and `adapter` are the model's fingerprints."""
    template = config.data.chat_template
    values: dict[str, Any] = {
        "--samples": selection.samples,
        "--keep": selection.keep,
        "--pass-rate": selection.pass_rate,
        "model.path": weights,
        "model.adapter": adapter,
        "model.dtype": config.model.dtype,
        "seed": config.seed,
        "data.chat_template": template and read_template(template),
        "data.mix": [data_set.name for data_set in data_sets],
    }
    values |= {f"rollout.{key}": getattr(config.rollout, key) for key in sorted(_SAMPLING_KEYS)}
    members = {member.name: member for member in config.data_sets}
    for data_set in data_sets:
        suffix = f" of the set {data_set.name}" if data_set.name else ""
        values[f"the rows of data.train{suffix}"] = data_set.tasks.fingerprint
        values |= {key + suffix: value for key, value in _settings_of_set(members[data_set.name]).items()}
    return {name: _digest(value) for name, value in values.items()}


def _settings_of_set(member: SetConfig) -> dict[str, Any]:
    data = member.data.model_dump(mode="json", exclude=_FREE_DATA_KEYS | _MEDIA_LIMIT_KEYS)
    # An unset system prompt may become the one for `math`, while `null` stays empty.
    data["system_prompt"] = (data["system_prompt"], "system_prompt" in member.data.model_fields_set)
    # A key for a judge or a tool may be replaced while the job is down.
    env = without_secrets(member.env.model_dump(mode="json", exclude=_FREE_ENV_KEYS), show_options=True)
    rewards = [reward.model_dump(mode="json", exclude={"workers"}) for reward in member.rewards]
    settings = {f"data.{key}": value for key, value in data.items()}
    settings |= {f"env.{key}": value for key, value in env.items()}
    settings["rewards"] = without_secrets(rewards, show_options=True)
    return settings


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
