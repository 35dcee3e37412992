#!/usr/bin/env python
"""Write the manual's tables and its chart from a results file of `benchmark.py --append-to`.

A page marks the place of a table with the lines `<!-- generated: NAME -->` and `<!-- end -->`. The names are those of
`benchmarks/tables.py`, and `versions` for the sentence that says what was measured.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from benchmarks import chart, results, tables
from benchmarks.results import Record

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs" / "benchmarks.jsonl"
PAGES = (ROOT / "docs" / "benchmarks.md", ROOT / "README.md")
CHART = ROOT / "docs" / "benchmarks.svg"
BLOCK = re.compile(r"(?P<start><!-- generated: (?P<name>\w+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)


def main(path: Annotated[Path, typer.Argument(exists=True, help="The results file.")] = RESULTS) -> None:
    """Rewrite the pages and the chart. After an error, none of them has changed."""
    try:
        records = results.read(path)
        texts = {page: filled(page.read_text(), records) for page in PAGES} | {CHART: chart_of(records)}
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    for file, text in texts.items():
        file.write_text(text)


def filled(page: str, records: Sequence[Record]) -> str:
    """Return the page, with each of its marked places filled from the records."""
    return BLOCK.sub(lambda block: f"{block['start']}{_content(block['name'], records)}\n{block['end']}", page)


def chart_of(records: Sequence[Record]) -> str:
    """Return the SVG with a bar for each row that has a peer, from the largest lead down."""
    with_peer = [record for record in results.with_fastest_peers(records) if record.peer]
    if not with_peer:
        raise ValueError("The chart needs a row that was timed beside a peer.")
    bars = [chart.Bar(record.name, record.peer, record.speedup) for record in with_peer]
    return chart.draw(sorted(bars, key=lambda bar: -bar.speedup), records[0].card)


def _content(name: str, records: Sequence[Record]) -> str:
    if name == "versions":
        first = records[0]
        versions = ", ".join(f"{package} {version}" for package, version in first.versions.items())
        return f"Every row was measured at commit {first.commit}, on one {first.card}, with {versions}."
    if name not in tables.TABLES:
        raise ValueError(f"A page asks for the table `{name}`. The tables are {', '.join(tables.TABLES)}.")
    lines = list(tables.TABLES[name](records))
    if not lines:
        raise ValueError(f"The table `{name}` has no figure. Measure one of its rows, or remove it from its page.")
    return tables.markdown(lines)


if __name__ == "__main__":
    typer.run(main)
