"""Models and data from a hub: what is downloaded, by which rank, and what happens without a network."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from support import out_of_memory, runs
from support.hub import serving, use_the_local_hub
from support.ranks import cli, write_lines

from megatron_rl.run import early_checks, tiny

SUBSETS = """---
configs:
- {config_name: hard, data_files: [{split: train, path: hard.jsonl}]}
- {config_name: easy, default: true, data_files: [{split: train, path: easy.jsonl}]}
---
"""
BOTH_SUBSETS = "data.train=org/sums", "data.eval=org/sums:hard:train"


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    owner = root / "org"
    (owner / "model").mkdir(parents=True)
    tiny.write_tiny_model(owner / "model", seed=0)
    config = json.loads((owner / "model" / "config.json").read_text())
    changes = {
        "awq": {"quantization_config": {"quant_method": "awq"}},
        "narrow": {"vocab_size": 8},
        "gemma": {"model_type": "gemma3"},
    }
    for name, change in changes.items():
        shutil.copytree(owner / "model", owner / name)
        (owner / name / "config.json").write_text(json.dumps(config | change))

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    classifier = transformers.LlamaForSequenceClassification(
        transformers.LlamaConfig(vocab_size=config["vocab_size"], num_labels=1, **sizes)
    )
    for name in ("judge", "old_judge"):
        classifier.save_pretrained(owner / name)
        tiny.write_tokenizer(owner / name, [], tiny.TEMPLATE)
        torch.save(classifier.state_dict(), owner / name / "pytorch_model.bin")
    (owner / "old_judge" / "model.safetensors").unlink()

    (owner / "sums").mkdir()
    (owner / "sums" / "README.md").write_text(SUBSETS)
    for subset, count in {"easy": 7, "hard": 3}.items():
        rows = [{"prompt": f"{count}{number}", "answer": str(number)} for number in range(count)]
        write_lines(owner / "sums" / f"{subset}.jsonl", rows)
    return root


@pytest.fixture
def hub(repositories, tmp_path):
    with serving(repositories, tmp_path / "cache") as hub:
        yield hub


def run(hub, tmp_path, command, *settings, **options):
    small = "train.steps=1", "rollout.prompts_per_step=2", "rollout.group_size=2", f"output_dir={tmp_path / 'run'}"
    return cli(command, runs.QUICKSTART, *small, *settings, **(hub.options | options))


def submit(hub, tmp_path, *settings):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text("#!/bin/sh\n")
    sbatch.chmod(0o755)
    return run(hub, tmp_path, "submit", *settings, env=hub.options["env"] | {"PATH": str(tmp_path)})


def on_a_small_gpu(gib):
    use_the_local_hub()
    early_checks.device_bytes = lambda: gib * 2**30
    out_of_memory.pretend_hardware(gib * 2**30)


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("train", "model.path=org/awq"),
        ("train", "model.path=org/model teacher.path=org/awq algorithm.preset=distill"),
        ("train", "model.path=org/model reference.path=org/awq algorithm.kl_coef=0.1"),
        ("sft", "model.path=org/awq"),
        ("eval", "model.path=org/awq"),
        ("serve", "model.path=org/awq"),
        ("serve", "--teacher teacher.path=org/awq teacher.engine=remote algorithm.preset=distill"),
        ("submit", "model.path=org/model teacher.path=org/awq algorithm.preset=distill"),
    ],
)
def test_a_quantized_model_is_refused_before_any_weights_are_downloaded(hub, tmp_path, command, settings):
    run(hub, tmp_path, command, *settings.split()).refused("org--awq", "config.json")
    assert not hub.downloads(".safetensors")


def test_another_family_is_refused_before_the_download_with_the_models_that_work(hub, tmp_path):
    run(hub, tmp_path, "train", "model.path=org/gemma").refused("gemma3", "Qwen3.8", "qwen3_moe")
    assert not hub.downloads(".safetensors")


def test_verify_and_import_read_the_config_first(hub, tmp_path):
    cli("verify", "org/awq", **hub.options).refused("org--awq", "config.json")
    cli("verify", "org/model", "parallel.tp=2", **hub.options).refused("parallel.tp")
    cli("import", "org/awq", tmp_path / "out", **hub.options).refused("org--awq", "config.json")
    assert not hub.downloads(".safetensors")


@pytest.mark.parametrize(
    ("command", "settings", "named"),
    [
        ("train", "rollout.engine=vllm", "more memory"),
        ("train", "rollout.engine=vllm rollout.tp=3", "rollout.tp"),
        ("sft", "parallel.tp=2", "parallel.tp"),
        ("eval", "rollout.engine=vllm", "rollout.tp"),
        ("serve", "rollout.engine=vllm", "rollout.tp"),
        ("submit", "rollout.engine=vllm --gpu-memory 2", "more memory"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_before_the_download(hub, tmp_path, command, settings, named):
    prepare = functools.partial(on_a_small_gpu, 2)
    run(hub, tmp_path, command, "model.path=org/model", *settings.split(), prepare=prepare).refused(named)
    assert not hub.downloads(".safetensors")


def test_sft_that_cannot_fit_is_refused_before_the_download(hub, tmp_path):
    prepare = functools.partial(on_a_small_gpu, 1e-4)
    run(hub, tmp_path, "sft", "model.path=org/model", prepare=prepare).refused("does not fit")
    assert not hub.downloads(".safetensors")


def test_the_early_plan_uses_the_real_prompts_and_not_their_limit(hub, tmp_path):
    settings = "model.path=org/model", "data.max_prompt_tokens=100000000"
    run(hub, tmp_path, "train", *settings, prepare=functools.partial(on_a_small_gpu, 4), ranks=2).succeeded()


def test_a_teacher_with_another_vocabulary_is_not_downloaded(hub, tmp_path):
    run(hub, tmp_path, "train", "teacher.path=org/narrow", "algorithm.preset=distill").refused("teacher.path")
    assert not hub.downloads(".safetensors")


def test_one_rank_of_a_node_asks_the_hub_and_all_read_the_default_subset(hub, tmp_path):
    output = run(hub, tmp_path, "train", "model.path=org/model", *BOTH_SUBSETS, ranks=2).succeeded().output
    assert {request.rank for request in hub.requests} == {"0"}
    assert len(hub.downloads(".safetensors")) == 1
    assert "data.train: 7 rows" in output


def test_a_submitted_job_runs_on_nodes_where_the_hub_never_answers(hub, tmp_path):
    settings = "model.path=org/model", *BOTH_SUBSETS, "rewards=[{name: reward_model, options: {path: org/judge}}]"
    submit(hub, tmp_path, *settings).succeeded()
    assert not hub.downloads(".bin")
    hub.is_silent = True
    hub.requests.clear()
    output = run(hub, tmp_path, "train", *settings).succeeded().output
    assert "data.train: 7 rows" in output
    assert "HF_HUB_OFFLINE" in output
    assert [request.path for request in hub.requests] == ["/", "/"], "the rank and its reward worker ask once each"
    assert runs.metrics(tmp_path / "run")[0]["reward_std"] > 0


def test_submit_downloads_a_reward_model_that_has_no_safetensors(hub, tmp_path):
    submit(hub, tmp_path, "rewards=[{name: reward_model, options: {path: org/old_judge}}]").succeeded()
    assert len(hub.downloads("pytorch_model.bin")) == 1


def test_submit_downloads_the_critic(hub, tmp_path):
    submit(hub, tmp_path, "algorithm.preset=ppo", "critic.path=org/model").succeeded()
    assert hub.downloads(".safetensors")


def test_a_cached_subset_does_not_stand_in_for_the_default_one(hub, tmp_path):
    submit(hub, tmp_path, "data.train=org/sums:hard:train").succeeded()
    offline = hub.options["env"] | {"HF_HUB_OFFLINE": "1"}
    run(hub, tmp_path, "train", "data.train=org/sums", env=offline).refused("data.train", "easy")


@pytest.mark.parametrize("setting", ["model.path=org/model", "data.train=org/sums"])
def test_what_is_not_cached_is_refused_when_the_hub_never_answers(hub, tmp_path, setting):
    hub.is_silent = True
    run(hub, tmp_path, "train", setting).refused(setting.partition("=")[2], "HF_HOME")


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("model.path=org/model", "org/model"),
        ("model.path=org/private", "org/private"),
        ("data.train=org/sums", "org/sums"),
        ("rewards=[{name: reward_model, options: {path: org/judge}}]", "org/judge"),
    ],
)
def test_a_gated_or_private_repository_is_refused_with_the_way_to_log_in(hub, tmp_path, setting, name):
    hub.gated = {"org/model", "org/sums", "org/judge"}
    submit(hub, tmp_path, setting).refused(name, "HF_TOKEN")


def test_generate_announces_a_download_only_until_the_weights_are_cached(hub, tmp_path):
    def generate(name):
        rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "12", "answer": "2"}])
        settings = "model.path=org/model", f"data.train={rows}", "data.eval=null"
        return run(hub, tmp_path, "generate", "--out", tmp_path / name, *settings).succeeded().output

    assert "Downloading org/model" in generate("first.jsonl")
    assert "Downloading" not in generate("second.jsonl")
    assert len(hub.downloads(".safetensors")) == 1
