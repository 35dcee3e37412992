"""What a run exports is the trained model, under the loaders of transformers and PEFT."""

import json
import shutil

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from support import formulas, models, runs
from support.ranks import cli, write_lines
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from megatron_rl.checkpoint import merger
from megatron_rl.checkpoint.reader import open_model
from megatron_rl.run import tiny

LORA = "model.lora_rank=4", "optimizer.lr=3e-2", "train.steps=1"


@torch.no_grad()
def logprobs(model):
    return formulas.score(model, models.replay_rows()[0])[0]


def run_printed_lines(output):
    """Run the lines that `export` says load the adapter, and return their model."""
    code = output.partition("This loads the adapter:\n")[2].splitlines()[:2]
    names = {}
    exec("\n".join(code), names)
    return names["model"]


def trained_logprobs(base, run, loader):
    """Return the log-probs of the run's merged export, which must be far from the base model's."""
    merged, loading = loader.from_pretrained(run / "hf", output_loading_info=True)
    assert not loading["missing_keys"]
    trained = logprobs(merged)
    assert (trained - logprobs(loader.from_pretrained(base))).abs().mean() > 0.05
    return trained


@pytest.mark.parametrize("name", ["untied", "moe", "text", "moe_text", "qwen3_moe_mixed", "next"])
def test_each_loader_gives_the_trained_model_or_raises(tmp_path, model_folder, name):
    base = model_folder(name)
    adapter = tmp_path / "adapter"
    is_text_only = name not in ("untied", "moe")
    loader = AutoModelForCausalLM if is_text_only else AutoModelForImageTextToText
    cli("train", runs.replay_config(tmp_path, base), *LORA).succeeded()
    output = cli("export", tmp_path / "run", adapter, "--adapter").succeeded().output
    expected = trained_logprobs(base, tmp_path / "run", loader)
    loaded = {
        "the printed lines": run_printed_lines(output),
        "AutoPeftModelForCausalLM": peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
        "PeftModel": peft.PeftModel.from_pretrained(loader.from_pretrained(base), adapter),
        "PeftModel, merged": peft.PeftModel.from_pretrained(loader.from_pretrained(base), adapter).merge_and_unload(),
        "transformers on the adapter": loader.from_pretrained(adapter),
        "hf/ as a causal model": AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "hf"),
    }
    errors = {how: float((logprobs(model) - expected).abs().max()) for how, model in loaded.items()}
    assert max(errors.values()) < 1e-4, errors
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    if not is_text_only:
        # The text-only class has other names for its layers.
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
        with pytest.raises(ValueError, match="not found in the base model"):
            AutoModelForCausalLM.from_pretrained(adapter)


@pytest.mark.parametrize("start", ["sft", "sft/hf"])
def test_an_adapter_on_an_earlier_run_has_a_base_that_stays_loadable(tmp_path, model_folder, start):
    config = runs.replay_config(tmp_path, model_folder("text"))
    cli("train", config, f"output_dir={tmp_path / 'sft'}", "train.steps=1", "optimizer.lr=1e-2").succeeded()
    cli("train", config, f"model.path={tmp_path / start}", *LORA).succeeded()
    merger.export_command(tmp_path / "run", tmp_path / "adapter", adapter=True)
    expected = trained_logprobs(tmp_path / "sft" / "hf", tmp_path / "run", AutoModelForCausalLM)
    shutil.rmtree(tmp_path / "sft")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logprobs(adapted), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("has_model", [True, False])
def test_a_folder_with_an_adapter_is_refused(tmp_path, model_folder, has_model):
    folder = tmp_path / "model"
    if has_model:
        shutil.copytree(model_folder("text"), folder)
    model = AutoModelForCausalLM.from_pretrained(model_folder("text"))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    cli("train", runs.replay_config(tmp_path, folder)).refused(folder, "PEFT adapter", "merge_and_unload")


def test_an_export_has_its_own_card_and_the_configs_template(tmp_path):
    source = tmp_path / "private folder" / "base"
    source.mkdir(parents=True)
    tiny.write_tiny_model(source, seed=0)
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\nMMLU: 88.8\n")
    (source / "eval_results.json").write_text('{"MMLU": 88.8}')
    (source / "LICENSE").write_text("The licence.")
    template = tiny.TEMPLATE.replace("<|assistant|>{% endif %}", "<|assistant|>{% endif %}{# ours #}")
    (tmp_path / "ours.jinja").write_text(template)
    rows = write_lines(source.parent / "rows.jsonl", [{"prompt": "1", "answer": "7"}] * 4)
    settings = f"model.path={source}", f"data.train={rows}", "data.eval=null", "sft.batch_size=2", *LORA
    settings += f"data.chat_template={tmp_path / 'ours.jinja'}", f"output_dir={tmp_path / 'run'}"
    cli("sft", runs.QUICKSTART, *settings).succeeded()
    merger.export_command(tmp_path / "run", tmp_path / "adapter", adapter=True)
    for export in (tmp_path / "run" / "hf", tmp_path / "adapter"):
        assert AutoTokenizer.from_pretrained(export).chat_template == template
        card = ModelCard.load(export / "README.md")
        assert card.data.license == "apache-2.0"
        assert [words for words in ("`base`", "`rows.jsonl`", "supervised fine-tuning") if words not in card.text] == []
        assert "private folder" not in card.text
        assert (export / "LICENSE").exists()
        assert [path for path in export.iterdir() if b"MMLU" in path.read_bytes()] == []


def test_lora_trains_the_mtp_layer_beside_a_kl_loss(tmp_path, model_folder):
    source = model_folder("tied_mtp")
    settings = *LORA, "train.steps=2", "train.mtp_weight=0.1", "algorithm.kl_coef=0.1"
    cli("train", runs.replay_config(tmp_path, source), *settings).succeeded()
    first, second = runs.metrics(tmp_path / "run")
    assert first["kl"] == 0
    assert second["kl"] > 1e-3
    before, after = (models.stored_tensors(folder)["mtp.fc.weight"] for folder in (source, tmp_path / "run" / "hf"))
    assert not torch.equal(before, after)


def test_an_adapter_on_a_hub_model_names_it_by_its_id(tmp_path, model_folder, monkeypatch):
    repository = tmp_path / "cache" / "models--team--model"
    snapshot = shutil.copytree(model_folder("text"), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    base = open_model(str(snapshot))
    assert merger._loadable_name("team/model", base) == "team/model"
    assert merger._loadable_name("team/other", base) is None
    assert merger._loadable_name(str(model_folder("llama")), base) is None
