"""The benchmark's rows run at a tiny size."""

import json
import sys

import pytest
from benchmarks.rows import ROWS
from support.ranks import program

FULL_DISK = """
import shutil
disk_usage = shutil.disk_usage
shutil.disk_usage = lambda path: disk_usage(path)._replace(free=1)
"""
"""A `sitecustomize.py` with which no disk has room for a checkpoint. These rows save none."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("pass-2b", {"layers": 0}),
        ("update-2b", {"tokens_computed": 2 * (1 + 8 * 8)}),
        ("sample-131k", {"tokens_computed": 2 * (1 + 1024)}),
        ("step", {"tokens": 2 * 8 * (2 + 4)}),
        ("masks", {"tokens": 2 * 8 * (2 + 4)}),
        ("dpo", {"tokens": 2 * 2 * (32 + 2)}),
        ("generate", {"rows": 20, "lines": 40}),
    ],
)
def test_a_row_does_its_work(row, expected, tmp_path):
    out = tmp_path / "figures.json"
    arguments = [row, "--tiny", "--repeats=1", f"--out={out}"]
    if "peers" in ROWS[row].sides:
        arguments.append("--no-peer")
    if ROWS[row].opens_run:
        arguments.append("rollout.engine=transformers")
    (tmp_path / "sitecustomize.py").write_text(FULL_DISK)
    program(sys.executable, "tools/benchmark.py", *arguments, env={"PYTHONPATH": str(tmp_path)}).succeeded()
    assert json.loads(out.read_text())["ours"].items() >= expected.items()
