import sys

import pytest
import torch
from support import ranks

from model_bridges.kernels import plain

INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
SIMULATED_GPU = {"PYTHONPATH": f"{ranks.ROOT / 'tools'}:{ranks.ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}


def test_triton_kernels_equal_plain_torch_under_the_interpreter():
    output = ranks.program(sys.executable, "-m", "support.kernels", env=INTERPRETED)
    errors = dict(line.split("=") for line in output.succeeded().output.splitlines() if line.count("=") == 1)
    assert float(errors.pop("deviations")) < 3
    assert len(errors) == 38, output.output
    assert all(float(error) < 1e-5 for error in errors.values()), errors


@pytest.mark.slow
@pytest.mark.parametrize("model", ["moe", "next", "sigmoid"])
def test_a_trainer_with_the_fused_router_and_norms_matches_transformers(model_folder, model):
    run = ranks.program(sys.executable, "-m", "support.interpreted", model_folder(model), env=INTERPRETED)
    logprob_error, gradient_error = map(float, run.succeeded().output.partition("errors: ")[2].split()[:2])
    assert logprob_error < 1e-4
    assert gradient_error < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_triton_kernels_compile_for_an_a100_and_for_hopper(capability):
    output = ranks.program(sys.executable, "-m", "support.kernels", capability, env=SIMULATED_GPU).succeeded().output
    launches = dict(line.split("=") for line in output.splitlines() if line.count("=") == 1)
    assert {
        "_product",
        "_gates",
        "_activate",
        "_swiglu",
        "_quantise",
        "_draw_kernel",
        "_draw_truncated_kernel",
        "_chunk_gradients",
        "_route",
        "_sort",
    } <= launches.keys()
    assert ("_scores" in launches) == (capability == "90")
    # The tree has three levels, and only the recurrences go by them. One more launch has an Ada's limits.
    assert launches["chunk_fwd_kernel_o"] == "2" and int(launches["_state_gradients"]) == 6 + (capability == "80")
    # Of the two cases, the one that keeps its states runs the forward recurrence only once.
    assert launches["chunk_gated_delta_rule_fwd_kernel_h_blockdim64"] == "9"


@pytest.mark.slow
def test_vllms_small_kernels_wait_for_the_previous_one_before_they_touch_memory():
    output = ranks.program(sys.executable, "-m", "support.dependent_launches", env=SIMULATED_GPU).succeeded().output
    beginnings = [line.partition("=")[2] for line in output.splitlines() if "_kernel=" in line]
    assert beginnings == ["griddepcontrol.wait,griddepcontrol.launch_dependents,True"] * 6, output


def test_a_centred_norm_keeps_weights_that_bf16_would_lose_beside_one():
    weight = torch.full([8], 2.0**-10, dtype=torch.bfloat16)
    assert (1 + weight == 1).all()
    assert (plain.rms_norm(torch.ones(1, 1, 8), weight, eps=0.0, offset=1.0) == 1 + 2.0**-10).all()
