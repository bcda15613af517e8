"""Starts the processes that run benchmarks, and goes on past one that hangs or crashes."""

import contextlib
import importlib
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, BinaryIO

from benchmarks.harness.options import Options
from benchmarks.harness.placing import Placing, launcher
from benchmarks.harness.worker import EVERYONE, Job, Task
from jax_custom_ar._measure.results import Report

# Each costs seconds, so a job that keeps dying is given up.
_MOST_DEATHS = 4
_LAST_LINES = 12


class Died(Exception):
    """Its text is what the first process to fail printed last."""


def plan(catalogue: str, names: Sequence[str], options: Options) -> list[list[Task]]:
    """The tasks of each job. Raises ValueError if one cannot run."""
    jobs: dict[tuple[Placing, int], list[Task]] = {}
    for name in names:
        benchmark = importlib.import_module(catalogue).BENCHMARKS[name]
        placing = benchmark.placing
        for case in options.cases(benchmark.cases):
            try:
                placing.check(case, options)
            except ValueError as error:
                raise ValueError(f"{name} cannot run: {error}") from None
            jobs.setdefault((placing, case.world * placing.by_world), []).append(Task(name, case))
    return [sorted(tasks, key=lambda task: task.case.world) for tasks in jobs.values()]


def _whole_events(log: BinaryIO) -> Iterator[str | Report]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            place = log.tell()
            yield pickle.load(log)
    log.seek(place)


def _events(job: Job, keywords: dict[str, Any]) -> Iterator[str | Report]:
    order = job.log.with_name("job")
    order.write_bytes(pickle.dumps(job))
    job.log.write_bytes(b"")
    command = [sys.executable, "-m", "benchmarks.harness.worker", str(order)]
    heard, done, patience = time.monotonic(), False, job.options.patience
    with job.log.open("rb") as log, ThreadPoolExecutor(1) as pool:
        running = pool.submit(launcher.launch, command, timeout=1e9, grace=3, **keywords)
        try:
            while not done and time.monotonic() < heard + patience:
                done = bool(wait([running], timeout=0.2).done)
                for event in _whole_events(log):
                    heard = time.monotonic()
                    yield event
        finally:
            launcher.cancelled.set()
            wait([running])
            launcher.cancelled.clear()
    if not done:
        raise Died(f"nothing ended for {patience:g} s")
    failed = (result for result in running.result() if result.returncode)
    if first := min(failed, key=lambda r: r.returncode == launcher.TIMED_OUT, default=None):
        printed = "\n".join(line[:300] for line in first.stdout.splitlines()[-_LAST_LINES:])
        raise Died(f"its process ended with status {first.returncode}\n{printed}".strip())


def run(catalogue: str, tasks: Sequence[Task], options: Options) -> Iterator[tuple[Task, Report]]:
    """Each task of a job with its results, as they come."""
    placing = importlib.import_module(catalogue).BENCHMARKS[tasks[0].name].placing
    keywords, left = placing.launch(tasks[0].case.world, options), list(tasks)
    failures: list[str] = []  # of the first task that is left
    for _ in range(_MOST_DEATHS):
        running = ""
        try:
            with tempfile.TemporaryDirectory() as folder:
                for event in _events(
                    Job(catalogue, left[:], options, Path(folder, "log")), keywords
                ):
                    if isinstance(event, str):
                        running = event
                        continue
                    yield (
                        left.pop(0),
                        Report(event.machine, event.results, failures + event.failures),
                    )
                    failures = []
        except Died as death:
            if left:
                failures.append(f"{running or EVERYONE} on {left[0].case}: {death}")
            if left and running:
                left[0] = left[0]._replace(without=(*left[0].without, running))
            elif left:
                yield left.pop(0), Report({}, [], failures)
                failures = []
        if not left:
            return
    for task in left:
        failures.append(f"{task.case} did not run, as its job had died {_MOST_DEATHS} times")
        yield task, Report({}, [], failures)
        failures = []
