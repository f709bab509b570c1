"""Writes a results file into the tables of docs/benchmarks.md, and redraws the chart."""

import argparse
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from benchmarks import chart, results
from benchmarks.results import Result, table_line

_PAGE = chart.DOCS / "benchmarks.md"
# A comment that names the table, its two lines of heading, and its rows.
_TABLE = re.compile(r"(<!-- results: (\w+) -->\n\n(?:\|.*\n){2})(?:\|.*\n)*")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=results.FILE)
    path = parser.parse_args().results
    if not path.is_file():
        parser.error(f"there is no results file at {path}")
    found, page = results.latest(path), _PAGE.read_text()
    tables = {name for _, name in _TABLE.findall(page)}
    if missing := {result.table for result in found} - tables - {results.AGAINST}:
        parser.error(f"{_PAGE} has no table marked <!-- results: {missing.pop()} -->")

    def refreshed(table: re.Match[str]) -> str:
        heading, name = table.groups()
        own = [result for result in found if result.table == name]
        lines = list(_LAYOUTS.get(name, _side_by_side)(own))
        print(f"{name}: {len(lines)} rows" if lines else f"{name}: no results, so left as it is")
        return heading + "".join(f"{line}\n" for line in lines) if lines else table[0]

    _PAGE.write_text(_TABLE.sub(refreshed, page))
    chart.draw()


def _side_by_side(found: list[Result]) -> Iterator[str]:
    return map(Result.line, found)


def _line_for_each_figure(found: list[Result]) -> Iterator[str]:
    for result in found:
        yield table_line(result.figure, *result.medians(), f"{result.ratio:.2f}x")


def _column_for_each_figure(found: list[Result]) -> Iterator[str]:
    for work, figures in groupby(found, lambda result: result.work):
        yield table_line(work, *(f"{r.medians()[0]} {r.figure.split()[-1]}" for r in figures))


_LAYOUTS = {
    "memory": _line_for_each_figure,
    "scale": _line_for_each_figure,
    "segments": _line_for_each_figure,
    "columns": _line_for_each_figure,
    "extremes": _column_for_each_figure,
}

if __name__ == "__main__":
    main()
