"""`pytest -m gpu`: images and video in bf16, with the fused kernels and the GPU's attention in the encoder."""

from support.gpu import ONLY_ON_GPU, SMALL, random_model
from support.ranks import cli

pytestmark = ONLY_ON_GPU


def test_verify_passes_in_bf16_with_the_2bs_encoder_trained(tmp_path):
    """The 2B's whole encoder, before four of its layers."""
    random_model(tmp_path, real_encoder=True, **SMALL)
    output = cli("verify", tmp_path, "model.dtype=bfloat16", "model.train_vision=true").succeeded().output
    print(output)
    assert "text, images and video" in output
    assert "FLA" in output
