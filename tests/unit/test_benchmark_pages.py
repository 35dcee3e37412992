"""The manual's tables and chart, as they are made from a results file."""

import dataclasses

import pytest
from benchmark_pages import CHART, PAGES, RESULTS, chart_of, filled
from benchmarks import results
from benchmarks.rows import ROWS
from support.ranks import write_lines

STEP = {"time_rollout": 2, "time_train": 1.5, "time_sync": 0.25, "mfu": 0.5, "logprob_gap": 0.04}
STEP |= {"peak_gib": 60, "peak_with_engine_gib": 80}


def record(seconds, peer=None, peer_seconds=None, row="step", **changes):
    line = {"row": row, "name": row, "card": "H200", "commit": "abc", "versions": {"torch": "2.14"}}
    line |= {"workload": dataclasses.asdict(ROWS[row].workload), "sides": {"ours": STEP | {"seconds": seconds}}}
    if peer:
        line |= {"peer": peer, "peer_versions": {"trl": "1.21", "verl": "0.9"}}
        line["sides"]["peers"] = {"seconds": peer_seconds, "peak_gib": 15}
    return line | changes


@pytest.fixture
def read(tmp_path):
    return lambda *lines: results.read(write_lines(tmp_path / "results.jsonl", lines))


def table(name, records):
    """Return the cells of the table's body."""
    page = filled(f"Before.\n<!-- generated: {name} -->\nold\n<!-- end -->\nAfter.\n", records)
    before, _start, _headings, _separator, *body, _end, after = page.splitlines()
    assert (before, after) == ("Before.", "After.")
    assert filled(page, records) == page
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in body]


def test_the_manual_shows_the_results_file():
    """If this fails, run `python tools/benchmark_pages.py`."""
    records = results.read(RESULTS)
    for page in PAGES:
        text = page.read_text()
        assert "<!-- generated: " in text
        assert filled(text, records) == text
    assert CHART.read_text() == chart_of(records)


def test_a_row_stands_beside_its_fastest_peer_also_where_we_lose(read):
    records = read(record(4, "TRL", 12), record(5, "verl", 4), record(4.5))
    work = "An RL step of the 2B, on 32 x 8 responses of 256 + 512 tokens"
    assert table("headlines", records) == [[work, "5.00", "verl 0.9", "4.00", "0.80"]]
    assert table("steps", records) == [["`step`", work, "5.00", "2.00", "1.50", "0.25", "50%", "0.040"]]
    assert [line[3:] for line in table("peers", records)] == [
        ["TRL 1.21", "12.0", "3.00", "80.0", "15.0"],
        ["verl 0.9", "4.00", "0.80", "80.0", "15.0"],
    ]
    assert "0.80 x verl" in chart_of(records)
    assert "TRL" not in chart_of(records)


def test_measuring_again_replaces_a_line(read):
    records = read(record(9, commit="older"), record(4))
    assert [line[2] for line in table("steps", records)] == ["4.00"]


@pytest.mark.parametrize("change", [{"commit": "def"}, {"card": "H100"}, {"versions": {"torch": "2.11"}}], ids=str)
def test_figures_that_were_not_measured_alike_are_refused(read, change):
    with pytest.raises(ValueError, match=f"`reasoning` and `step` differ in their {next(iter(change))}"):
        read(record(4), record(100, row="reasoning", **change))


def test_a_table_without_figures_does_not_keep_its_old_ones(read):
    with pytest.raises(ValueError, match="`fits` has no figure"):
        table("fits", read(record(4)))
