"""The one test command: runs the suite in every way that this machine allows.

  python -m tests.run [WAY ...] [options] [pytest arguments]

Without a GPU the ways are default, plain-vmap, emulated-vmap, emulated-devices and
emulated-processes. With one they are vmap, processes, processes-mps and devices, and a skipped
test fails. --quick is a sample of three ways, none of which needs a GPU or the CUDA module.
"""

import argparse
import collections
import dataclasses
import json
import os
import shutil
import signal
import sys
import tempfile
import textwrap
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import launch

SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
QUICK_WAYS = ("default", "emulated-vmap", "emulated-devices")
_NOTHING_SELECTED = 5
_FAILURES_SHOWN = 12
# Compilers free and allocate so much that giving it back to the system costs a tenth of the time.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclasses.dataclass(frozen=True)
class Job:
    """One way's pytest run. The jobs of a lane run in turn, and lanes run side by side."""

    name: str
    lane: str
    arguments: tuple[str, ...]
    timeout: float
    workers: int = 1
    wrapper: tuple[str, ...] = ()
    launch_options: dict = dataclasses.field(default_factory=dict)


def cpu_jobs(cores):
    # Each time limit leaves room for twice the tests, on two cores that are half as fast.
    def job(name, arguments, timeout, workers, **launch_options):
        launch_options["variables"] = _KEEP_MEMORY
        return Job(name, "cpu", arguments, timeout, workers, launch_options=launch_options)

    def emulated(ranks, workers, **options):
        arguments = (f"--ranks={ranks}", "--kernels=emulated")
        return job(f"emulated-{ranks}", arguments, 1200, workers, **options)

    workers = min(cores, 4)
    return [
        job("default", (), 3000, workers),
        job("plain-vmap", ("--ranks=vmap", "-m", "not exhaustive"), 600, workers),
        emulated("vmap", workers),
        emulated("devices", workers),
        emulated("processes", 1, processes=2),
    ]


def _on_gpu(name, lane, ranks, *arguments, workers=1, wrapper=(), variables=(), **launch_options):
    arguments = (f"--ranks={ranks}", "--kernels=cuda", "--no-skips", *arguments)
    # A hang shows where it is, and a broken build does not go through every test.
    arguments += ("--override-ini=faulthandler_timeout=60", "--maxfail=40")
    variables = {"OPENBLAS_NUM_THREADS": "1"} | dict(variables)
    return Job(
        name, lane, arguments, 600, workers, wrapper, launch_options | {"variables": variables}
    )


