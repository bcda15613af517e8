"""Profiles one prefill layer behind the simulated link, and draws when each kernel ran.

Usage, on a GPU: python -m benchmarks.timeline docs/timeline.svg
"""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import layers, link
from jax_custom_ar._cli import arguments
from jax_custom_ar._measure import report
from jax_custom_ar._measure.timing import Case

_CASE, _LINK = Case("prefill", 8, 4096, 8192), link.Link(2, 350)
_COLOURS = {"matmul": "#4477aa", "exchange": "#ee6677", "norm and other": "#bbbbbb"}


class Kernel(NamedTuple):
    name: str
    start_us: float
    us: float

    @property
    def kind(self) -> str:
        if "jax_custom_ar" in self.name and "Local" not in self.name:
            return "exchange"
        return "matmul" if "nvjet" in self.name or "gemm" in self.name else "norm and other"


def _kernels(program: Any, *args: Any) -> list[Kernel]:
    """Those of the last of some runs, which the host has queued in time."""
    runs = 4
    jax.block_until_ready(program(*args))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready([program(*args) for _ in range(runs)])
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = (line for plane in profile.planes if "GPU" in plane.name for line in plane.lines)
    events = sorted((e.start_ns, e.duration_ns, e.name) for line in lines for e in line.events)
    last = events[-len(events) // runs :]
    return [Kernel(name, (start - last[0][0]) / 1e3, ns / 1e3) for start, ns, name in last]


def profile() -> dict[str, list[Kernel]]:
    with link.mirrored(_CASE.world, _LINK, None, 20) as (ranks, check):
        programs = layers.long_programs(_CASE, ranks, 1)
        found = {n: _kernels(jax.jit(own.step), None, own.inputs) for n, own in programs.items()}
        check()
    return found


def draw(timelines: Mapping[str, Sequence[Kernel]], path: Path) -> None:
    figure = report.figure_class(path)(figsize=(9, 2.8), layout="constrained")
    axes = figure.subplots()
    for row, kernels in enumerate(timelines.values()):
        for kind, colour in _COLOURS.items():
            spans = [(kernel.start_us, kernel.us) for kernel in kernels if kernel.kind == kind]
            lane = row - 0.35 + 0.35 * (kind == "exchange"), 0.33
            label = kind if row == len(timelines) - 1 else None
            axes.broken_barh(spans, lane, facecolor=colour, edgecolor="white", lw=0.4, label=label)
    axes.set(yticks=range(len(timelines)), yticklabels=[*timelines], xlabel="µs")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.timeline", description=__doc__)
    parser.add_argument("picture", type=arguments.output_file)
    picture = parser.parse_args().picture
    draw(profile(), picture)
