"""The built-in environments and tools, by their names in the config."""

from collections.abc import Callable
from typing import Any

from megatron_rl.envs.builtin.agent import Agent
from megatron_rl.envs.builtin.basic import single_turn
from megatron_rl.envs.builtin.code import code_agent, code_interpreter
from megatron_rl.envs.builtin.openenv import OpenEnv
from megatron_rl.envs.builtin.tool_use import ToolUse
from megatron_rl.envs.builtin.verifiers import Verifiers
from megatron_rl.envs.builtin.vision import double_check, zoom

AGENTS: dict[str, Callable[..., Any]] = {"agent": Agent, "verifiers": Verifiers, "openenv": OpenEnv}
"""The environments that drive an external program or server, which may crash."""
WITH_REWARDS = ("verifiers", "openenv")
"""The built-in environments that give rewards themselves, and so need no entry in `rewards`."""
ENVIRONMENTS: dict[str, Callable[..., Any]] = {
    "single_turn": single_turn,
    "double_check": double_check,
    "tool_use": ToolUse,
    "code_agent": code_agent,
    **AGENTS,
}
ENVIRONMENT_CLASSES = ("tool_use", *AGENTS)
"""Each of these is a class, built from the `env` and `data` sections. Its instance is the environment function."""
TOOLS: dict[str, Callable[..., Any]] = {"code_interpreter": code_interpreter, "zoom": zoom}
