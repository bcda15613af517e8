"""Check and time the fused call beside its baselines, over a sweep of shapes."""

import argparse
import itertools
import pathlib
import sys

import jax

import jax_custom_ar as car
from jax_custom_ar._cli import arguments
from jax_custom_ar._measure import machine, report, sweep, timing
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.results import DTYPES, Report, Setting
from jax_custom_ar._measure.workloads import QUANTS, Workload
from jax_custom_ar._planner._exchanges import STRATEGIES

_DEFAULTS = {
    "patterns": ["sum", "norm", "fp8", "nvfp4"],
    "strategies": ["auto"],
    "dtypes": ["bfloat16"],
    "worlds": [None],
    "rounds": timing.ROUNDS,
}
_SWEEP = (*_DEFAULTS, "models", "columns", "phases", "rows", "baselines")
_CPU_ROWS, _CPU_COLUMNS = [1, 16], [1024]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.positive
    add("--patterns", nargs="+", choices=QUANTS, help="default: sum norm fp8 nvfp4")
    add("--strategies", nargs="+", choices=STRATEGIES, help="default: auto")
    add("--dtypes", nargs="+", choices=DTYPES, help="default: bfloat16")
    add("--worlds", nargs="+", type=count, metavar="W", help="default: every device, or 4 on one")
    add("--models", nargs="+", choices=sweep.MODELS, help="their hidden sizes (default: all)")
    add("--columns", nargs="+", type=count, metavar="H", help="other hidden sizes")
    add("--phases", nargs="+", choices=sweep.PHASES, help="their numbers of rows (default: both)")
    add("--rows", nargs="+", type=count, metavar="M", help="other numbers of rows")
    add("--baselines", nargs="*", choices=sweep.BASELINES, help="default: those that apply")
    add("--rounds", type=count, help=f"samples for each median (default: {timing.ROUNDS})")
    add("--json", type=arguments.output_file, metavar="FILE", help="default: bench.json")
    add("--plot", type=arguments.output_file, metavar="FILE", help="default: beside the JSON")
    add("--show", metavar="FILE", help="print or plot stored results, and measure nothing")


def _workloads(options: argparse.Namespace, world: int) -> list[Workload]:
    columns = [sweep.MODELS[name] for name in options.models or ()] + (options.columns or [])
    rows = [m for phase in options.phases or () for m in sweep.PHASES[phase]] + (options.rows or [])
    on_cpu = jax.default_backend() == "cpu"
    columns = columns or (_CPU_COLUMNS if on_cpu else [*sweep.MODELS.values()])
    rows = rows or (_CPU_ROWS if on_cpu else [*itertools.chain(*sweep.PHASES.values())])
    cases = itertools.product(options.dtypes, columns, sorted(rows), options.patterns)
    works = [Workload(p, world, m, h, dtype) for dtype, h, m, p in dict.fromkeys(cases)]
    for work in works:
        block = work.quant and work.quant.format.block
        if block and work.columns % block:
            raise ValueError(
                f"--columns has {work.columns}, but {work.pattern} needs a multiple of {block}; "
                "change one of --columns and --patterns"
            )
        if world == 1 and work.pattern == "sum":
            raise ValueError("--worlds has 1, which has no sum to time; leave it out of --patterns")
    return works


def _baselines(ranks: Ranks, connection: car.Connection, chosen: list[str] | None) -> list[str]:
    has_psum = ranks.has_psum(connection)
    shared = ranks.share_a_gpu(connection)
    # On a shared GPU `psum` is NCCL's already.
    has_nccl = not shared and ranks.mesh is not None and ranks.device.platform == "gpu"
    if chosen is None:
        wanted = {"psum": has_psum, "nccl": has_nccl, "unfused": shared}
        return [name for name, applies in wanted.items() if applies]
    if "nccl" in chosen and (ranks.mesh is None or ranks.device.platform != "gpu"):
        raise ValueError(f"--baselines has nccl, which needs a GPU a rank; this is {ranks}")
    return chosen


def _progress(line: str) -> None:
    if jax.process_index() == 0:
        print(line, file=sys.stderr, flush=True)


def measure(options: argparse.Namespace) -> Report:
    groups = {r: _workloads(options, r.world) for r in map(Ranks.choose, options.worlds)}
    found = Report(machine.describe(), [], [])
    numbers, total = itertools.count(1), sum(map(len, groups.values()))
    for ranks, works in groups.items():
        with ranks.connect(multicast="multicast" in options.strategies) as connection:
            baselines = _baselines(ranks, connection, options.baselines)
            _progress(f"Compiling {len(works)} cases for {ranks}: {connection.topology.reason}")
            races = [sweep.race(ranks, work, options.strategies, baselines) for work in works]
            for outcome in timing.measure(races, options.rounds):
                connection.check()
                found.add(outcome, Setting(*ranks.setting(connection)), sweep.BASELINES)
                _progress(f"[{next(numbers)}/{total}] {outcome.race.case}")
                if jax.process_index() == 0:
                    found.save(options.json)
    return found


def run(options: argparse.Namespace) -> int:
    if options.plot:
        report.figure_class(options.plot)
    if options.show:
        if given := [name for name in (*_SWEEP, "json") if getattr(options, name) is not None]:
            raise ValueError(f"--show measures nothing, so --{given[0]} would have no effect")
        if options.plot and options.plot.resolve() == pathlib.Path(options.show).resolve():
            raise ValueError(f"--plot would overwrite the results in {options.show}")
        found = Report.load(options.show)
        print(report.table(found))
        if options.plot:
            report.plot(found, options.plot)
        return 0

    for name, default in _DEFAULTS.items():
        setattr(options, name, getattr(options, name) or default)
    options.json = options.json or arguments.output_file("bench.json")
    plot = options.plot or options.json.with_suffix(".png")
    if plot.resolve() == options.json.resolve():
        raise ValueError(
            f"the results and the plot would both go to {plot}; end --json in .json, or pass "
            "another --plot"
        )
    found = measure(options)
    print(report.table(found), f"Wrote {options.json}", sep="\n")
    try:
        report.figure_class(plot)
    except ValueError:
        print("For a plot, install jax_custom_ar[plot], and use --show with --plot.")
    else:
        if jax.process_index() == 0 and found.results:
            report.plot(found, plot)
            print(f"Wrote {plot}")
    return int(bool(found.failures))
