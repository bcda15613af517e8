"""A `Report` as tables and as a plot."""

import collections
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax_custom_ar._base import _text
from jax_custom_ar._measure import ratios, sweep
from jax_custom_ar._measure.results import Report, Result
from jax_custom_ar._measure.workloads import QUANTS

MEASURED = ("device", "host")
Table = Callable[[Sequence[str], Sequence[Sequence[object]], int], str]


def title(report: Report) -> str:
    """Says whether the figures are measured, simulated or neither, and on what."""
    clocks = dict.fromkeys(result.clock for result in report.results)
    if clocks and clocks.keys().isdisjoint(MEASURED):
        return f"{' and '.join(clocks).capitalize()}, not measured"
    modes = dict.fromkeys(result.mode for result in report.results)
    kind = "Simulated" if "mirrored" in modes else "Measured"
    machine = report.machine
    if not report.results:
        return "Nothing was timed"
    if set(modes) == {"none"}:
        return f"Measured on {machine.get('cores')} CPU cores"
    return f"{kind} on {machine['card']} (ranks: {', '.join(modes)}), jax {machine['jax']}"


def notes(report: Report) -> list[str]:
    shared = [result for result in report.results if result.shared_gpu]
    found = []
    if shared:
        worlds = ", ".join(map(str, sorted({result.world for result in shared})))
        found.append(f"W = {worlds}: {sweep.SHARED_GPU}")
    if any(result.mode == "vmap" and result.contender == "psum" for result in shared):
        found.append("Under vmap psum is a sum in one GPU's memory, with no exchange at all.")
    links = dict.fromkeys(result.link for result in report.results if result.mode == "mirrored")
    return found + [f"One rank has the GPU, and its link is {link}." for link in links]


def summary(summaries: Iterable[ratios.Summary], table: Table = _text.table) -> str:
    lines = []
    for each in summaries:
        case = each.worst.ours.case
        worst = f"{case.pattern}, " * (each.pattern == "all")
        worst += f"W={case.world}, {case.rows} x {case.columns}"
        lines.append([*each[:3], len(each.ratios), f"{each.mean:.2f}", each.worst, worst])
    return table(["work", "time of", "over", "cases", "mean", "worst", "at"], lines, 3)


def _line(result: Result, against: Sequence[ratios.Ratio | None]) -> list[object]:
    name, label = result.contender, " (shared GPU)" * result.shared_gpu
    is_all_reduce = result.pattern in QUANTS and result.world > 1 and result.us > 0
    return [
        name if result.exchange in (None, name) else f"{name}: {result.exchange}",
        *(getattr(result, field) for field in ("pattern", "dtype", "world", "rows", "columns")),
        _text.microseconds(result.us, result.spread_us, result.clock),
        f"{result.bus_gb_per_s:.1f}" if is_all_reduce else "-",
        *(f"{ratio}{label}" if ratio else "-" for ratio in against),
    ]


def table(report: Report) -> str:
    """A line for each case and family, and then each ratio's mean and worst case."""
    results = ratios.fastest(report.results)
    names = list(dict.fromkeys(result.family for result in results if result.baseline))
    found = {(ratio.ours, ratio.baseline.family): ratio for ratio in ratios.ratios(results)}
    lines = [_line(result, [found.get((result, name)) for name in names]) for result in results]
    header = ["contender", "pattern", "dtype", "W", "m", "h", "us", "bus GB/s"]
    parts = [title(report), _text.table(header + [f"/ {name}" for name in names], lines, left=3)]
    legend = ["us is the median ± the distance between quartiles. A ratio under 1 is faster."]
    if found:
        parts.append(summary(ratios.summaries(results)))
        legend.append("A mean is geometric.")
    if any(result.clock == "host" for result in results):
        legend.append("* by the host's clock, so it may include waiting for the host.")
    legend += [f"{name}: {sweep.BASELINES[name]}." for name in names if name in sweep.BASELINES]
    failures = [f"FAILED {failure}" for failure in report.failures]
    return "\n\n".join([*parts, "\n".join([*legend, *notes(report), *failures])])


def figure_class(path: pathlib.Path) -> Any:
    """matplotlib's `Figure`, once it is known to be able to write `path`."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib; install jax_custom_ar[plot]") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot is {path}; end its name in .png, .svg or .pdf")
    return Figure


def plot(report: Report, path: pathlib.Path) -> None:
    """Time against rows, in a panel for each pattern, dtype, W and h."""
    panels: dict[str, dict[str, list[Result]]] = collections.defaultdict(dict)
    for r in ratios.fastest(report.results):
        panel = f"{r.pattern}, {r.dtype}, W={r.world}, h={r.columns}"
        panels[panel].setdefault(r.family, []).append(r)
    across = max(1, min(len(panels), 4))
    down = max(1, -(-len(panels) // across))
    figure = figure_class(path)(figsize=(max(4 * across, 8), 3 * down + 1), layout="constrained")
    colours = list(dict.fromkeys(result.family for result in report.results))
    for index, (panel, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, index + 1, xscale="log", yscale="log")
        for name, results in curves.items():
            points = sorted((r for r in results if r.us > 0), key=lambda r: r.rows)
            axes.errorbar(
                [r.rows for r in points],
                [r.us for r in points],
                [r.spread_us / 2 for r in points],
                fmt="s--" if results[0].baseline else "o-",
                color=f"C{colours.index(name)}",
                label=name,
            )
        axes.set(title=panel, xlabel="rows", ylabel="µs")
        axes.legend()
    figure.suptitle("\n".join([title(report), *notes(report)]), fontsize="medium")
    figure.savefig(path)
