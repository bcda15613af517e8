"""Compares our kernels with FlashInfer's. The ranks share one GPU, so no link is measured."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.peer.build import FLASHINFER, build

Case = tuple[str, str, int, int, int]
Timing = dict[str, Any]
_CASE_FIELDS = ("exchange", "pattern", "world", "rows", "columns")
_USUAL_COLUMNS = (8192, 4096)
_OTHER_COLUMNS = (2880, 5120, 7168)


def cases(suite: str) -> Iterator[Case]:
    """`other` has widths and row counts that are no powers of two. `local` has no peer."""
    if suite == "local":
        for case in itertools.product(
            ("norm", "fp8", "nvfp4"), (1, 32, 128, 512, 8192), _USUAL_COLUMNS
        ):
            yield "none", case[0], 1, *case[1:]
        return
    for world in (2, 4, 8):
        if suite == "other":
            for columns in _OTHER_COLUMNS:
                yield from (("one_shot", "norm", world, rows, columns) for rows in (1, 3))
                yield "two_shot", "norm", world, 1001, columns
            continue
        sizes = [2**i for i in range(5) if 2**i * world <= 32]
        for pattern, columns in itertools.product(("norm", "fp8"), _USUAL_COLUMNS):
            for rows in sizes if suite == "one_shot" else (256, 1024, 4096):
                yield suite, pattern, world, rows, columns


def measure(
    driver: Path, wanted: Iterable[Case], sweep: bool, timeout: float
) -> tuple[str, list[Timing], bool]:
    """The card, every contender's timing, and whether all cases ran."""
    # Each rank's stream needs a hardware queue of its own, and no kernel may load while one spins.
    variables = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "CUDA_MODULE_LOADING": "EAGER"}
    done = subprocess.run(
        ["timeout", "--signal=KILL", str(timeout), driver, *["--sweep"] * sweep],
        input="".join(" ".join(map(str, case)) + "\n" for case in wanted),
        stdout=subprocess.PIPE,
        text=True,
        env=variables,
    )
    if not done.stdout:
        sys.exit(f"the driver ended with status {done.returncode} before timing anything")
    first, *timings = map(json.loads, done.stdout.splitlines())
    return first["card"], timings, done.returncode == 0


def report(timings: list[Timing]) -> None:
    """A line for each case and PDL setting, against FlashInfer at its best, then the means."""
    ratios: dict[str, list[float]] = {}
    for case, group in itertools.groupby(timings, lambda t: [t[name] for name in _CASE_FIELDS]):
        contenders = list(group)
        for ours in (t for t in contenders if t["library"] == "ours"):
            alike = [t for t in contenders if t["pdl"] == ours["pdl"]]
            peers = [t for t in alike if t["library"] == "flashinfer"]
            kind = f"{case[0]}, PDL {'on' if ours['pdl'] else 'off'}"
            line = "{} {} W={} m={} h={}".format(kind, *case[1:]).ljust(46) + _cell(ours)
            rivals = {"best": peers}
            if case[0] == "two_shot":
                rivals["no more blocks"] = [t for t in peers if t["blocks"] <= ours["blocks"]]
            for name, candidates in rivals.items():
                if best := min(candidates, key=lambda t: t["us"], default=None):
                    ratio = ours["us"] / best["us"]
                    ratios.setdefault(f"{kind}, FlashInfer with {name}", []).append(ratio)
                    line += f" | {name} {_cell(best)} {ratio:.2f}x"
            swept = [f"{t['setting']} {t['us']:.2f}" for t in alike if t["library"] == "swept"]
            print(line + "".join(f" | {text}" for text in swept))
    for name, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{name}: geometric mean {mean:.2f}x, worst {max(values):.2f}x, {len(values)} cases")


def _cell(timing: Timing) -> str:
    return f"{timing['us']:.2f}±{timing['spread']:.2f} µs ({timing['setting']})"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peer", description=__doc__)
    suites = ("one_shot", "two_shot", "other", "local")
    parser.add_argument("--suite", action="append", choices=suites, help="default: the first three")
    parser.add_argument("--sweep", action="store_true", help="also time our other launch shapes")
    parser.add_argument("--architecture", default="90a", help="what to build for; 90a or later")
    parser.add_argument("--driver", type=Path, help="use a driver that is built already")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each suite")
    parser.add_argument("--json", type=Path, help="write every timing here")
    options = parser.parse_args()
    driver = options.driver or build(options.architecture)
    results, complete = {}, True
    for suite in options.suite or suites[:3]:
        card, results[suite], ran = measure(driver, cases(suite), options.sweep, options.timeout)
        print(f"\n{suite}: bfloat16, ranks share one {card}; median ± interquartile range")
        report(results[suite])
        complete &= ran
        if options.json:
            stored = {"version": 1, "card": card, "peer": FLASHINFER, "suites": results}
            options.json.write_text(json.dumps(stored) + "\n")
    if not complete:
        print("some cases failed or ran out of time", file=sys.stderr)
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
