"""Runs benchmarks, by name or by the number of their speed goal. See docs/benchmarking.md."""

import argparse
import dataclasses
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from benchmarks.harness import jobs, manual
from benchmarks.harness.benchmark import Benchmark
from benchmarks.harness.options import Options
from jax_custom_ar._base import _text
from jax_custom_ar._cli import arguments
from jax_custom_ar._measure import nccl, ratios, report
from jax_custom_ar._measure.results import Report

ROOT = Path(__file__).parents[1]
STORED = ROOT / "benchmarks" / "results"
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
# With any of these a run is not the benchmark that the manual describes.
_VARIATIONS = ("patterns", "worlds", "rows", "columns", "tiny", "emulated", "sweep", "link")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, count = parser.add_argument, arguments.positive
    add("names", nargs="*", help="default: all")
    add("--list", action="store_true", help="say what each is, and run nothing")
    add("--show", action="store_true", help="print stored results, and run nothing")
    add("--plot", action="store_true", help="draw each one's results beside its file")
    add("--manual", action="store_true", help="keep results in benchmarks/results and the manual")
    add("--into", type=Path, metavar="FOLDER", help="for the results (default: build/results)")
    add("--rounds", type=count, help="samples for each median")
    add("--patterns", nargs="+", help="only these kinds of case")
    add("--worlds", nargs="+", type=count, metavar="W", help="other numbers of ranks")
    add("--rows", nargs="+", type=count, metavar="M", help="other numbers of rows")
    add("--columns", nargs="+", type=count, metavar="H", help="other widths")
    add("--tiny", action="store_true", default=None, help="small sizes, to see that it runs")
    add("--emulated", action="store_true", default=None, help="the kernels, built for the host")
    add("--sweep", action="store_true", default=None, help="C++ drivers try other launch shapes")
    add("--link", nargs=2, type=float, metavar=("US", "GB/S"), help="to simulate (default: 2 350)")
    add("--nccl", type=Path, metavar="FILE", help="libnccl.so.2, 2.30 or later, to share a GPU")
    add("--drivers", type=Path, metavar="FOLDER", help="with C++ drivers that are built already")
    add("--patience", type=float, metavar="SECONDS", help="until a silent process is killed")
    return parser


def _chosen(words: Sequence[str], benchmarks: Mapping[str, Benchmark]) -> list[str]:
    names = []
    for word in words or benchmarks:
        found = [name for name, each in benchmarks.items() if word in (name, str(each.goal))]
        if not found:
            raise ValueError(f"no benchmark has the name or the goal {word}; --list shows them")
        names += found
    return list(dict.fromkeys(names))


def _options(given: argparse.Namespace) -> Options:
    fields = {field.name: getattr(given, field.name) for field in dataclasses.fields(Options)}
    options = Options(**{name: value for name, value in fields.items() if value is not None})
    if given.manual and (varied := [name for name in _VARIATIONS if fields[name]]):
        raise ValueError(f"--manual keeps whole benchmarks, so leave out --{varied[0]}")
    if not (0 <= options.link[0] <= 1e6 and options.link[1] >= 1e-6):
        raise ValueError(f"--link is {options.link}; pass a latency up to 1e6 µs, and a rate")
    if options.nccl:
        nccl.check_can_share(options.nccl)
    return options


def _measure(catalogue: str, names: list[str], options: Options, folder: Path) -> dict[str, Report]:
    planned, started = jobs.plan(catalogue, names, options), time.monotonic()
    if not planned:
        raise ValueError(f"--patterns has none of the patterns of {', '.join(names)}")
    folder.mkdir(parents=True, exist_ok=True)
    found: dict[str, Report] = {}
    done = (each for tasks in planned for each in jobs.run(catalogue, tasks, options))
    for number, (task, part) in enumerate(done, 1):
        whole = found.setdefault(task.name, Report({"card": "no device", "jax": "none"}, [], []))
        whole.machine.update(part.machine)
        whole.results.extend(part.results)
        whole.failures.extend(part.failures)
        whole.failures.extend(import_module(catalogue).BENCHMARKS[task.name].impossible(part))
        whole.save(folder / f"{task.name}.json")
        place = f"[{number}/{sum(map(len, planned))}, {time.monotonic() - started:.0f} s]"
        print(place, f"{task.name}: {task.case}", *part.failures, file=sys.stderr, flush=True)
    return found


def _run(given: argparse.Namespace, catalogue: str) -> int:
    benchmarks = import_module(catalogue).BENCHMARKS
    names, options = _chosen(given.names, benchmarks), _options(given)
    if given.list:
        lines = [[name, benchmarks[name].goal or "", benchmarks[name].about] for name in names]
        print(_text.table(["name", "goal", ""], lines, left=3))
        return 0
    folder = given.into or ROOT / "build" / "results"
    if given.plot:
        report.figure_class(Path("plot.png"))
    if given.show:
        stored = [name for name in names if (folder / f"{name}.json").exists()]
        names = names if given.names or not stored else stored
        found = {name: Report.load(folder / f"{name}.json") for name in names}
    else:
        found = _measure(catalogue, names, options, folder)
    for name, each in found.items():
        print(f"\n{name}: {benchmarks[name].about}", report.table(each), sep="\n")
        if benchmarks[name].figure == "error":
            print(manual.by_case(each, "error"))
        print(*benchmarks[name].verdicts(each), sep="\n")
        if given.plot:
            report.plot(each, folder / f"{name}.png")
    if given.manual:
        _keep(found, benchmarks)
    return int(any(each.failures for each in found.values()))


def _keep(found: Mapping[str, Report], benchmarks: Mapping[str, Benchmark]) -> None:
    """A run that was cut short or failed does not replace a whole one."""
    for name, each in found.items():
        best = ratios.fastest(each.results)
        timed = {result.case for result in best} - {r.case for r in best if r.us <= 0}
        if each.failures or timed != set(benchmarks[name].cases):
            print(f"{name} is not kept: it has failures, or not its own cases", file=sys.stderr)
        else:
            Report(each.machine, best, []).save(STORED / f"{name}.json")
    for page in PAGES:
        page.write_text(manual.rewritten(page, benchmarks, STORED), encoding="utf-8")


def main(argv: Sequence[str] | None = None, catalogue: str = "benchmarks.catalogue") -> int:
    """Returns the exit status: 0 if all ran, 1 after a failure, and 2 for bad input."""
    try:
        return _run(_parser().parse_args(argv), catalogue)
    except (ValueError, OSError) as error:
        print(f"benchmarks: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks end too
    sys.exit(main())
