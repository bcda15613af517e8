"""The timing loop: compiles a race's contenders, checks them, and samples them in turn."""

import collections
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jax_custom_ar import CollectiveError
from jax_custom_ar._measure.ranks import Ranks

ROUNDS = 7
_LOOK_AHEAD_BYTES = 4 << 30
_LOOK_AHEAD_RACES = 64


class Case(NamedTuple):
    """What a race is about. `pattern` names the work, and `rows` and `columns` its message."""

    pattern: str
    world: int
    rows: int
    columns: int
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.pattern} {self.dtype}[{self.rows}, {self.columns}] W={self.world}"


class Runner:
    """A contender that has been traced. The loop calls these methods in the order given.

    Attributes:
      exchange: once compiled, what its collectives run as, if that is known.
    """

    exchange: str | None = None

    def compile(self) -> None:
        """Runs on another thread, and never beside a timing."""

    def start(self, earlier: Mapping[str, "Runner"]) -> float:
        """Warms up, and returns its results' relative error. It raises if they are wrong."""
        return 0.0

    def sample(self) -> Mapping[str, float]:
        """µs by each clock that could tell."""
        raise NotImplementedError


class Contender(Protocol):
    @property
    def holds(self) -> Mapping[Hashable, float]:
        """The bytes on the device that it needs until it has run, by what they are."""

    def trace(self, ranks: Ranks, shared: dict[Hashable, object]) -> Runner:
        """`shared` keeps the inputs of races that are compiled together."""


@dataclasses.dataclass(frozen=True)
class Race:
    ranks: Ranks
    case: Case
    contenders: Mapping[str, Contender]


@dataclasses.dataclass(frozen=True)
class Timing:
    """One contender's result.

    Attributes:
      us: the median time of a call.
      spread_us: the distance between the quartiles.
      error: the worst relative error that the check found.
      clock: "device", "host" if the time may include waiting for the host, or where a figure that
        was not measured comes from.
      exchange: what its collectives ran as, or None.
    """

    us: float
    spread_us: float
    error: float
    clock: str
    exchange: str | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A race's timings, and the reason for each contender that has none."""

    race: Race
    timings: dict[str, Timing]
    failures: dict[str, str]


Prepared = dict[str, Runner | Exception]


def _batches(races: Iterable[Race]) -> Iterator[list[Race]]:
    """Runs of races that fit the device together. None is asked for before its run's turn."""
    batch: list[Race] = []
    held: dict[Hashable, float] = {}
    for race in races:
        batch.append(race)
        for contender in race.contenders.values():
            held |= contender.holds
        if sum(held.values()) > _LOOK_AHEAD_BYTES or len(batch) == _LOOK_AHEAD_RACES:
            yield batch
            batch, held = [], {}
    if batch:
        yield batch


def _compile(prepared: Prepared) -> None:
    """In turn, so that all contenders get the matmuls that XLA's autotuner picks for the first."""
    for name, runner in prepared.items():
        try:
            if isinstance(runner, Runner):
                runner.compile()
        except Exception as error:
            prepared[name] = error


def _prepare(races: Sequence[Race], threads: int) -> list[Prepared]:
    shared: dict[Hashable, object] = {}
    found: list[Prepared] = []
    with ThreadPoolExecutor(threads) as pool:
        for race in races:
            found.append({})
            for name, contender in race.contenders.items():
                try:
                    found[-1][name] = contender.trace(race.ranks, shared)
                except Exception as error:
                    found[-1][name] = error
            pool.submit(_compile, found[-1])
    return found


def _timing(runner: Runner, error: float, samples: Mapping[str, list[float]]) -> Timing:
    """By the best clock that most rounds had."""
    most = max(map(len, samples.values()))
    usable = [clock for clock, us in samples.items() if 2 * len(us) > most]
    clock = min(usable, key=lambda clock: clock == "host")
    low, median, high = map(float, np.percentile(samples[clock], (25, 50, 75)))
    return Timing(median, high - low, error, clock, runner.exchange)


def _run(race: Race, prepared: Prepared, rounds: int, announce: Callable[[str], None]) -> Outcome:
    runners: dict[str, Runner] = {}
    errors, failures, rendezvous = {}, {}, race.ranks.rendezvous()
    for name, runner in prepared.items():
        problem = None
        announce(name)
        try:
            if isinstance(runner, Exception):
                raise runner
            errors[name] = runner.start(runners)
            runners[name] = runner
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error)[:600]}"
        try:
            problems = rendezvous.exchange(problem)
        except CollectiveError as error:  # The others may be in a kernel, waiting for this process.
            raise CollectiveError(f"{name}: {problem or error}") from error
        if problem := next(filter(None, problems.values()), None):
            failures[name] = problem
            runners.pop(name, None)
    samples = {name: collections.defaultdict[str, list[float]](list) for name in runners}
    for turn in range(rounds):
        for name in list(runners)[:: -1 if turn % 2 else 1]:
            announce(name)
            for clock, us in runners[name].sample().items():
                samples[name][clock].append(us)
    timings = {name: _timing(runners[name], errors[name], samples[name]) for name in runners}
    return Outcome(race, timings, failures)


def measure(
    races: Iterable[Race],
    rounds: int = ROUNDS,
    announce: Callable[[str], None] = lambda name: None,
    threads: int | None = None,
) -> Iterator[Outcome]:
    """Compiles, checks and times each race. A contender that fails its check is not timed.

    Args:
      races: in the same order in every process.
      rounds: samples for each median.
      announce: gets a contender's name before that runs.
      threads: races that compile at once. Processes that share XLA's autotuning must compile in
        one order, so for them the default is one.
    """
    threads = threads or (os.cpu_count() or 1 if jax.process_count() == 1 else 1)
    for batch in _batches(races):
        prepared = _prepare(batch, threads)
        for race in batch:
            yield _run(race, prepared.pop(0), rounds, announce)
