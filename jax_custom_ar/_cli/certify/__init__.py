"""Test, soak, time and tune this node, and write one file that can go with a report."""

import argparse
import dataclasses
import getpass
import pathlib
import socket
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from typing import Any

from jax_custom_ar._base import _compat
from jax_custom_ar._cli import arguments
from jax_custom_ar._cli.certify import steps
from jax_custom_ar._cli.certify.worker import Worker
from jax_custom_ar._measure import report, sweep
from jax_custom_ar._measure.certificate import FAULTS, OUTCOMES, Certificate, Step, anonymous
from jax_custom_ar._peers._rendezvous import Rendezvous

_EXIT_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_world(parser)
    add("--output", type=arguments.output_file, metavar="FILE", help="default: certificate.json")
    add("--quick", action="store_true", help="fewer and smaller cases")
    add(
        "--limit",
        type=arguments.positive,
        default=420,
        metavar="SECONDS",
        help="after which a step counts as hung (default: %(default)s)",
    )
    add("--show", metavar="FILE", help="print a stored certificate, and run nothing")
    add(
        "--tuning", type=arguments.output_file, metavar="FILE", help="add the timings to this table"
    )


def _progress(line: str) -> None:
    if _compat.job()[0] == 0:
        print(line, file=sys.stderr, flush=True)


def _anonymiser(rendezvous: Rendezvous) -> Callable[[str], str]:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = ""
    hosts, users = zip(*rendezvous.exchange([socket.gethostname(), user]).values(), strict=True)
    return lambda text: anonymous(text, hosts, users)


def _merged(answers: dict[int, list[str]]) -> tuple[str, str]:
    """The worst of the processes' outcomes, and what each that had a fault says about it."""
    outcome = max((outcome for outcome, _ in answers.values()), key=OUTCOMES.index)
    if outcome not in FAULTS or len(answers) == 1:
        return outcome, answers[0][1]
    faults = {detail: process for process, (own, detail) in answers.items() if own in FAULTS}
    return outcome, "\n".join(f"in process {p}, {detail}" for detail, p in faults.items())


def _cleaned(fields: dict[str, Any], clean: Callable[[str], str]) -> dict[str, Any]:
    if timings := fields.get("bench"):
        return fields | {"bench": timings | {"failures": list(map(clean, timings["failures"]))}}
    return fields


def _certify(options: argparse.Namespace, rendezvous: Rendezvous, log: pathlib.Path) -> Certificate:
    found, clean, worker = Certificate(options.quick, steps.NAMES), _anonymiser(rendezvous), None
    try:
        for number, name in enumerate(steps.NAMES, 1):
            _progress(f"[{number}/{len(steps.NAMES)}] {name}")
            started, worker = time.monotonic(), worker or Worker(rendezvous, log, options.limit)
            passed = tuple(step.name for step in found.steps if step.outcome == "passed")
            order = steps.Order(name, options.world, options.quick, passed)
            answer = worker.ask(order, lambda line: _progress(f"  {line}"))
            outcome, detail = _merged(rendezvous.exchange([answer.outcome, clean(answer.detail)]))
            found = dataclasses.replace(found, **_cleaned(answer.fields, clean))
            found.steps.append(Step(name, outcome, round(time.monotonic() - started, 1), detail))
            _progress(f"  {outcome} in {found.steps[-1].seconds:.0f} s")
            if _compat.job()[0] == 0:
                found.save(options.output)
            if outcome in FAULTS:
                # Its CUDA context may be dead, and its peers may be stuck.
                worker.stop(0)
                worker = None
                if name == "connect":
                    break
    finally:
        if worker:
            worker.stop(0 if sys.exception() else _EXIT_SECONDS)
    return found


def _summary(found: Certificate) -> str:
    lines = [", ".join(f"{name} {value}" for name, value in found.machine.items()), ""]
    for step in found.steps:
        detail = textwrap.indent(step.detail, " " * 33).strip()
        lines.append(f"{step.name:<20}{step.outcome:<13}{detail}")
    if timings := found.timings():
        lines += ["", report.table(timings)]
    elif found.machine.get("shared_gpu"):
        lines += ["", sweep.SHARED_GPU]
    verdict = "The quick checks passed." if found.quick else "This node passed."
    return "\n".join([*lines, "", *([f"PROBLEM: {p}" for p in found.problems] or [verdict])])


def _check_output(path: pathlib.Path) -> str | None:
    try:
        if path.exists() and path.stat().st_size:
            Certificate.load(path)
    except ValueError as error:
        return f"--output would overwrite another file: {error}"
    return None


def _run_steps(options: argparse.Namespace) -> Certificate:
    if options.world == 1:
        raise ValueError("--world is 1; an all-reduce needs at least 2 ranks")
    options.output = options.output or arguments.output_file("certificate.json")
    if options.tuning and options.tuning.resolve() == options.output.resolve():
        raise ValueError(f"--output and --tuning are both {options.output}")
    me, processes, _ = _compat.job()
    rendezvous = Rendezvous("certify", range(processes), 2 * options.limit + 60, me)
    if problem := rendezvous.exchange(_check_output(options.output))[0]:
        raise ValueError(problem)
    if len({str(v) for v in rendezvous.exchange([options.world, options.quick]).values()}) > 1:
        raise ValueError("the processes differ in --world or --quick; give all the same command")
    with tempfile.TemporaryDirectory() as folder:
        return _certify(options, rendezvous, pathlib.Path(folder, "log"))


def run(options: argparse.Namespace) -> int:
    found = Certificate.load(options.show) if options.show else _run_steps(options)
    print(_summary(found))
    if not options.show:
        print(f"Wrote {options.output}")
    if options.tuning and _compat.job()[0] == 0:
        table = found.table()
        if table is None:
            raise RuntimeError(f"{options.tuning} was not written, as the step tune did not pass")
        table.save(options.tuning)
        print(f"To use the timings, set JAX_CUSTOM_AR_TUNING={options.tuning.resolve()}")
    return int(bool(found.problems))
