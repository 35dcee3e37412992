"""Qwen3-MoE, Qwen3-Next, Qwen3.6 and Qwen3.8 at their released sizes. No weights are allocated."""

import json

import pytest
import torch
import transformers
from support import releases
from support.models import shared

from megatron_rl.planning import costs
from model_bridges.errors import UserError
from model_bridges.families import FAMILIES
from model_bridges.hf import config_keys
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.mapping import source_shapes


@pytest.fixture
def warned_about(monkeypatch):
    keys = []
    monkeypatch.setattr(config_keys, "_warn_once", keys.append)
    return keys


@pytest.mark.parametrize("name", releases.CONFIGS)
@pytest.mark.parametrize("changes", [{}, {"mlp_only_layers": [1, 47], "decoder_sparse_step": 2}, {"num_experts": 0}])
def test_the_table_and_the_planner_have_transformers_weights(tmp_path, warned_about, name, changes):
    model_config = HFModelConfig.read(releases.write_config(tmp_path, name, **changes))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    parameters = dict(model.named_parameters())
    assert source_shapes(model_config.table()) == {name: tuple(x.shape) for name, x in parameters.items()}
    # The planner leaves out the vectors, the convolutions, the routers and the shared experts' gates.
    counted = [
        x for name, x in parameters.items() if x.ndim > 1 and not name.endswith(("gate.weight", "conv1d.weight"))
    ]
    assert costs.parameters(model_config.architecture) == sum(x.numel() for x in counted)
    assert not warned_about


def test_a_sliding_window_is_refused_in_qwen3_moe(tmp_path):
    releases.write_config(tmp_path, "Qwen3-30B-A3B", use_sliding_window=True, sliding_window=4096)
    with pytest.raises(UserError, match=r"config\.json.*sliding"):
        HFModelConfig.read(tmp_path)


@pytest.mark.parametrize("gate", ["swish", "sigmoid"])
def test_the_keys_that_the_later_27b_adds_change_only_the_output_gate(tmp_path, warned_about, gate):
    earlier = shared("qwen35/Qwen3.5-27B")
    config = json.loads((earlier / "config.json").read_text()) | {"language_model_only": False}
    config["text_config"] |= {"output_gate_type": gate, "partial_rotary_factor": 0.25, "bos_token_id": 248044}
    (tmp_path / "config.json").write_text(json.dumps(config))
    later = HFModelConfig.read(tmp_path)
    assert later.table(encoder=True, mtp=True) == HFModelConfig.read(earlier).table(encoder=True, mtp=True)
    assert later.architecture.delta_net.sigmoid_gate == (gate == "sigmoid")
    assert not warned_about


def test_another_model_type_is_refused_with_the_models_that_work(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen4_exp"}')
    with pytest.raises(UserError) as refusal:
        HFModelConfig.read(tmp_path)
    assert all(word in str(refusal.value) for word in ("qwen4_exp", "Qwen3.8", "Qwen3-Next", *FAMILIES))
