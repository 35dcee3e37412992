"""This module decides which environment variables an engine's process inherits from a rank."""

import os
import re
import sys

LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
"""An engine that saw these would try to join the trainer's process group."""
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""torch reads the first that is set."""


def inherited_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    for name in variables.keys() & set(ALLOCATOR_VARIABLES):
        # Such memory suits neither vLLM's sleep nor its all-reduce.
        variables[name] = re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", variables[name])
    return variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
