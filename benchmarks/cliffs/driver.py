"""Runs driver.cc."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

Timing = dict[str, Any]


class Case(NamedTuple):
    exchange: str
    world: int
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.exchange} W={self.world} {self.rows}x{self.columns}"


def measure(
    driver: list[str], wanted: Iterable[Case], options: Iterable[str], timeout: float
) -> tuple[str, list[Timing], bool]:
    """The card, every timing, and whether all cases ran. The plain call is always timed."""
    names = dict.fromkeys(["plain", *options])
    lines = []
    for case in wanted:
        possible = [name for name in names if case.world > 1 or "multicast" not in name]
        lines.append(" ".join([*map(str, case), *possible]) + "\n")
    command = ["timeout", "--signal=KILL", str(timeout), *driver]
    done = subprocess.run(command, input="".join(lines), stdout=subprocess.PIPE, text=True)
    if done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL):
        print(f"the driver was killed; its --timeout was {timeout:g} s", file=sys.stderr)
    elif done.returncode < 0:
        print(f"the driver died of {signal.Signals(-done.returncode).name}", file=sys.stderr)
    if not done.stdout:
        sys.exit(f"the driver ended with status {done.returncode} before timing anything")
    first, *timings = map(json.loads, done.stdout.splitlines())
    return first["card"], timings, done.returncode == 0


def case_of(timing: Timing) -> Case:
    return Case(*(timing[name] for name in Case._fields))
