"""Reports each exchange's slope: how many µs a call gains for each µs of a link's delay.

The stamps that make the delay cost time too, so the slope is taken between two delays, and the
times themselves are not those of the real kernels.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import hosted, toolchain
from benchmarks.cliffs.driver import Case, Timing, case_of, measure

# Each exchange, and the most that its slope should be.
_TARGETS = {"one_shot": 1.2, "two_shot": 2.3, "fp8_wire": 2.3}


def report(timings: list[Timing], delays: tuple[float, float]) -> Iterator[str]:
    """A line for each exchange, option, world and width, with a slope for each number of rows."""
    us = {(case_of(t), t["option"], t["delay_us"]): t["us"] for t in timings}
    lines: dict[tuple[str, str, int, int], dict[int, float]] = {}
    for case, option, delay in us:
        if delay == delays[1] and (case, option, delays[0]) in us:
            gained = us[case, option, delays[1]] - us[case, option, delays[0]]
            slopes = lines.setdefault((case.exchange, option, case.world, case.columns), {})
            slopes[case.rows] = gained / (delays[1] - delays[0])
    rows = sorted({m for slopes in lines.values() for m in slopes})
    yield f"{'m':>36}" + "".join(f"{m:6}" for m in rows)
    for (exchange, option, world, columns), slopes in lines.items():
        cells = "".join(f"{slopes[m]:6.2f}" if m in slopes else "     -" for m in rows)
        verdict = "met" if max(slopes.values()) <= _TARGETS[exchange] else "NOT MET"
        yield f"{f'{exchange} {option} W={world} h={columns}':36}{cells}  {verdict}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.link", description=__doc__)
    parser.add_argument("--delays", nargs=2, type=float, default=(1, 3), help="in µs")
    parser.add_argument("--exchanges", nargs="+", choices=_TARGETS, default=_TARGETS)
    parser.add_argument("--options", nargs="+", default=(), help="as in benchmarks.cliffs")
    parser.add_argument("--worlds", nargs="+", type=int, default=(2, 4, 8))
    parser.add_argument("--rows", nargs="+", type=int, default=(1, 4, 16, 32, 64, 128, 256))
    parser.add_argument("--columns", nargs="+", type=int, default=(4096, 8192))
    parser.add_argument("--driver", type=Path, help="use a driver that is built already")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each delay")
    parser.add_argument("--json", type=Path, help="write every timing here")
    given = parser.parse_args()
    short, long = given.delays
    if not 0 <= short < long <= 1000:
        parser.error(f"--delays are {short} and {long}; pass a short and a longer one, up to 1000")
    driver = given.driver or toolchain.build("cliffs")
    sizes = itertools.product(given.exchanges, given.worlds, given.rows, given.columns)
    wanted = list(itertools.starmap(Case, sizes))
    timings, complete = [], True
    for delay in (short, long):
        flag = f"--delay={round(delay * 1000)}"
        card, found, ran = measure(
            hosted.command(driver, flag), wanted, given.options, given.timeout
        )
        timings += [t | {"delay_us": delay} for t in found]
        complete &= ran
    if given.json:
        given.json.write_text(json.dumps({"version": 1, "card": card, "timings": timings}) + "\n")
    print(f"Slopes between delays of {short} and {long} µs; ranks share one {card}")
    print(*report(timings, (short, long)), sep="\n")
    if not complete:
        print("some cases failed or ran out of time", file=sys.stderr)
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
