"""The `submit` command, which fills in launch/train.sbatch for one run and submits it to Slurm."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_rl.cli import preflight
from megatron_rl.config import Config, EnvConfig, RolloutConfig
from megatron_rl.run.command_configs import for_command
from megatron_rl.run.defaults import Command
from megatron_rl.run.earlier_files import replace_keeping
from model_bridges.errors import UserError

TEMPLATE = Path(__file__).parents[1] / "launch" / "train.sbatch"
_DIRECTIVE = re.compile(r"#SBATCH --([\w-]+)")
"""A line that sets one of sbatch's options, such as `#SBATCH --mem=0`. The group is the option's name."""
_FIRST_COMMAND = "set -euo pipefail"
"""The template's first command. Slurm ignores directives after it."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A Slurm job that runs one of our commands."""

    output_dir: Path
    nodes: int
    gpus_per_node: int
    command: Command | Literal["doctor"]
    container: str | None
    options: Sequence[str]
    """The user's options for sbatch, each as `name=value` or as a name alone."""
    rollout_nodes: int = 0
    """How many of the nodes run rollout servers."""

    def render(self, arguments: Sequence[str]) -> str:
        """Return the job's script. `arguments` are the config file and its overrides."""
        if self.rollout_nodes and (self.rollout_nodes >= self.nodes or self.command != "train"):
            raise UserError("--rollout-nodes is for `train`, and is part of --nodes: leave at least one to train on.")
        options = self._sbatch_options()
        template = [line for line in TEMPLATE.read_text().splitlines() if _option_name(line) not in options]
        start = template.index(_FIRST_COMMAND)

        variables = {"CONTAINER": self.container} if self.container else {"PYTHON": sys.executable}
        variables["COMMAND"] = self.command
        variables["ROLLOUT_NODES"] = str(self.rollout_nodes)

        lines = template[:start]
        lines += [_directive(name, value) for name, value in options.items() if value is not None]
        lines.append(_FIRST_COMMAND)
        lines.append(f"cd {shlex.quote(str(Path.cwd()))}")
        lines += [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        lines.append(f"set -- {shlex.join(arguments)}")
        lines += template[start + 1 :]
        return "\n".join(lines) + "\n"

    def check(self, config: Config, *, gpu_gib: float | None, download: bool) -> None:
        """Refuse a job that cannot work. With `download`, also fetch its models and data from the hub."""
        # The user's options for sbatch may override the counts. `nodes` may even be a range, such as `2-4`.
        options = self._sbatch_options()
        tasks_option = options["ntasks-per-node"] or "1"
        if not tasks_option.isdecimal():
            raise UserError(f"--sbatch ntasks-per-node must be a whole number, not `{tasks_option}`.")
        ranks_per_node = int(tasks_option)
        nodes_option = str(options["nodes"])
        nodes = int(nodes_option) if nodes_option.isdecimal() else self.nodes
        ranks = (nodes - self.rollout_nodes) * ranks_per_node
        preflight.check_ranks(config, ranks)
        if self.container:
            return  # A container has paths and caches that cannot be seen from here.

        command: Command = "train" if self.command == "doctor" else self.command
        if command != "train":
            # These commands use no engine, environment or reward, so those must not fail a check or take memory.
            unused = {"rollout": RolloutConfig(engine="replay"), "env": EnvConfig(), "rewards": []}
            config = for_command(config, command).model_copy(update=unused)
        preflight.check_files(config, download=download)
        preflight.check_models(
            config,
            command=command,
            ranks=ranks,
            ranks_per_node=ranks_per_node,
            gpu_gib=gpu_gib,
            download=download,
        )

    def submit(self, script: str) -> str:
        """Save `script` as `output_dir/job.sbatch`, submit it, and return what sbatch prints."""
        if shutil.which("sbatch") is None:
            raise UserError("sbatch is not on the PATH. Run this on a Slurm login node, or add --dry-run.")
        path = self.output_dir / "job.sbatch"
        try:
            (self.output_dir / "logs").mkdir(parents=True, exist_ok=True)
            # This writes a private file, since the overrides in the script may hold a secret.
            replace_keeping(path, script.encode())
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.output_dir}: {error.strerror}. Name another.") from None
        result = subprocess.run(["sbatch"], input=script, capture_output=True, text=True)
        if result.returncode:
            raise UserError(f"Slurm refused {path}: {result.stderr.strip()}")
        return result.stdout.strip()

    def _sbatch_options(self) -> dict[str, str | None]:
        """Return the options that replace the template's, by name. A value of None only removes the template's."""
        user_options = {}
        for option in self.options:
            name, _, value = option.removeprefix("--").partition("=")
            user_options[name] = value
        if re.fullmatch(r"(SIG)?USR1(@\d+)?", user_options.get("signal", "")):
            # As in the template, `B:` sends the time limit's warning to the script alone, and not to the ranks.
            user_options["signal"] = f"B:{user_options['signal']}"

        options: dict[str, str | None] = {}
        if "mem-per-cpu" in user_options or "mem-per-gpu" in user_options:
            options["mem"] = None  # Slurm takes only one kind of memory limit.
        # In a log's name, Slurm expands `%j` to the job's id and `%%` to a percent sign.
        log_folder = str(self.output_dir.absolute()).replace("%", "%%")
        options |= {
            "nodes": str(self.nodes),
            "ntasks-per-node": str(self.gpus_per_node or 1),
            "gpus-per-node": str(self.gpus_per_node) if self.gpus_per_node else None,
            "output": f"{log_folder}/logs/slurm_%j.log",
        }
        options.update(user_options)
        return options


def _option_name(line: str) -> str | None:
    """Return the name of the option that a line of the script sets, or None if it is not a directive."""
    match = _DIRECTIVE.match(line)
    return match[1] if match else None


def _directive(name: str, value: str) -> str:
    """Return the `#SBATCH` line for an option, with the value in quotes if it needs them."""
    if not re.fullmatch(r"[a-z][a-z-]*", name) or re.search(r"[\n\r\\]", value):
        raise UserError(f"Slurm cannot take the option {name}={value!r}. Leave out line breaks and backslashes.")
    if not value:
        return f"#SBATCH --{name}"
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return f"#SBATCH --{name}={value}"
    escaped = value.replace('"', '\\"')
    return f'#SBATCH --{name}="{escaped}"'
