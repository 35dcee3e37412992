"""Four layers of Qwen3-30B-A3B and of Qwen3-Next at their released shapes, the sigmoid output gate, and FP8 files."""

import pytest
from support import fp8_checkpoints, releases, runs
from support.gpu import ONLY_ON_GPU, SMALL, random_model, with_tiny_tokenizer
from support.ranks import cli

from model_bridges.hf.random_weights import RandomTensors

from .test_engines import train

pytestmark = ONLY_ON_GPU


def four_layers(folder, name, **changes):
    """It has 32 experts, so that transformers' float32 copy is quick."""
    releases.write_config(folder, name, **SMALL, num_experts=32, **changes)
    RandomTensors(folder, mtp="Next" in name).write()
    return with_tiny_tokenizer(folder)


@pytest.mark.parametrize("name", releases.CONFIGS)
def test_it_passes_verify_in_bf16(tmp_path, name):
    print(cli("verify", four_layers(tmp_path / "model", name), "model.dtype=bfloat16").succeeded().output)


@pytest.mark.parametrize("name", releases.CONFIGS)
def test_it_trains_with_vllm_and_replays_its_routes(tmp_path, name):
    model = four_layers(tmp_path / "model", name)
    assert "asleep" in train(tmp_path / "run", model, "train.replay_routes=true", "rollout.sleep=true")


def test_qwen3_next_drafts_with_its_mtp_layer_and_trains_it(tmp_path):
    model = four_layers(tmp_path / "model", "Qwen3-Next-80B-A3B")
    settings = "rollout.speculative_tokens=2", "train.mtp_weight=0.1", "train.replay_routes=false"
    assert "2 MTP draft tokens" in train(tmp_path / "run", model, *settings)
    assert all(step["mtp_loss"] > 0 for step in runs.metrics(tmp_path / "run"))


def test_the_sigmoid_output_gate_agrees_with_transformers_and_with_vllm(tmp_path):
    model = with_tiny_tokenizer(random_model(tmp_path / "model", **SMALL, output_gate_type="sigmoid"))
    print(cli("verify", model, "model.dtype=bfloat16").succeeded().output)
    train(tmp_path / "run", model)


def test_a_checkpoint_in_fp8_with_a_dense_layer_trains_with_vllm(tmp_path):
    fp8_checkpoints.write(four_layers(tmp_path / "bf16", "Qwen3-30B-A3B", mlp_only_layers=[0]), tmp_path / "fp8")
    assert "dequantized" in train(tmp_path / "run", tmp_path / "fp8")
