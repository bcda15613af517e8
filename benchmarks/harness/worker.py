"""A process that holds ranks. It runs a job's cases, and tells its parent of each in a file."""

import dataclasses
import faulthandler
import importlib
import itertools
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

import jax_custom_ar as car
from benchmarks.harness.benchmark import Benchmark
from benchmarks.harness.contenders import Ready
from benchmarks.harness.options import Options
from benchmarks.harness.placing import Site, launcher
from jax_custom_ar._measure import machine, timing
from jax_custom_ar._measure.results import Report
from jax_custom_ar._measure.timing import Case

EVERYONE = "every contender"
_THREADS_IN_A_JOB = 4


class Task(NamedTuple):
    """A benchmark's case, without the contenders that have ended a process on it."""

    name: str
    case: Case
    without: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Job:
    """Tasks with one placing. `catalogue` is the module that has their `BENCHMARKS`.

    The first process appends to `log`: a contender's name before that runs, and a `Report` after
    each task.
    """

    catalogue: str
    tasks: list[Task]
    options: Options
    log: Path

    def tell(self, event: str | Report) -> None:
        if jax.process_index() == 0:
            with self.log.open("ab") as log:
                log.write(pickle.dumps(event))


@dataclasses.dataclass
class _Unmade(Ready):
    """Stands for the contenders of a case that could not be set up, and fails in its turn."""

    error: Exception

    def compile(self) -> None:
        raise self.error


def _run(job: Job, benchmark: Benchmark, tasks: list[Task], site: Site) -> None:
    def races() -> Iterator[timing.Race]:
        for task in tasks:
            job.tell("")
            try:
                contenders = benchmark.contenders(task.case, site)
            except Exception as error:
                contenders = {EVERYONE: _Unmade(error)}
            kept = {name: c for name, c in contenders.items() if name not in task.without}
            yield timing.Race(site.ranks, task.case, kept)

    facts: dict[str, Any] = machine.describe() | {"cores": len(os.sched_getaffinity(0))}
    if site.driver:
        facts |= {"card": site.driver.card(), "platform": "gpu"}
    threads = _THREADS_IN_A_JOB if jax.process_count() > 1 else None
    benchmark.foresee([task.case for task in tasks], site)
    for outcome in timing.measure(races(), job.options.rounds, job.tell, threads):
        job.tell("")
        site.check()
        report = Report(facts, [], [])
        report.add(outcome, site.setting, benchmark.baselines)
        job.tell(report)


def main(job: Job) -> None:
    faulthandler.enable()
    if launcher.PROCESS_VARIABLE in os.environ:
        launcher.join()
    if job.options.emulated:
        importlib.import_module("tests.emulator").install()
    warnings.simplefilter("error", car.FallbackWarning)
    warnings.simplefilter("ignore", car.NothingFusedWarning)  # Steps check their collectives.
    benchmarks = importlib.import_module(job.catalogue).BENCHMARKS
    placing = benchmarks[job.tasks[0].name].placing
    for world, of_world in itertools.groupby(job.tasks, lambda task: task.case.world):
        with placing.enter(world, job.options) as site:
            for name, tasks in itertools.groupby(of_world, lambda task: task.name):
                _run(job, benchmarks[name], list(tasks), site)


if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()))
