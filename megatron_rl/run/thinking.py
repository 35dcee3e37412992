"""This module tells from a model's chat template whether the model reasons before it answers."""

from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from megatron_rl.chat.replies import END_THINK, THINK
from megatron_rl.chat.template_files import read_template, stored_template
from megatron_rl.config import DataConfig


def is_thinking(folder: Path, data: DataConfig) -> bool:
    """Return whether the model in `folder` thinks under the settings in `data`. Its tokenizer is not loaded."""
    template = read_template(data.chat_template) if data.chat_template else stored_template(folder)
    if not template:
        return False
    variables = data.template_variables
    prompt = _prompt(template, variables)
    if prompt.endswith(THINK):
        return True
    # Qwen3's template leaves it to the model to open the reasoning, and closes an empty one to turn thinking off.
    without_thinking = _prompt(template, variables | {"enable_thinking": False})
    return without_thinking.endswith(END_THINK) and not prompt.endswith(END_THINK)


def _prompt(template: str, variables: dict[str, Any]) -> str:
    """Render a prompt for one question. If the template refuses, the renderer will report that with the row."""
    settings = {"bos_token": "", "eos_token": ""} | variables | {"add_generation_prompt": True}
    try:
        (text,), _ = render_jinja_template([[{"role": "user", "content": "?"}]], chat_template=template, **settings)
    except (jinja2.TemplateError, TypeError, ValueError):
        return ""
    return text.rstrip()
