"""Runs driver.cu, and starts it again without a contender that has hung or was wrong."""

import collections
import dataclasses
import json
import os
import subprocess
import time
from collections.abc import Iterable
from typing import Any

from benchmarks.peer.suites import Case

Timing = dict[str, Any]
# Each costs seconds, so contenders that share a kernel are left out for good after this many.
_MOST_FAILURES = 4
# Each rank's stream needs a hardware queue of its own, and no kernel may load while one spins.
_VARIABLES = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "CUDA_MODULE_LOADING": "EAGER"}


@dataclasses.dataclass
class Results:
    card: str = "GPU"
    timings: dict[Case, list[Timing]] = dataclasses.field(default_factory=dict)
    failures: list[str] = dataclasses.field(default_factory=list)


def measure(driver: list[str], wanted: Iterable[Case], timeout: float) -> Results:
    results, left, end = Results(), collections.deque(wanted), time.monotonic() + timeout
    skipped: dict[Case, list[str]] = collections.defaultdict(list)
    strikes: collections.Counter[str] = collections.Counter()
    while left and (seconds := end - time.monotonic()) > 0:
        lines = "".join(f"{' '.join(map(str, c))} |{'|'.join(skipped[c])}|\n" for c in left)
        failure = _run(driver, lines, seconds, left, results)
        if not left or time.monotonic() >= end:
            break
        name = failure["failed"]
        results.failures.append(f"{left[0]}: {name or 'the driver'}: {failure['why']}")
        family = name.partition(":")[0]
        strikes[family] += 1
        if name:
            skipped[left[0]].append(name)
        else:
            left.popleft()
        if strikes[family] == _MOST_FAILURES:
            if not name:
                break
            results.failures.append(f"{family} is left out from here on")
            for case in left:
                skipped[case].append(family)
    if left:
        results.failures.append(f"{len(left)} cases did not run, from {left[0]} on")
    return results


def _run(
    driver: list[str], lines: str, seconds: float, left: collections.deque[Case], results: Results
) -> dict[str, str]:
    """Moves the cases that one process finishes from `left` to `results`. Returns its failure."""
    done = subprocess.run(
        ["timeout", "--signal=KILL", str(seconds), *driver],
        input=lines,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | _VARIABLES,
    )
    timings: list[Timing] = []
    for line in done.stdout.splitlines():
        # A library may log here, and a killed driver may leave half a line.
        if not (line.startswith("{") and line.endswith("}")):
            continue
        record: dict[str, Any] = json.loads(line)
        if "failed" in record:
            return record
        if "card" in record:
            results.card = record["card"]
        elif "done" in record:
            results.timings[left.popleft()], timings = timings, []
        else:
            timings.append(record)
    return {"failed": "", "why": f"ended with status {done.returncode}"}
