"""Measures the speed targets on one GPU, where the ranks are a `vmap` axis.

python -m benchmarks.targets [names] --json FILE
"""

import argparse
import contextlib
import dataclasses
import json
import pathlib
import statistics
import sys
import time
import traceback
from typing import Any

import jax_custom_ar as car
from benchmarks import sections
from jax_custom_ar._base import _text
from jax_custom_ar._measure import machine, timing

_ISLANDS = car.Topology(4, "pcie", islands=((0, 1), (2, 3)))
_CONNECT: dict[str, dict[str, Any]] = {
    "family": {"multicast": True},
    "islands": {"topology": _ISLANDS},
}


def _measure(name: str, tiny: bool, rounds: int, record: dict[str, Any]) -> None:
    rows = dict(sections.section(name, tiny)())
    races = list(rows.values())
    with contextlib.ExitStack() as stack:
        for ranks in {race.ranks for race in races if race.ranks.world > 1}:
            stack.enter_context(ranks.connect(timeout=20 if tiny else 3, **_CONNECT.get(name, {})))
        for label, outcome in zip(rows, timing.measure(races, rounds), strict=True):
            timings = {k: dataclasses.asdict(t) for k, t in outcome.timings.items()}
            names = list(outcome.race.contenders)
            row = {"case": label, "contenders": names, "timings": timings}
            record["rows"].append(row | {"failures": outcome.failures})


def _report(record: dict[str, Any]) -> str:
    if not record["rows"]:
        return ""
    names = record["rows"][0]["contenders"]
    lines, ratios, extras = [], [], []
    for row in record["rows"]:
        timings = [row["timings"].get(name) for name in names]
        cells = [
            _text.microseconds(t["us"], t["spread_us"], t["clock"]) if t else "failed"
            for t in timings
        ]
        ratio = "-"
        if all(t and t["us"] > 0 for t in timings[:2]):
            ratios.append(timings[0]["us"] / timings[1]["us"])
            extras.append(timings[0]["us"] - timings[1]["us"])
            ratio = f"{ratios[-1]:.2f}"
        lines.append([row["case"], *cells, ratio])
    parts = [_text.table(["case", *names, "ratio"], lines)]
    if len(ratios) > 1:
        parts.append(
            f"{names[0]}/{names[1]}: {min(ratios):.2f} to {max(ratios):.2f}, geometric mean "
            f"{statistics.geometric_mean(ratios):.2f}; mean difference "
            f"{statistics.mean(extras):+.2f} us"
        )
    failures = {why: row["case"] for row in record["rows"] for why in row["failures"].values()}
    return "\n".join(parts + [f"{case}: {why}" for why, case in list(failures.items())[:4]])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(sections.NAMES)}")
    parser.add_argument("--json", type=pathlib.Path, help="written again after each section")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="samples for a median")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that it runs")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(sections.NAMES):
        parser.error(f"no section is called {min(unknown)}; use {', '.join(sections.NAMES)}")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; use at least 1")
    names = options.names or sections.NAMES
    if "family" in names:
        names = [*names, "islands"]

    report: dict[str, Any] = {"machine": machine.describe(), "ranks": "vmap", "sections": {}}
    print(
        f"{report['machine']['card']}, all ranks on it. us a call ± spread; * is the host's clock"
    )
    failed = False
    for name in dict.fromkeys(names):
        record: dict[str, Any] = {"rows": [], "error": None}
        report["sections"][name] = record
        start = time.perf_counter()
        try:
            _measure(name, options.tiny, options.rounds, record)
        except Exception:
            record["error"] = traceback.format_exc()
        record["seconds"] = time.perf_counter() - start
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
        print(f"\n{name} ({record['seconds']:.0f} s): {sections.section(name, False).__doc__}")
        print(_report(record), (record["error"] or "")[-800:], sep="\n", end="", flush=True)
        failed |= bool(record["error"]) or any(row["failures"] for row in record["rows"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
