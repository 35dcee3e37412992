"""These environments and tools ship with the package."""

from collections.abc import Callable
from typing import Any

from megatron_rl.envs.builtin.code import code_agent, code_interpreter
from megatron_rl.envs.builtin.turns import single_turn, tool_use
from megatron_rl.envs.builtin.vision import double_check, zoom

ENVIRONMENTS: dict[str, Callable[..., Any]] = {
    "single_turn": single_turn,
    "double_check": double_check,
    "tool_use": tool_use,
    "code_agent": code_agent,
}
TOOLS: dict[str, Callable[..., Any]] = {"code_interpreter": code_interpreter, "zoom": zoom}
