"""The FLOPs behind the metric `mfu`, against torch's count for transformers."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from megatron_rl.algorithms.samples import Sample
from megatron_rl.records import Trajectory
from megatron_rl.training.flops import flops
from megatron_rl.training.prefixes import find_trees
from model_bridges.hf.model_config import HFModelConfig

TOKENS = 16


@pytest.mark.parametrize("is_frozen", [False, True])
def test_weights_without_gradients_count_a_third_less(tmp_path, is_frozen):
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
    )
    config.save_pretrained(tmp_path)
    model = transformers.LlamaForCausalLM(config).requires_grad_(not is_frozen)
    embeddings = torch.randn(1, TOKENS, config.hidden_size, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embeddings).logits.sum().backward()

    trajectory = Trajectory(np.ones(TOKENS, np.int32), np.arange(TOKENS) > 0)
    (tree,) = find_trees([Sample.of(trajectory)], 1)
    counted = flops(HFModelConfig.read(tmp_path).architecture, tree, is_frozen=is_frozen)
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.02)
