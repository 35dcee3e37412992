"""Reading a checkpoint that is stored in FP8."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import fp8_checkpoints

from megatron_rl.checkpoint.reader import open_model
from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf.model_config import HFModelConfig

DOWN = "model.layers.0.mlp.down_proj.weight"


def change_quantization(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


@pytest.mark.parametrize("model", ["qwen3_moe", "next"])
def test_the_weights_are_those_that_transformers_dequantizes(tmp_path, model_folder, model):
    fp8_checkpoints.write(model_folder(model), tmp_path / "fp8", block=(8, 4))
    dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "fp8", dtype=torch.bfloat16, quantization_config=dequantize
    )
    source = open_model(str(tmp_path / "fp8"))
    found = {name: source.tensors.read(name, slices.whole(shape)) for name, shape in source.shapes.items()}
    torch.testing.assert_close(found, reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("model", ["moe", "moe_separate"])
@pytest.mark.parametrize("block", [(128, 128), (20, 14)])
def test_any_region_can_be_read_even_where_the_last_blocks_are_smaller(tmp_path, model_folder, model, block):
    expected = fp8_checkpoints.write(model_folder(model), tmp_path / "fp8", block)
    stored = open_model(str(tmp_path / "fp8")).stored
    assert {name: spec.dtype for name, spec in stored.specs.items()} == dict.fromkeys(expected, "BF16")
    random = np.random.default_rng(0)
    for name, tensor in expected.items():
        region = tuple(range(*sorted(random.choice(size + 1, 2, replace=False))) for size in tensor.shape)
        assert torch.equal(stored.read(name, region), tensor[slices.slices(region)]), name


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "compressed-tensors"},
        {"quant_method": "fp8"},
        {"quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e5m2"},
        {"quant_method": "fp8", "weight_block_size": [128, 0]},
        {"quant_method": "fp8", "weight_block_size": "128"},
        "fp8",
    ],
)
def test_another_quantization_is_refused_from_the_config_alone(tmp_path, quantization):
    transformers.Qwen3Config().save_pretrained(tmp_path)
    change_quantization(tmp_path, quantization)
    with pytest.raises(UserError, match=r"config\.json.*quantization_config"):
        HFModelConfig.read(tmp_path)


@pytest.mark.parametrize(
    ("quantization", "named"),
    [({"quant_method": "fp8", "weight_block_size": [32, 32]}, "weight_block_size"), (None, "quantization_config")],
)
def test_a_config_that_does_not_describe_the_tensors_is_refused(tmp_path, model_folder, quantization, named):
    fp8_checkpoints.write(model_folder("qwen3"), tmp_path / "fp8", block=(16, 16))
    change_quantization(tmp_path / "fp8", quantization)
    with pytest.raises(UserError, match=named):
        open_model(str(tmp_path / "fp8"))


def test_a_matrix_without_its_scales_is_refused(tmp_path, model_folder):
    folder = tmp_path / "fp8"
    fp8_checkpoints.write(model_folder("qwen3"), folder)
    tensors = load_file(folder / "model-1.safetensors") | load_file(folder / "model-2.safetensors")
    del tensors[f"{DOWN}_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"{DOWN}_scale_inv"):
        open_model(str(folder))
