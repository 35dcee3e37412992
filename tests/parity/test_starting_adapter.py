"""`model.adapter` with adapters that PEFT itself has made, and with our own runs."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from support import formulas, models, runs, trainers
from support.ranks import cli, read_lines

from megatron_rl.checkpoint.reader import Checkpoint, open_model
from megatron_rl.checkpoint.starting_adapter import StartingAdapter
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.run import defaults, lora
from megatron_rl.run.starting import checked_layout
from megatron_rl.training.trainer import Trainer
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

TEXT_CLASS = transformers.AutoModelForCausalLM
VISION_CLASS = transformers.AutoModelForImageTextToText
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def write_adapter(base, folder, loader=TEXT_CLASS, trained=lambda name: "visual" not in name, **options):
    """Save an adapter whose `trained` matrices B have moved from zero, and return PEFT's model with it."""
    torch.manual_seed(0)
    options = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(loader.from_pretrained(base, dtype=torch.float32), peft.LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name and trained(name):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return model.eval()


def peft_logprobs(model):
    return np.concatenate([formulas.score(model, row)[0].detach().numpy() for row in models.replay_rows()])


def checked(base, adapter, settings=""):
    config = defaults.with_defaults(trainers.make_config(base, f"model.adapter={adapter} {settings}"), "sft")
    source = open_model(str(base))
    return config, source, lora.open_adapter(config, source)


def our_logprobs(base, folder, settings):
    distributed.join()
    config, source, adapter = checked(base, folder, settings)
    layout = checked_layout(config, source.architecture, distributed.size())
    trainer = Trainer(TrainerSettings.of(config), layout, source, read_adapter=adapter.read)
    return np.concatenate(trainer.sample_logprobs(models.awkward_samples()))


@pytest.mark.parametrize(
    ("model", "loader", "options", "ranks", "layout"),
    [
        ("untied", TEXT_CLASS, {"use_rslora": True, "lora_dropout": 0.05}, 2, "parallel.tp=2"),
        ("tied", VISION_CLASS, {"target_modules": "all-linear"}, 2, "parallel.pp=2"),
        ("llama", TEXT_CLASS, {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1, 3]}, 1, ""),
        ("moe", VISION_CLASS, {"target_parameters": EXPERTS}, 2, "parallel.ep=2"),
        ("moe_separate", VISION_CLASS, {"target_parameters": EXPERTS[:1]}, 1, ""),
        ("moe_text", TEXT_CLASS, {"target_parameters": EXPERTS[1:]}, 1, ""),
    ],
)
def test_training_starts_from_pefts_log_probs(on_ranks, model_folder, tmp_path, model, loader, options, ranks, layout):
    base = model_folder(model)
    adapted = write_adapter(base, tmp_path, loader, **options)
    expected = peft_logprobs(adapted)
    with adapted.disable_adapter():
        assert np.abs(peft_logprobs(adapted) - expected).mean() > 0.01
    assert np.abs(on_ranks(ranks, our_logprobs, base, tmp_path, layout) - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": "all-linear", "trained": lambda name: True}, "visual"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_continued_is_refused_by_name(model_folder, tmp_path, options, named):
    write_adapter(model_folder("untied"), tmp_path, VISION_CLASS, **options)
    with pytest.raises(UserError, match=named):
        checked(model_folder("untied"), tmp_path)


@pytest.mark.parametrize(
    ("base", "settings", "named"),
    [
        ("text", "model.lora_rank=4", "model.lora_rank=3"),
        ("text", "model.lora_alpha=6", "model.lora_alpha=5"),
        ("text", "model.lora_targets=[q_proj]", "model.lora_targets"),
        ("untied", "", "other weights"),
        ("qwen2_wide", "", "shape"),
    ],
)
def test_another_base_or_other_settings_are_refused(model_folder, tmp_path, base, settings, named):
    write_adapter(model_folder("text"), tmp_path)
    checked(model_folder("text"), tmp_path, "model.lora_rank=3 model.lora_targets=[v_proj,q_proj]")
    with pytest.raises(UserError, match=named):
        checked(model_folder(base), tmp_path, settings)


def test_a_damaged_folder_and_another_template_are_refused(model_folder, tmp_path):
    base = model_folder("text")
    write_adapter(base, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(UserError, match=r"data\.chat_template"):
        checked(base, tmp_path)
    checked(base, tmp_path, f"data.chat_template={tmp_path / 'chat_template.jinja'}")

    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=weights.name):
        checked(base, tmp_path)
    with pytest.raises(UserError, match=r"model\.path"):
        checked(base, base)


def test_an_adapter_goes_through_two_runs_and_is_exported_for_its_base(tmp_path, model_folder):
    base = model_folder("text")
    write_adapter(base, tmp_path / "peft")
    train = "train", runs.replay_config(tmp_path, base), "optimizer.lr=3e-2"
    cli(*train, f"model.adapter={tmp_path / 'peft'}", f"output_dir={tmp_path / 'first'}").succeeded()

    second = *train, f"model.adapter={tmp_path / 'first'}", "algorithm.kl_coef=0.1"
    cli(*second, f"output_dir={tmp_path / 'whole'}").succeeded()
    cli(*second, "train.steps=1").succeeded()
    cli(*second, f"model.adapter={tmp_path / 'peft'}").refused("model.adapter", tmp_path / "first")
    cli(*second, "parallel.tp=2", ranks=2).succeeded()
    resumed, unbroken = (models.stored_tensors(tmp_path / name / "hf") for name in ("run", "whole"))
    torch.testing.assert_close(resumed, unbroken, atol=1e-4, rtol=0)

    # The reference is the first run's model, also after the resume.
    start, later = runs.metrics(tmp_path / "run")
    assert start["kl"] == 0
    cli("export", tmp_path / "run/checkpoints/step_1", tmp_path / "step_1").succeeded()
    policy, reference = (peft_logprobs(formulas.load(tmp_path / name)) for name in ("step_1", "first/hf"))
    assert later["kl"] == pytest.approx((np.exp(reference - policy) - (reference - policy) - 1).mean(), rel=1e-3)

    cli("export", tmp_path / "run", tmp_path / "adapter", "--adapter").succeeded()
    exported = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (exported["base_model_name_or_path"], exported["r"], exported["lora_alpha"]) == (str(base), 3, 5)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    assert {name.rpartition(".")[2] for name in loaded.targeted_module_names} == {"q_proj", "v_proj"}
    assert np.abs(peft_logprobs(loaded) - peft_logprobs(formulas.load(tmp_path / "run/hf"))).max() < 1e-4
    table = open_model(str(base)).table
    assert len({StartingAdapter(str(tmp_path / name), table).fingerprint() for name in ("run", "adapter")}) == 1

    # Without a KL loss, a resume needs only its checkpoint.
    shutil.rmtree(tmp_path / "peft")
    cli(*train, f"model.adapter={tmp_path / 'peft'}", f"output_dir={tmp_path / 'first'}", "train.steps=3").succeeded()


def test_sft_then_rl_then_eval_and_the_best_step(tmp_path):
    sft, rl = tmp_path / "sft", tmp_path / "rl"
    small = "eval.max_prompts=8", "train.steps=2", "optimizer.lr=3e-2"
    cli("sft", runs.QUICKSTART, "model.lora_rank=4", f"output_dir={sft}", *small).succeeded()
    settings = f"model.adapter={sft}", "data.eval=builtin:last_digit", *small, "eval.every=1", "checkpoint.every=1"
    runs.quickstart(rl, *settings, "checkpoint.keep_best=reward_mean", "checkpoint.best_is=lowest").succeeded()

    def evaluated(*overrides):
        cli("eval", runs.QUICKSTART, *small, f"output_dir={tmp_path}", *overrides).succeeded()
        return np.concatenate([row["logprobs"] for row in read_lines(tmp_path / "eval_samples.jsonl")])

    assert evaluated(f"model.adapter={sft}") == pytest.approx(evaluated(f"model.path={sft / 'hf'}"), abs=1e-4)
    merged_twice = f"model.adapter={sft}", f"model.path={sft / 'hf'}", f"output_dir={tmp_path}"
    cli("eval", runs.QUICKSTART, *merged_twice).refused("model.adapter=null")

    scores = {line["step"]: line["reward_mean"] for line in read_lines(rl / "eval.jsonl") if line["step"]}
    best = min(scores, key=scores.get)
    cli("export", rl, tmp_path / "best", "--best", "--adapter").succeeded()
    table = Checkpoint(rl / "checkpoints/step_1").model().table
    fingerprints = [StartingAdapter(str(rl / f"checkpoints/step_{step}"), table).fingerprint() for step in scores]
    assert len(set(fingerprints)) == 2
    assert StartingAdapter(str(tmp_path / "best"), table).fingerprint() == fingerprints[best - 1]
    cli("export", sft, tmp_path / "none", "--best").refused("checkpoint.keep_best")


def test_a_critic_of_another_architecture_has_adapters_on_the_targets_that_it_has(tmp_path, model_folder):
    write_adapter(model_folder("text"), tmp_path / "adapter", target_modules=["v_proj", "out_proj"])
    settings = f"model.adapter={tmp_path / 'adapter'}", "algorithm.preset=ppo", f"critic.path={model_folder('qwen3')}"
    cli("train", runs.replay_config(tmp_path, model_folder("text")), *settings, "train.steps=1").succeeded()
    trained = Checkpoint(tmp_path / "run/checkpoints/step_1/critic").manifest.trained_names
    adapters = {f"model.layers.{layer}.self_attn.v_proj.lora_{matrix}" for layer in range(4) for matrix in "AB"}
    assert set(trained) == {*adapters, "score.weight"}


def test_a_gpu_needs_a_rank_that_suits_the_critics_experts(model_folder, monkeypatch):
    config = trainers.make_config(model_folder("text"), "model.lora_rank=4 algorithm.preset=ppo critic.path=other")
    dense, with_experts = (open_model(str(model_folder(name))).architecture for name in ("text", "moe_text"))
    monkeypatch.setattr(distributed, "device", lambda: torch.device("cuda"))
    assert checked_layout(config, dense, 1, {"other": dense}).model_ranks == 1
    with pytest.raises(UserError, match=r"model\.lora_rank"):
        checked_layout(config, dense, 1, {"other": with_experts})


@pytest.mark.parametrize("role", ["policy", "critic"])
def test_a_pipeline_stage_without_an_adapter_is_refused_before_a_model_loads(tmp_path, model_folder, role):
    """Only every second layer of the hybrid model has a `q_proj`."""
    hybrid = model_folder("text")
    settings = "model.lora_rank=4", "model.lora_targets=[q_proj]", "parallel.pp=2", "parallel.interleave=2"
    if role == "critic":
        settings += f"model.path={model_folder('qwen3')}", "algorithm.preset=ppo", f"critic.path={hybrid}"
    finished = cli("train", runs.replay_config(tmp_path, hybrid), *settings, ranks=2)
    finished.refused("parallel.pp", "[0]", hybrid)
    assert "Loading the weights" not in finished.output
