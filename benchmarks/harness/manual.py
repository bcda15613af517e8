"""Writes stored results into the manual, between the marks that a page has for them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness.benchmark import Benchmark
from jax_custom_ar._base import _text
from jax_custom_ar._measure import ratios, report
from jax_custom_ar._measure.results import Report

_BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _markdown(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 0) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def by_case(found: Report, figure: str, table: report.Table = _text.table) -> str:
    """A line for each case, and a column for each family."""
    cells: dict[str, dict[str, str]] = {}
    for r in ratios.fastest(found.results):
        case = f"{r.pattern}, W={r.world}, {r.rows} x {r.columns}"
        shown = f"{r.error:.1%}" if figure == "error" else _text.duration(r.us)
        cells.setdefault(case, {})[r.family] = shown
    names = list(dict.fromkeys(name for row in cells.values() for name in row))
    lines = [[case, *(row.get(name, "") for name in names)] for case, row in cells.items()]
    return table(["", *names], lines, 1)


def section(name: str, benchmark: Benchmark, found: Report) -> str:
    if benchmark.figure == "ratios":
        table = report.summary(ratios.summaries(found.results), _markdown)
    else:
        table = by_case(found, benchmark.figure, _markdown)
    said = [f"{report.title(found)}, by `python -m benchmarks {name}`.", *report.notes(found)]
    return f"{benchmark.about}\n\n{table}\n\n{' '.join(said)}\n"


def rewritten(page: Path, benchmarks: Mapping[str, Benchmark], folder: Path) -> str:
    """The page's text with the results that are in `folder`."""

    def block(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        return (
            f"{start}{section(name, benchmarks[name], Report.load(folder / f'{name}.json'))}{end}"
        )

    return _BLOCK.sub(block, page.read_text(encoding="utf-8"))
