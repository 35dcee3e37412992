import sys

from support import ranks


def test_triton_kernels_equal_plain_torch_under_the_interpreter():
    output = ranks.program(
        sys.executable, "-m", "support.kernels", env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    )
    errors = dict(line.split("=") for line in output.succeeded().output.splitlines() if line.count("=") == 1)
    assert float(errors.pop("deviations")) < 3
    assert len(errors) == 11, output.output
    assert all(float(error) < 1e-5 for error in errors.values()), errors
