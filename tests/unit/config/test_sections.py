"""Code below `run/` takes the sections that it reads, so that its signature says what it depends on."""

import ast
from pathlib import Path

import megatron_rl

WHOLE = {
    "monitor/monitor.py",  # It sends the whole config to wandb.
    "planning/planner.py",  # It proposes other configs, and each plan holds its own.
    "planning/memory_plan.py",
    "planning/choices.py",
    "planning/weight_offload.py",
    "planning/projection.py",  # A step's time depends on most sections.
    "planning/disk.py",  # These two describe a whole run.
    "checkpoint/card.py",
    "generation/settings.py",  # It records all that a resumed `generate` must keep.
}


def test_only_the_top_layers_take_the_whole_config():
    package = Path(megatron_rl.__file__).parent
    takers = set()
    for path in package.glob("*/**/*.py"):
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        if any(alias.name == "Config" for node in imports for alias in node.names):
            takers.add(path.relative_to(package).as_posix())
    assert {name for name in takers if not name.startswith(("cli/", "loops/", "run/", "config/"))} == WHOLE
