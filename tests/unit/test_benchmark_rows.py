"""The benchmark's rows do the work that their names promise."""

import itertools
import runpy

import benchmark
import pytest
import torch
import typer
from benchmarks import drawn_weights, models, results, small_card
from benchmarks.rows import ROWS
from benchmarks.workload import Setting
from support.models import shared
from support.ranks import ROOT

from megatron_rl.cli.plan import make_planner
from megatron_rl.config.loading import load_config
from model_bridges.hf.random_weights import RandomTensors

FIT_ROWS = {row.workload.recipe: row.workload for row in ROWS.values() if row.kind == "fit"}


def shapes(folder):
    return {name: spec.shape for name, spec in RandomTensors(folder, mtp=True).specs.items()}


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("one_gpu_*.yaml")), ids=lambda path: path.stem)
def test_a_fit_row_has_the_model_the_work_and_the_card_of_its_recipe(recipe, tmp_path):
    workload = FIT_ROWS[recipe.name]
    config = load_config(recipe)
    assert config.model.path == f"Qwen/Qwen3.5-{workload.size}"
    assert f"--gpu-memory {workload.card_gib}\n" in recipe.read_text()
    released = shared(f"qwen35/Qwen3.5-{workload.size}")
    models.write_config(tmp_path, workload.size)
    assert shapes(tmp_path) == shapes(released)

    _, config = make_planner(load_config(recipe, [f"model.path={released}"]), gpus=1, gpu_gib=workload.card_gib)
    rollout = config.rollout
    assert (rollout.prompts_per_step, rollout.group_size) == (workload.prompts, workload.group)
    responses = workload.prompts * workload.group
    for step in (1, 2):
        lengths = itertools.islice(small_card._lengths(workload), step * responses, (step + 1) * responses)
        assert sorted(lengths)[-2:] == [rollout.max_new_tokens] * 2


@pytest.mark.parametrize("name", ROWS)
def test_each_side_names_a_function_that_exists(name):
    for side in ROWS[name].sides.values():
        module, function = side.function.split(":")
        assert f"\ndef {function}(" in (ROOT / "tools" / "benchmarks" / f"{module}.py").read_text()


def test_another_peer_replaces_the_default_one_and_only_it_gets_its_environment(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").touch()
    options = {"megatron": False, "swift": None, "verl": tmp_path, "unsloth": None}
    setting = Setting(ROWS["step"].workload, tmp_path, repeats=1, vllm={}, overrides=[], profile=False)
    jobs = benchmark._jobs(ROWS["step"], setting, benchmark._other_peer("step", **options))
    assert {name: (job.function, job.setting.environment) for name, job in jobs.items()} == {
        "ours": ("our_steps:steps", None),
        "peers": ("verl_peer:steps", tmp_path),
    }
    for row in ("lora-4b", "lora-9b", "pass-2b"):
        with pytest.raises(typer.BadParameter, match="step rows without LoRA"):
            benchmark._other_peer(row, **options)


def test_weights_that_are_drawn_in_parts_are_whole_and_repeatable(tmp_path, monkeypatch):
    monkeypatch.setattr(drawn_weights, "DRAWN_AT_ONCE", 64 * 300)
    models.write_config(tmp_path, "tiny")
    tensors = drawn_weights.HostTensors(tmp_path)
    name = next(name for name in tensors.specs if "embed_tokens" in name)
    region = (range(1000), range(64))
    values = tensors.read(name, region)
    assert torch.equal(values, tensors.read(name, region))
    assert len(values.float().unique(dim=0)) == 1000
    assert values.float().std().item() == pytest.approx(0.02, rel=0.05)


def test_the_stages_example_pairs_answers_to_the_same_problem(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "stages.py"))

    def line(problem, reply, reward, **more):
        messages = [{"role": "user", "content": problem}, {"role": "assistant", "content": reply, **more}]
        return {"messages": messages, "reward": reward}

    lines = [line("a", "cut", 0, truncated=True), line("a", "wrong", 0), line("a", "right", 1)]
    lines += [line("b", "easy", 1), line("c", "hard", 0), line("c", "unscored", None)]
    example["write_rows"](tmp_path / "samples.jsonl", lines)
    correct, pairs = example["split_samples"](tmp_path / "samples.jsonl")
    assert [row["messages"][-1]["content"] for row in correct] == ["right", "easy"]
    assert [[pair[key][0]["content"] for key in ("prompt", "chosen", "rejected")] for pair in pairs] == [
        ["a", "right", "wrong"]
    ]


@pytest.mark.parametrize(("kind", "below"), [("packages", ""), ("environment", "lib/python3.12/site-packages")])
def test_a_peers_own_versions_are_recorded_and_not_ours(tmp_path, kind, below):
    info = tmp_path / below / "transformers-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: transformers\nVersion: 1.0\n")
    setting = Setting(ROWS["step"].workload, tmp_path, 1, {}, [], profile=False, **{kind: tmp_path})
    versions = results.peer_versions(setting)
    assert versions["transformers"] == "1.0"
    assert ("torch" in versions) == (kind == "packages"), "a folder of packages comes before ours, and a venv has none"
