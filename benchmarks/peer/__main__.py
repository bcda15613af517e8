"""Compares our kernels with FlashInfer's. The ranks share one GPU, so no link is measured."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import hosted
from benchmarks.peer import report
from benchmarks.peer.build import FLASHINFER, build
from benchmarks.peer.driver import Timing, measure
from benchmarks.peer.suites import SUITES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peer", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: the first three")
    parser.add_argument("--sweep", action="store_true", help="also time our other launch shapes")
    parser.add_argument("--brief", action="store_true", help="short lines, and none for PDL")
    parser.add_argument(
        "--architecture", default="90a", help="what to build FlashInfer for; 90a or later"
    )
    parser.add_argument("--driver", type=Path, help="use a driver that is built already")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each suite")
    parser.add_argument("--json", type=Path, help="write every timing here")
    options = parser.parse_args()
    driver = options.driver or build(options.architecture)
    command = hosted.command(driver, *["--sweep"] * options.sweep)
    timings: dict[str, list[Timing]] = {}
    failures: dict[str, list[str]] = {}
    for suite in options.suite or list(SUITES)[:3]:
        results = measure(command, SUITES[suite](), options.timeout)
        timings[suite] = [t for contenders in results.timings.values() for t in contenders]
        failures[suite] = results.failures
        if options.json:
            stored = {"version": 2, "card": results.card, "peer": FLASHINFER}
            stored |= {"suites": timings, "failures": failures}
            options.json.write_text(json.dumps(stored) + "\n")
        spread = "" if options.brief else " ± interquartile range"
        print(
            f"\n{suite}: bfloat16, ranks share one {results.card}; our ratio, median µs{spread}",
            *report.table(results.timings, brief=options.brief),
            *(f"{suite}, {line}" for line in report.summary(results.timings)),
            *(f"{suite}, FAILED: {line}" for line in results.failures),
            sep="\n",
            flush=True,
        )
    return int(any(failures.values()))


if __name__ == "__main__":
    sys.exit(main())
