"""Time every exchange on this group, and write the table that `auto` then chooses by."""

import argparse
import collections
import os
import pathlib
import sys

import jax

import jax_custom_ar as car
from jax_custom_ar._base import _config, _text
from jax_custom_ar._cli import arguments
from jax_custom_ar._measure import nccl, sweep, timing
from jax_custom_ar._measure.chains import Chain
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import Workload, fused
from jax_custom_ar._planner._exchanges import EXCHANGES, NAMED

_STRATEGY_OF = {exchange.id: exchange.strategy for exchange in NAMED}
_ROWS = [1 << power for power in range(14)]
Timings = dict[str, dict[int, float]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.positive
    arguments.add_world(parser)
    add("--output", metavar="FILE", help="default: JAX_CUSTOM_AR_TUNING, or else tuning.json")
    add("--exchanges", nargs="+", choices=_STRATEGY_OF, help="default: all that the group can run")
    add("--columns", type=count, default=4096, metavar="H", help="default: %(default)s")
    add("--rows", nargs="+", type=count, default=_ROWS, metavar="M", help="default: 1, 2 ... 8192")
    arguments.add_rounds(parser)


def _exchanges(ranks: Ranks, connection: car.Connection, chosen: list[str] | None) -> list[str]:
    usable = []
    for exchange in dict.fromkeys(chosen or _STRATEGY_OF):
        why = sweep.obstacle(ranks, connection, exchange)
        # The user may have had NCCL take the ranks for separate hosts.
        if not why or (chosen and why == sweep.NO_PSUM):
            usable.append(exchange)
        elif chosen:
            raise ValueError(f"--exchanges has {exchange}, which this group cannot run: {why}")
    return usable


def _measure(ranks: Ranks, connection: car.Connection, options: argparse.Namespace) -> Timings:
    exchanges = _exchanges(ranks, connection, options.exchanges)

    def contender(work: Workload, exchange: str) -> Chain:
        strategy, topology = _STRATEGY_OF[exchange], sweep.favouring(exchange, connection.topology)
        links, lossy = sweep.links(ranks, work, 32), EXCHANGES[exchange].bits == "lossy"
        recorded = nccl.IN_COMMAND_BUFFERS if exchange == "psum" and nccl.shares_gpu() else {}
        step = fused(work, strategy)
        return Chain(work, step, links, recorded, lossy=lossy, topology=topology)

    works = [Workload("norm", ranks.world, m, options.columns) for m in sorted(set(options.rows))]
    races = [timing.Race(ranks, w.case, {e: contender(w, e) for e in exchanges}) for w in works]
    timings: Timings = collections.defaultdict(dict)
    for number, outcome in enumerate(timing.measure(races, options.rounds), 1):
        connection.check()
        nbytes = works[number - 1].nbytes
        for exchange, failure in outcome.failures.items():
            raise RuntimeError(f"no table was written: {exchange} at {nbytes} bytes: {failure}")
        for exchange, measured in outcome.timings.items():
            # A row too wide for the workspace is exchanged another way.
            if (measured.exchange or "psum") != exchange:
                raise RuntimeError(f"no table was written: {exchange} did not run as asked")
            timings[exchange][nbytes] = measured.us
        if jax.process_index() == 0:
            print(f"[{number}/{len(races)}] {nbytes} bytes", file=sys.stderr, flush=True)
    return timings


def _slowest(ranks: Ranks, timings: Timings) -> Timings:
    """A call is done when its slowest rank is. Every process gets the same figures."""
    everyone = ranks.rendezvous().exchange(timings).values()
    return {
        exchange: {size: max(other[exchange][str(size)] for other in everyone) for size in ladder}
        for exchange, ladder in timings.items()
    }


def _check_times(timings: Timings) -> None:
    """A time is the difference of two, so other work on a GPU can make it negative."""
    for exchange, ladder in timings.items():
        if (least := min(ladder.values())) <= 0:
            raise RuntimeError(
                f"no table was written: {exchange} was timed at {least:.1f} us, so other work "
                "disturbed the GPUs; run it again when they are idle"
            )


def _all_agree(ranks: Ranks, what: str, mine: object, problem: str | None = None) -> None:
    answers = ranks.rendezvous().exchange([problem, mine])
    for process, (theirs, _) in answers.items():
        if theirs:
            raise ValueError(f"in process {process}, {theirs}" if len(answers) > 1 else theirs)
    (first, (_, expected)), *others = answers.items()
    for process, (_, value) in others:
        if value != expected:
            raise ValueError(f"process {process} has other {what} than process {first}")


def _check_options(ranks: Ranks, options: argparse.Namespace, path: pathlib.Path) -> None:
    problem = None
    try:
        if len(set(options.rows)) < 2:
            raise ValueError(f"--rows is {options.rows[0]}; a table needs at least two sizes")
        arguments.output_file(str(path))
        if path.exists() and path.stat().st_size:
            car.Tuning.load(path)
    except (ValueError, argparse.ArgumentTypeError) as error:
        problem = str(error)
    asked = [options.exchanges, options.columns, options.rows, options.rounds]
    _all_agree(ranks, "options", asked, problem)


def _save(ranks: Ranks, table: car.Tuning, path: pathlib.Path) -> None:
    """Every process writes, since they may share no file system, and then all read back."""
    problem = digest = None
    try:
        table.save(path)
    except (ValueError, OSError) as error:
        problem = f"{path} could not be written: {error}"
    _all_agree(ranks, "timings", table.digest(), problem)
    try:
        digest = car.Tuning.load(path).digest()
    except ValueError as error:
        problem = str(error)
    _all_agree(ranks, f"entries for other groups in {path}", digest, problem)


def run(options: argparse.Namespace) -> int:
    ranks = Ranks.choose(options.world)
    if ranks.mesh is None:
        raise ValueError(f"a table is for a group of 2 GPUs or more, and this would be {ranks}")
    path = pathlib.Path(options.output or _config.tuning_path() or "tuning.json").expanduser()
    _check_options(ranks, options, path)
    # The table that is about to be written may not exist yet, or not cover this group.
    os.environ.pop("JAX_CUSTOM_AR_TUNING", None)
    multicast = any(_STRATEGY_OF[name] == "multicast" for name in options.exchanges or _STRATEGY_OF)
    with ranks.connect(multicast=multicast) as connection:
        topology = connection.topology
        if not connection.epochs():
            raise RuntimeError(f"there is nothing to tune, as no kernel can run: {topology.reason}")
        print(f"Tuning {ranks}: {topology.reason}.")
        timings = _slowest(ranks, _measure(ranks, connection, options))
    _check_times(timings)
    table = car.Tuning.from_measurements(topology.card, topology.world, topology.link, timings)
    _save(ranks, table, path)
    sizes = next(iter(timings.values()))
    lines = [[size, *(f"{ladder[size]:.1f}" for ladder in timings.values())] for size in sizes]
    print("\nus for a fused call", _text.table(["bytes", *timings], lines, left=0), sep="\n")
    print(f"\nWrote {path}. To use it, set JAX_CUSTOM_AR_TUNING={path.resolve()}")
    return 0
