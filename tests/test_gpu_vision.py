"""`pytest -m gpu`: images in bf16, with the fused kernels and the GPU's attention in the tower."""

import pytest
import torch
from benchmarks.models import write_config
from support.ranks import cli
from transformers import AutoConfig, AutoModelForImageTextToText

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_verify_passes_in_bf16_with_the_2bs_tower_trained(tmp_path):
    """The 2B's whole tower, before four of its layers."""
    write_config(tmp_path, "2B", real_tower=True, num_hidden_layers=4, vocab_size=8192)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    output = cli("verify", tmp_path, "model.dtype=bfloat16", "model.train_vision=true").succeeded().output
    print(output)
    assert "text and images" in output
    assert "FLA" in output
