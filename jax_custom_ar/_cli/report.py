"""A `Report` as a table and as a plot."""

import collections
import pathlib
from typing import Any

from jax_custom_ar._base import _text
from jax_custom_ar._measure import sweep
from jax_custom_ar._measure.results import Report, Result


def _title(report: Report) -> str:
    modes = ", ".join(dict.fromkeys(result.mode for result in report.results))
    return f"Measured on {report.machine['card']} (ranks: {modes}), jax {report.machine['jax']}"


def _notes(report: Report) -> list[str]:
    shared = [result for result in report.results if result.shared_gpu]
    notes = []
    if shared:
        worlds = ", ".join(map(str, sorted({result.world for result in shared})))
        notes.append(f"W = {worlds}: {sweep.SHARED_GPU}")
    if any(result.mode == "vmap" and result.contender == "psum" for result in shared):
        notes.append("Under vmap psum is a sum in one GPU's memory, with no exchange at all.")
    return notes


def _ratio(result: Result, baseline: Result | None) -> str:
    if baseline is None or baseline is result or min(result.us, baseline.us) <= 0:
        return "-"
    return f"{result.us / baseline.us:.2f}{' (shared GPU)' if result.shared_gpu else ''}"


def table(report: Report) -> str:
    baselines = {(r.case, r.contender): r for r in report.results if r.baseline}
    names = list(dict.fromkeys(name for _, name in baselines))
    lines = [
        [
            r.contender if r.exchange in (None, r.contender) else f"{r.contender}: {r.exchange}",
            *r.case,
            _text.microseconds(r.us, r.spread_us, r.clock),
            f"{r.bus_gb_per_s:.1f}" if r.us > 0 and r.world > 1 else "-",
            *(_ratio(r, baselines.get((r.case, name))) for name in names),
        ]
        for r in report.results
    ]
    header = ["contender", "pattern", "dtype", "W", "m", "h", "us", "bus GB/s"]
    legend = ["us is the median ± the distance between quartiles. A ratio under 1 is faster."]
    if any(result.clock == "host" for result in report.results):
        legend.append("* by the host's clock, so it may include waiting for the host.")
    legend += [f"{name}: {sweep.BASELINES.get(name, 'a baseline')}." for name in names]
    body = _text.table(header + [f"/ {name}" for name in names], lines, left=3)
    failures = [f"FAILED {failure}" for failure in report.failures]
    return "\n".join([_title(report), "", body, "", *legend, *_notes(report), *failures])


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
    for r in report.results:
        title = f"{r.pattern}, {r.dtype}, W={r.world}, h={r.columns}"
        panels[title].setdefault(r.contender, []).append(r)
    across = max(1, min(len(panels), 4))
    down = max(1, -(-len(panels) // across))
    figure = figure_class(path)(figsize=(max(4 * across, 8), 3 * down + 1), layout="constrained")
    colours = list(dict.fromkeys(result.contender for result in report.results))
    for index, (title, curves) in enumerate(panels.items()):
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
        axes.set(title=title, xlabel="rows", ylabel="µs a call")
        axes.legend()
    figure.suptitle("\n".join([_title(report), *_notes(report)]), fontsize="medium")
    figure.savefig(path)
