"""Writes stored results into the manual, between the marks that a page has for them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.harness.benchmark import Benchmark
from jax_custom_ar._base import _text
from jax_custom_ar._measure import ratios, report
from jax_custom_ar._measure.results import Report

_BLOCK = re.compile(r"(<!-- results: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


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


def _span(numbers: Iterable[int]) -> str:
    least, *_, most = 2 * sorted(numbers)
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def _lines(name: str, benchmark: Benchmark, found: Report, alone: bool) -> Iterator[list[str]]:
    """A line's label is whatever sets it apart from its benchmark's other lines."""
    summaries = ratios.summaries(found.results)
    if benchmark.figure == "patterns":
        summaries = [each for each in summaries if each.pattern != "all"]
    else:
        summaries = list({(each.contender, each.baseline): each for each in summaries}.values())
    for each in summaries:
        label = [each.pattern] * (benchmark.figure == "patterns")
        label += [each.contender] * (len({s.contender for s in summaries}) > 1)
        label += [f"over {each.baseline}"] * (len({s.baseline for s in summaries}) > 1)
        cases = [ratio.ours.case for ratio in each.ratios]
        yield [
            ", ".join(label) or (each.contender if alone else benchmark.about.removesuffix(".")),
            _span(case.world for case in cases),
            _span(case.rows for case in cases),
            f"{each.mean:.2f}",
            str(each.worst),
            *[f"`{name}`"] * (not alone),
        ]


def _joined(reports: Iterable[Report]) -> Report:
    first, *others = reports
    return Report(first.machine, [r for each in (first, *others) for r in each.results], [])


def _titles(reports: Iterable[Report]) -> str:
    """One for all the reports whose titles differ only in what a rank was."""
    alike: dict[str, list[Report]] = {}
    for each in reports:
        alike.setdefault(re.sub(r"\(ranks: .*\)", "", report.title(each)), []).append(each)
    return "; ".join(report.title(_joined(group)) for group in alike.values())


def section(benchmarks: Mapping[str, Benchmark], reports: Mapping[str, Report]) -> str:
    """One table for all of `reports`, and how they were made."""
    (first, found), alone = next(iter(reports.items())), len(reports) == 1
    if benchmarks[first].figure in ("us", "error"):
        table = by_case(found, benchmarks[first].figure, _markdown)
    else:
        header = ["Work", "Ranks", "Rows", "Mean", "Worst", *["Benchmark"] * (not alone)]
        lines = (_lines(name, benchmarks[name], each, alone) for name, each in reports.items())
        table = _markdown(header, list(itertools.chain(*lines)))
    made = f"{_titles(reports.values())}, by `python -m benchmarks {' '.join(reports)}`."
    about = f"{benchmarks[first].about}\n\n" * alone
    return f"{about}{table}\n\n{' '.join([made, *report.notes(_joined(reports.values()))])}\n"


def named_in(page: Path) -> list[str]:
    return [
        name for _, names, _ in _BLOCK.findall(page.read_text("utf-8")) for name in names.split()
    ]


def rewritten(page: Path, benchmarks: Mapping[str, Benchmark], folder: Path) -> str:
    """The page's text with the results that are in `folder`."""

    def block(match: re.Match[str]) -> str:
        start, names, end = match.groups()
        reports = {name: Report.load(folder / f"{name}.json") for name in names.split()}
        return f"{start}{section(benchmarks, reports)}{end}"

    return _BLOCK.sub(block, page.read_text(encoding="utf-8"))
