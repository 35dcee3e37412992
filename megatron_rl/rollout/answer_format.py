"""This module asks for `\\boxed{}` in a system prompt, where the `math` reward is used and nothing names a format."""

import re
from collections.abc import Iterable
from dataclasses import replace

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config.data_sets import SetConfig
from megatron_rl.data import TaskSet
from megatron_rl.data.rows import message_text
from megatron_rl.records import Task
from model_bridges.errors import UserError

BOXED_PROMPT = r"Reason step by step, and give the final answer in \boxed{}."
SAMPLED_ROWS = 128
_MARKER = re.compile(r"\\?boxed|\\fbox|<answer>|####|\banswer\*{0,2} ?[:\uff1a]|\banswer is\b", re.IGNORECASE)
"""Matches a prompt that names one of the forms which `math` reads."""


def needs_boxed_prompt(config: SetConfig, splits: Iterable[TaskSet], renderer: Renderer) -> bool:
    """Return whether a data set should get `BOXED_PROMPT` as its system prompt."""
    if "system_prompt" in config.data.model_fields_set or config.data.rendered_prompts:
        return False
    if not any(reward.name in ("math", "retool") for reward in config.rewards):
        return False
    if not config.env.prompt_is_the_task:
        # An agent or a user's environment builds its own messages, and may add a system message itself.
        return False
    for tasks in splits:
        stride = max(1, len(tasks) // SAMPLED_ROWS)
        sample = tasks[::stride]
        unguided = [task for task in sample if not _names_a_format(task)]
        if 2 * len(unguided) >= len(sample):
            return _accepts_a_system_message(renderer, unguided[0])
    return False


def _names_a_format(task: Task) -> bool:
    """Return whether a task says how to answer. Its own system message counts, since that takes the place of ours."""
    return any(message["role"] == "system" or _MARKER.search(message_text(message)) for message in task.messages)


def _accepts_a_system_message(renderer: Renderer, task: Task) -> bool:
    messages = [{"role": "system", "content": BOXED_PROMPT}, {"role": "user", "content": "?"}]
    try:
        renderer.prompt(replace(task, messages=messages, tools=[]))
    except UserError:
        return False
    return True
