"""The config and the input files that megatron-rl gets for a workload. All else keeps the defaults that a user gets."""

import json
import random
from pathlib import Path

from benchmarks.workload import Setting
from megatron_rl.config import Config
from megatron_rl.config.loading import validate

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }} "
    "{% if message.role == 'assistant' %}<end> {% endif %}{% endfor %}"
)
"""A template for the commands that need one. It adds only the end token, so that a prompt keeps its length."""


async def coin(response: str) -> float:
    """Return a random reward."""
    return random.random()


def make_config(setting: Setting, *overrides: str) -> Config:
    """Return the config for the workload. The command line's overrides win over `overrides`."""
    workload = setting.workload
    values = {
        "model": {"path": str(setting.folder), "lora_rank": workload.lora_rank},
        "data": {"train": "unused"},
        "rewards": [f"{__name__}:coin"],
        "rollout": {
            "engine": "vllm",
            "prompts_per_step": workload.prompts,
            "group_size": workload.group,
            "max_new_tokens": workload.new_tokens,
            "ignore_eos": True,
            "vllm": setting.vllm,
        },
        "eval": {"every": 0},
        "output_dir": setting.folder / "run",
    }
    return validate(Config, values, [*overrides, *setting.overrides], "benchmark")


def write_prompts(path: Path, prompts: list[str]) -> Path:
    """Write a data set of prompts, and return its path."""
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def with_template(setting: Setting) -> str:
    """Write `CHAT_TEMPLATE` to a file, and return the override that uses it."""
    path = setting.folder / "template.jinja"
    path.write_text(CHAT_TEMPLATE)
    return f"data.chat_template={path}"
