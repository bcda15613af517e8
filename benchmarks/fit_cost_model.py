"""Fits the cost model's constants to the published timings in data/, and prints them.

    python -m benchmarks.fit_cost_model

The output is the FITTED table of jax_custom_ar/_planner/_cost_model.py, then the model's error.
"""

import statistics
from collections import defaultdict

import numpy as np

from benchmarks import rivals
from jax_custom_ar._planner._cost_model import Line, predict_us
from jax_custom_ar._planner._exchanges import EXCHANGES
from jax_custom_ar._planner._topology import Topology

SYSTEMS = {"hopper": ("h100_sxm", "h200_sxm"), "blackwell": ("b200_sxm",)}
CARDS = {"hopper": "H100", "blackwell": "B200"}
WORLDS = (2, 4, 8)
MIB = 2**20

# The file does not say which algorithm ran, so each is fitted where it is the usual choice.
ONE_SHOT_UP_TO = {2: 16 * MIB, 4: MIB // 2, 8: MIB // 4}
TWO_SHOT_FROM = {4: MIB, 8: MIB // 2}
# Past this size most of the libraries' times are NCCL's: they hand the message over.
CUSTOM_UP_TO = 16 * MIB
# NCCL changes protocol near here, and one line cannot follow both sides.
NCCL_BEND = 4 * MIB

Points = list[tuple[int, float]]


def published(family: str, world: int, *, nccl: bool) -> Points:
    """(bytes, µs) on each system of the family: NCCL's time, or the best custom kernel's."""
    each = (rivals.published(system, world, nccl=nccl).items() for system in SYSTEMS[family])
    return [point for points in each for point in points if nccl or point[0] <= CUSTOM_UP_TO]


def fit_line(exchange: str, world: int, points: Points) -> Line:
    """Least squares on the relative error, so that small messages count as much as large ones."""
    sizes, us = np.array(points).T
    slope, latency = np.polyfit(sizes * EXCHANGES[exchange].sent_per_byte(world), us, 1, w=1 / us)
    return Line(round(float(latency), 2), round(1e-3 / float(slope)))


def fit() -> dict[tuple[str, str], dict[int, Line]]:
    fitted: dict[tuple[str, str], dict[int, Line]] = defaultdict(dict)
    for family in SYSTEMS:
        for world in WORLDS:
            custom = published(family, world, nccl=False)
            nccl = published(family, world, nccl=True)
            ranges = {
                "one_shot": [p for p in custom if p[0] <= ONE_SHOT_UP_TO[world]],
                # Two ranks send as much in two shots as in one, so no library times two-shot.
                "two_shot": [p for p in custom if world > 2 and p[0] >= TWO_SHOT_FROM[world]],
                "psum_small": [p for p in nccl if p[0] <= NCCL_BEND],
                "psum_large": [p for p in nccl if p[0] > NCCL_BEND],
            }
            for name, points in ranges.items():
                if points:
                    exchange = "psum" if name.startswith("psum") else name
                    fitted[family, name][world] = fit_line(exchange, world, points)
    return dict(sorted(fitted.items()))


def errors(family: str, *, nccl: bool) -> list[float]:
    """The packaged model's relative error at each published point that the fit used."""
    exchanges = ("psum",) if nccl else ("one_shot", "two_shot")
    found = []
    for world in WORLDS:
        node = Topology(world, "nvswitch", card=CARDS[family])
        for size, us in published(family, world, nccl=nccl):
            found.append(abs(min(predict_us(e, world, size, node) for e in exchanges) / us - 1))
    return found


def error_table() -> list[str]:
    rows = []
    for family in SYSTEMS:
        for name, nccl in (("best custom kernel", False), ("NCCL", True)):
            found = errors(family, nccl=nccl)
            median, worst = statistics.median(found), max(found)
            rows.append(f"| {family.title()}, {name} | {len(found)} | {median:.1%} | {worst:.0%} |")
    return rows


def main() -> None:
    for key, lines in fit().items():
        cells = ", ".join(f"{world}: Line{tuple(line)}" for world, line in lines.items())
        print(f"    {key}: {{{cells}}},")
    print("\n| Published timings | Points | Median error | Worst |\n|---|---|---|---|")
    print("\n".join(error_table()))


if __name__ == "__main__":
    main()
