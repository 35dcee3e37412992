"""Whole commands that start from a checkpoint in FP8."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file
from support import formulas, fp8_checkpoints, models, runs
from support.ranks import cli
from support.servers import with_vllm

from megatron_rl.checkpoint import merger


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model_folder):
    """It has a Qwen3-Next with an MTP layer in `fp8`, and the same weights in `bf16`. Shards end within blocks."""
    folder = tmp_path_factory.mktemp("fp8")
    dequantized = fp8_checkpoints.write(model_folder("next_mtp"), folder / "fp8", block=(28, 20))
    shutil.copytree(model_folder("next_mtp"), folder / "bf16")
    save_file(dequantized, folder / "bf16" / "model.safetensors", {"format": "pt"})
    return folder


def test_a_run_equals_one_from_the_dequantized_weights_and_exports_bf16(folder, tmp_path):
    layout = "parallel.tp=2", "parallel.ep=2"
    from_fp8 = "train", runs.replay_config(tmp_path, folder / "fp8"), *layout
    assert "dequantized" in cli(*from_fp8, "train.steps=1", ranks=2).succeeded().output
    cli(*from_fp8, ranks=2).succeeded()
    cli(*from_fp8, f"model.path={folder / 'bf16'}", f"output_dir={tmp_path / 'plain'}", ranks=2).succeeded()

    export = tmp_path / "run" / "hf"
    tensors = models.stored_tensors(export)
    torch.testing.assert_close(tensors, models.stored_tensors(tmp_path / "plain" / "hf"), atol=0, rtol=0)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert not torch.equal(tensors["lm_head.weight"], models.stored_tensors(folder / "bf16")["lm_head.weight"])
    config = json.loads((export / "config.json").read_text())
    assert "quantization_config" not in config
    assert config["dtype"] == "bfloat16"


def test_import_then_export_gives_the_dequantized_weights(folder, tmp_path):
    cli("import", folder / "fp8", tmp_path / "megatron").succeeded()
    merger.export_command(tmp_path / "megatron", tmp_path / "hf")
    expected = models.stored_tensors(folder / "bf16")
    torch.testing.assert_close(models.stored_tensors(tmp_path / "hf"), expected, atol=0, rtol=0)


def test_an_adapter_is_exported_with_a_base_model_in_bf16(folder, tmp_path):
    cli("train", runs.replay_config(tmp_path, folder / "fp8"), "model.lora_rank=4", "train.steps=1").succeeded()
    merger.export_command(tmp_path / "run", tmp_path / "adapter", adapter=True)
    base = tmp_path / "adapter" / "base_model"
    torch.testing.assert_close(models.stored_tensors(base), models.stored_tensors(folder / "bf16"), atol=0, rtol=0)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert adapted.name_or_path == str(base)
    assert not hasattr(formulas.load(tmp_path / "run" / "hf").config, "quantization_config")


def test_verify_takes_it(folder):
    assert "agree with transformers" in cli("verify", folder / "fp8").succeeded().output


@pytest.mark.slow
def test_vllm_samples_from_the_dequantized_weights(folder, tmp_path):
    settings = f"model.path={folder / 'fp8'}", "rollout.engine=vllm", "rollout.max_new_tokens=20"
    runs.quickstart(tmp_path, *settings, "algorithm.entropy_coef=0.1", prepare=with_vllm).succeeded()
    assert max(step["logprob_gap"] for step in runs.metrics(tmp_path)) < 0.05
