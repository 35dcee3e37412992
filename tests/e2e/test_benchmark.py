"""The benchmark's rows run at a tiny size."""

import json
import sys

import pytest
import transformers
from benchmarks.rows import ROWS
from support.ranks import program, read_lines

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


@pytest.mark.slow
def test_each_command_adds_its_figures_and_versions_to_the_results_file(tmp_path):
    results = tmp_path / "results.jsonl"
    for option in ("--no-peer", "--no-ours"):
        arguments = "pass-2b", "--tiny", "--repeats=1", option, f"--append-to={results}"
        program(sys.executable, "tools/benchmark.py", *arguments).succeeded()
    ours, peer = read_lines(results)
    assert [list(ours["sides"]), list(peer["sides"])] == [["ours"], ["peers"]]
    assert "pass-2b --tiny --repeats=1 --no-peer" in ours["command"]
    assert ours["versions"]["transformers"] == peer["peer_versions"]["transformers"] == transformers.__version__
