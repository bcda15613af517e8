"""Lists each option's worst time over the plain fused call's. The ranks share one GPU."""

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks import hosted, toolchain
from benchmarks.cliffs.driver import Case, Timing, case_of, measure
from jax_custom_ar import Topology
from jax_custom_ar._planner._strategies import Request, choose

# benchmarks/cliffs/options.cc gives these their meaning.
OPTIONS = (
    *("float32_weight", "bias", "weight_offset", "round_before_weight", "eps_operand", "float16"),
    *("multicast", "float32_weight+wide_norm", "float32_residual", "sandwich", "layer_norm"),
    *("fp8", "dynamic_fp8", "dynamic_fp8_128", "powers_of_two", "dynamic_int8"),
    *("mxfp8", "nvfp4", "mxfp4"),
)
_MEAN_TARGET, _WORST_TARGET = 1.2, 1.4
_WORLDS = (1, 2, 4, 8)
_ROWS = (1, 4, 16, 32, 64, 128, 256)
_COLUMNS = (2880, 4096, 5120, 7168, 8192)


def cases(worlds: Iterable[int], rows: Iterable[int], columns: Iterable[int]) -> Iterator[Case]:
    for world, m, h in itertools.product(worlds, rows, columns):
        plan = choose(Topology(world, "nvswitch"), Request("deterministic", rows=m, columns=h))
        yield Case(plan.exchange.id, world, m, h)


def report(timings: list[Timing]) -> Iterator[str]:
    """A line for each option: its geometric mean, its worst case, and if it meets its target."""
    chosen = [t for t in timings if t["chosen"]]
    plain = {case_of(t): t["us"] for t in chosen if t["option"] == "plain"}
    yield f"{'option':26}mean  worst target     worst case, µs"
    for option in dict.fromkeys(t["option"] for t in chosen if t["option"] != "plain"):
        us = {case_of(t): t["us"] for t in chosen if t["option"] == option}
        ratios = {case: us[case] / plain[case] for case in us}
        mean, worst = (
            statistics.geometric_mean(ratios.values()),
            max(ratios, key=ratios.__getitem__),
        )
        verdict = "met" if mean <= _MEAN_TARGET and ratios[worst] <= _WORST_TARGET else "NOT MET"
        yield (
            f"{option:25} {mean:<6.2f}{ratios[worst]:<6.2f}{verdict:11}"
            f"{worst}: {us[worst]:.2f} against {plain[worst]:.2f}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("--options", nargs="+", default=OPTIONS, help="join several with +")
    parser.add_argument("--worlds", nargs="+", type=int, default=_WORLDS, help="1 is rms_norm")
    parser.add_argument("--rows", nargs="+", type=int, default=_ROWS)
    parser.add_argument("--columns", nargs="+", type=int, default=_COLUMNS)
    parser.add_argument("--sweep", action="store_true", help="other launch shapes too, for --json")
    parser.add_argument("--driver", type=Path, help="use a driver that is built already")
    parser.add_argument("--timeout", type=float, default=300, help="in seconds")
    parser.add_argument("--json", type=Path, help="write every timing here")
    given = parser.parse_args()
    driver = given.driver or toolchain.build("cliffs")
    wanted = cases(given.worlds, given.rows, given.columns)
    command = hosted.command(driver, *["--sweep"] * given.sweep)
    card, timings, complete = measure(command, wanted, given.options, given.timeout)
    if given.json:
        given.json.write_text(json.dumps({"version": 1, "card": card, "timings": timings}) + "\n")
    print(f"Over the plain bfloat16 call; ranks share one {card}", *report(timings), sep="\n")
    if not complete:
        print("some cases failed or ran out of time", file=sys.stderr)
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
