"""The benchmark's rows run at a tiny size."""

import json
import sys

import pytest
from support.ranks import program


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("dpo", {"tokens": 2 * 2 * (32 + 2)}),
        ("generate", {"rows": 20, "lines": 40}),
    ],
)
def test_a_row_does_its_work(row, expected, tmp_path):
    out = tmp_path / "figures.json"
    arguments = [row, "rollout.engine=transformers", "--tiny", "--no-peer", "--repeats=1", f"--out={out}"]
    program(sys.executable, "tools/benchmark.py", *arguments).succeeded()
    assert json.loads(out.read_text())["ours"].items() >= expected.items()
