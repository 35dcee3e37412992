"""The manual's commands. All are parsed, with their configs; those that fit on a CPU are run on the tiny model."""

import re
import shlex
import sys

import pytest
import typer
import yaml
from support.ranks import ROOT, cli, program

from megatron_rl.cli import commands
from megatron_rl.cli.from_verl.command import translate
from megatron_rl.config import Config
from megatron_rl.config.loading import keys, load_config, validate

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAUNCHER = re.compile(r"launch/\w+\.(sh|sbatch)")
MINIMAL = {"model": {"path": "m"}, "output_dir": "o", "data": {"train": "t"}}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shell_lines(page):
    """Each command's words, up to a redirection and with 1 for `N`. Commands in the running text count too."""
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    lines += re.findall(r"`(megatron-rl [a-z-]+ (?:configs|runs)/[^`]*)`", page.read_text())
    found = (shlex.split(re.split(r" [>&|]", re.sub(r"=N\b", "=1", line))[0], comments=True) for line in lines)
    return [words for words in found if words]


def our_arguments(words):
    """What reaches this program, however it is launched."""
    for index, word in enumerate(words):
        if word in ("megatron-rl", "megatron_rl", "launch/convert.sbatch"):
            return words[index + 1 :]
        if LAUNCHER.fullmatch(word) and words[index + 1 :]:
            return [next((w[8:] for w in words[:index] if w.startswith("COMMAND=")), "train"), *words[index + 1 :]]
    return None


OURS = {(page.name, *arguments) for page in PAGES for w in shell_lines(page) if (arguments := our_arguments(w))}


@pytest.mark.parametrize("line", sorted(OURS), ids=lambda line: " ".join(line)[:70])
def test_a_command_parses_and_its_config_is_valid(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    _, name, *arguments = line
    if name.startswith("--"):
        cli(name).succeeded()
        return
    given = typer.main.get_command(commands.app).commands[name].make_context(name, [*arguments]).params
    if "config" in given and str(given["config"]).startswith("configs/"):
        load_config(ROOT / given["config"], given["overrides"] or ())
    elif given.get("overrides"):
        validate(Config, MINIMAL, given["overrides"], name)
    elif name == "from-verl" and "=" in arguments[0]:
        assert "does not know" not in translate(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_targets_scripts_and_keys_that_a_page_names_exist(page):
    for words in shell_lines(page):
        if words[0] == "make":
            program("make", "--dry-run", *words[1:]).succeeded()
        assert all((ROOT / word).exists() for word in words if re.fullmatch(r"(tools|launch|tests)/[\w./]+", word))
    known = dict(keys(Config))
    for block in blocks(page, "yaml"):
        for section, values in yaml.safe_load(block).items():
            is_section = isinstance(values, dict) and section in known
            assert {section, *(f"{section}.{key}" for key in (values if is_section else ()))} <= known.keys()
    if page.name != "migrating-from-verl.md":  # It also names verl's keys.
        named = re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.[a-z_]+)(?:=[^`]*)?`", page.read_text())
        assert [
            key for key in named if key not in known and not key.endswith(("json", "jsonl", "yaml", "py", "sbatch"))
        ] == []


def test_the_manual_has_its_pages_and_shows_the_commands():
    pages = "quickstart data rewards environments algorithms rollouts scaling runs models migrating-from-verl"
    pages += " troubleshooting benchmarks architecture config"
    assert {f"{name}.md" for name in pages.split()} <= {page.name for page in PAGES}
    assert {line[1] for line in OURS} >= typer.main.get_command(commands.app).commands.keys()


@pytest.mark.parametrize(
    "line", sorted({line[1:] for line in OURS if line[1] in ("plan", "submit")}), ids=lambda line: " ".join(line)[:70]
)
def test_plan_and_submit_run(line):
    config = ROOT / (line[1] if line[1].startswith("configs/") else "configs/quickstart.yaml")
    if line[0] == "plan":  # Without asking the hub for the model's shapes.
        assert "GiB" in cli("plan", config, *line[2:], "model.path=builtin:tiny").succeeded().output
    else:
        script = cli("submit", config, *line[2:], "--dry-run").succeeded().output
        program("bash", "-n", "-c", script).succeeded()
        assert "#SBATCH --nodes=" in script


@pytest.mark.slow
def test_a_run_goes_through_the_manual(tmp_path):
    """The commands that name the README's run, as they are written, with the tiny model in its recipe's place."""
    recipe = yaml.safe_load((ROOT / "configs" / "quickstart.yaml").read_text())
    recipe |= {"output_dir": "runs/gsm8k_2b", "train": {"steps": 100}, "eval": {"every": 0, "max_prompts": 2}}
    recipe["rollout"] |= {"prompts_per_step": 1, "group_size": 2, "max_new_tokens": 1}
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "gsm8k_2b.yaml").write_text(yaml.safe_dump(recipe))
    lines = {line[1:] for line in OURS if "gsm8k_2b" in " ".join(line) and line[1] in ("export", "eval", "report")}
    assert ("README.md", "train", "configs/gsm8k_2b.yaml") in OURS
    assert {line[0] for line in lines} == {"export", "eval", "report"}
    # An endpoint needs a server, which its own tests set up.
    lines = {line for line in lines if "@http" not in " ".join(line)}
    for line in [("train", "configs/gsm8k_2b.yaml"), *sorted(lines)]:
        words = [word.replace("Qwen/Qwen3.5-2B", "builtin:tiny") for word in line]
        program("env", "-C", tmp_path, sys.executable, "-m", "megatron_rl", *words).succeeded()
    assert (tmp_path / "runs" / "gsm8k_2b" / "report.html").exists()
