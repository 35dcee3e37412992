"""What users write against must stay, and the docs must describe it."""

import inspect
import re

import typer
from config_reference import reference
from support.ranks import ROOT

from megatron_rl import cli
from megatron_rl.config import Config
from megatron_rl.config_file import keys, load_config
from megatron_rl.envs import builtin_rewards, environment
from megatron_rl.envs.episode import Episode


def surface():
    names = {f"key {key}" for key, _ in keys(Config)}
    for name, command in typer.main.get_command(cli.app).commands.items():
        names |= {f"command {name}", *(f"flag {name} {o}" for p in command.params for o in p.opts if o[0] == "-")}
    names |= {f"reward {name}" for name in builtin_rewards.BUILTINS}
    names |= {f"environment {name}" for name in environment.BUILTINS}
    for name, member in vars(Episode).items():
        if not name.startswith("_"):
            arguments = list(inspect.signature(member).parameters)[1:] if callable(member) else []
            names |= {f"Episode.{name}", *(f"Episode.{name} {argument}" for argument in arguments)}
    return names


def test_the_surface_is_the_listed_one():
    """Lines may be added to the list, and never removed."""
    assert surface() == set((ROOT / "tests" / "public_surface.txt").read_text().splitlines())


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == reference()


def test_every_recipe_is_a_valid_config():
    assert all(load_config(path).output_dir.name for path in (ROOT / "configs").glob("*.yaml"))


def test_the_docs_name_only_files_that_exist():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text)), page
        named = re.findall(r"\b(?:configs|launch|tools|tests|examples)/[\w./]+\.(?:yaml|sh|py|json|txt)", text)
        assert all((ROOT / path).exists() for path in named), page


def test_model_bridges_never_imports_the_trainer():
    assert not [path for path in (ROOT / "model_bridges").rglob("*.py") if "megatron_rl" in path.read_text()]