def gpu_jobs(cores, gpus):
    # The test of 2^31 elements takes 22 GB on top of what XLA's pool already holds. The rest of an
    # 80 GB card is for the other ways.
    share = {"XLA_PYTHON_CLIENT_MEM_FRACTION": os.getenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")}
    vmap = _on_gpu("vmap", "vmap", "vmap", workers=min(max(cores // 2, 1), 7), variables=share)
    if gpus > 1:
        processes = _on_gpu("processes", "gpus", "processes", processes=min(gpus, 4))
        return [vmap, processes, _on_gpu("devices", "gpus", "devices")]
    # Each way's ranks divide the whole GPU, so two ways under MPS at once could starve each other.
    return [
        vmap,
        _on_gpu("processes", "processes", "processes", processes=4),
        _on_gpu("processes-mps", "mps", "processes", processes=4, mps=True),
        _on_gpu("devices", "mps", "devices", devices=8, mps=True),
    ]


def sanitizer_job(tool):
    places = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/cuda/bin"])
    program = shutil.which("compute-sanitizer", path=places) or "compute-sanitizer"
    wrapper = (program, "--tool", tool, "--error-exitcode", "86", "--print-limit", "30")
    # XLA probes the driver with calls that fail, and its pool would hide the ends of its buffers.
    wrapper += ("--report-api-errors", "no")
    # The tool crashes, under plain JAX too, if it follows the assemblers that XLA starts.
    wrapper += ("--target-processes", "application-only")
    # On a busy machine, Python takes more than the tool's ten seconds to reach CUDA.
    wrapper += ("--launch-timeout", "120")
    # XLA's autotuner compares buffers that it has not fully written, which initcheck reports.
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
    if tool == "initcheck":
        # It takes XLA's constants for unwritten, and so the counter of even a bare `fori_loop`.
        wrapper += ("--suppressions", str(launch.ROOT / "tests/data/initcheck_suppressions.xml"))
        # In a CUDA graph it checks a copy's source before the kernels that write that have run.
        flags += " --xla_gpu_enable_command_buffer="
    variables = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "XLA_FLAGS": flags}
    return _on_gpu(tool, tool, "vmap", "-m", "sanitize", wrapper=wrapper, variables=variables)


def read_outcomes(path):
    """Each test's outcome and message. It has failed if it failed or was cut off in any process."""
    latest, merged = {}, {}
    for text in path.read_text().splitlines():
        line = json.loads(text)
        key = line["test"], line["process"]
        if latest.get(key, ("", ""))[0] != "failed":
            latest[key] = line["outcome"], line["message"]
    for (test, _), (outcome, message) in latest.items():
        if outcome != "started" and merged.get(test, ("", ""))[0] != "failed":
            merged[test] = outcome, message
    for (test, _), (outcome, _) in latest.items():
        if outcome == "started" and merged.get(test, ("", ""))[0] != "failed":
            merged[test] = "failed", "a process crashed or was killed in this test"
    return merged


def _brief(text, lines):
    return textwrap.indent("\n".join(line[:400] for line in text.splitlines()[:lines]), "    ")


def run_job(job, pytest_arguments, logs):
    """Runs one way, reports on it, and returns how many tests had each outcome."""
    started = time.monotonic()
    log = logs / f"{job.name}.log"
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as outcomes:
        command = [*job.wrapper, sys.executable, "-m", "pytest", *job.arguments]
        command += ["-q", "--tb=short", "--durations=10", "-p", "no:cacheprovider"]
        # What XLA prints as it aborts would die with pytest's capture of file descriptors.
        command += ["--capture=sys"]
        command += ["--continue-on-collection-errors", f"--outcomes={outcomes.name}"]
        command += [f"--numprocesses={job.workers}"] * (job.workers > 1) + pytest_arguments
        try:
            results = launch.launch(command, timeout=job.timeout, **job.launch_options)
            output = f"$ {' '.join(command)}\n{launch.transcript(results)}"
            bad = [r for r in results if r.returncode not in (0, _NOTHING_SELECTED)]
            bad.sort(key=lambda result: result.returncode == launch.TIMED_OUT)
            trouble = bad and f"exit status {bad[0].returncode}\n{_ending(bad[0].stdout)}"
        except Exception:
            output = traceback.format_exc()
            trouble = _ending(output)
        tests = read_outcomes(Path(outcomes.name))
    log.write_text(output)

    failures = {test: text for test, (outcome, text) in tests.items() if outcome == "failed"}
    counts = collections.Counter(outcome for outcome, _ in tests.values())
    report = [f"FAILED [{job.name}] {test}\n{_brief(text, 4)}" for test, text in failures.items()]
    del report[_FAILURES_SHOWN:]
    # Status 1 means that tests failed. Any other is a crash, a time limit or a sanitizer's finding.
    if trouble and not (failures and trouble.startswith("exit status 1\n")):
        report.append(f"FAILED [{job.name}] the run itself\n{_brief(trouble, 25)}")
        counts["failed"] += not failures
    elif stopped := [line for line in output.splitlines() if line.startswith("!!!")]:
        report.append(f"STOPPED [{job.name}] {stopped[0].strip('! ')}")
    tally = ", ".join(f"{n} {outcome}" for outcome, n in counts.items() if n) or "no tests"
    report.append(f"{job.name}: {tally} in {time.monotonic() - started:.0f} s; see {log}")
    print("\n".join(report), flush=True)
    return counts


def _ending(output):
    """A sanitizer's first findings, the lines around a crash, or else the last lines."""
    lines = output.strip().splitlines()
    findings = [
        line for line in lines if line.startswith("========= ") and "Host Frame" not in line
    ]
    if len(findings) > 2:
        return "\n".join([*findings[:-1][:20], findings[-1]])
    crash = next((n for n, line in enumerate(lines) if "Fatal Python error" in line), None)
    return "\n".join(lines[-20:] if crash is None else lines[max(crash - 14, 0) : crash + 10])


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--sanitizer",
        action="append",
        choices=SANITIZERS,
        default=[],
        help="run the compact set under this compute-sanitizer tool; may be repeated",
    )
    parser.add_argument("--quick", action="store_true", help="run a fixed sample of the tests")
    parser.add_argument("--logs", type=Path, default=launch.ROOT / "build/test-logs")
    parser.add_argument("--limit", type=float, help="seconds after which a way is killed")
    parser.add_argument("--workers", type=int, help="pytest workers, in the ways that have them")
    parser.add_argument("--serial", action="store_true", help="run one way at a time")
    options, rest = parser.parse_known_args(arguments)

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    gpus = launch.find_gpus()[0]
    on_cpu, on_gpu = cpu_jobs(cores), gpu_jobs(cores, gpus)
    known = {job.name: job for job in on_cpu + on_gpu}
    jobs = [sanitizer_job(tool) for tool in dict.fromkeys(options.sanitizer)]
    while rest and not rest[0].startswith("-") and not {"/", "."} & set(rest[0]):
        if rest[0] not in known:
            parser.error(f"the way is {rest[0]!r}; use any of {', '.join(known)}")
        jobs.append(known[rest.pop(0)])
    if not gpus and (unfit := [job.name for job in jobs if job not in on_cpu]):
        parser.error(f"{unfit[0]} needs an NVIDIA GPU, and the driver shows none")
    usable = on_cpu if sys.platform == "linux" else on_cpu[:2]
    if options.quick:
        jobs = jobs or [job for job in usable if job.name in QUICK_WAYS]
        rest.insert(0, "--quick")
    jobs = jobs or (on_gpu if gpus else usable)
    for index, job in enumerate(jobs):
        jobs[index] = dataclasses.replace(
            job,
            lane="all" if options.serial else job.lane,
            timeout=options.limit or job.timeout,
            workers=min(job.workers, options.workers or job.workers),
        )
    return jobs, [argument for argument in rest if argument != "--"], options.logs


def main(arguments=None):
    jobs, pytest_arguments, logs = parse(arguments)
    logs.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: launch.cancelled.set())
    print(f"ways: {', '.join(job.name for job in jobs)}", flush=True)

    def run_lane(lane):
        mine = (job for job in jobs if job.lane == lane and not launch.cancelled.is_set())
        return sum((run_job(job, pytest_arguments, logs) for job in mine), collections.Counter())

    lanes = {job.lane for job in jobs}
    with ThreadPoolExecutor(len(lanes)) as pool:
        total = sum(pool.map(run_lane, lanes), collections.Counter())
    print(f"{total['passed']} passed, {total['failed']} failed")
    return int(bool(total["failed"]) or not total["passed"] or launch.cancelled.is_set())


if __name__ == "__main__":
    sys.exit(main())
