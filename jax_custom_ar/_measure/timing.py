"""The time of one call: a long chain's time less a short one's, over the calls between them.

The difference leaves out what a program costs to launch. On a GPU the runs are queued behind
other work, so the device never waits for the host while the clock runs.
"""

import dataclasses
import functools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_custom_ar import CollectiveError
from jax_custom_ar._measure.chains import Chains, Contender, producer
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import Workload

ROUNDS = 7
# JAX lets 32 programs be in flight. A sample has twice this many, five more, and the delays.
_RUNS = 10
_MOST_DELAYS = 4
_SAMPLE_SECONDS = 0.004
_LOOK_AHEAD_BYTES = 4 << 30
_LOOK_AHEAD_RACES = 64
_PRODUCER = "the input's producer"


@dataclasses.dataclass(frozen=True)
class Race:
    """Contenders that are timed in turn. With `host_clock`, the host's cost of a call counts."""

    ranks: Ranks
    contenders: Mapping[str, Contender]
    host_clock: bool = False

    @property
    def work(self) -> Workload:
        return next(iter(self.contenders.values())).work


@dataclasses.dataclass(frozen=True)
class Timing:
    """One contender's result.

    Attributes:
      us: the median time of a call.
      spread_us: the distance between the quartiles.
      error: the worst relative error that the check found.
      clock: "device", or "host" if the time may include waiting for the host.
      launches: the kernels in a call, by kind of instruction.
      exchange: what our kernels exchanged by, or None if none did.
    """

    us: float
    spread_us: float
    error: float
    clock: str
    launches: dict[str, float]
    exchange: str | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A race's timings, and the reason for each contender that has none."""

    race: Race
    timings: dict[str, Timing]
    failures: dict[str, str]


class Delay:
    """A few milliseconds of work that hold the GPUs back while the host queues a sample."""

    def __init__(self, ranks: Ranks, megabytes: int = 256) -> None:
        def sweep(a: jax.Array, _: None) -> jax.Array:
            for _pass in range(24):
                a = lax.optimization_barrier(a + 1)
            return a

        def fill(seed: jax.Array, _: None) -> jax.Array:
            return jnp.full(megabytes << 18, seed)

        self._sweep = jax.jit(ranks.map(sweep), donate_argnums=0)
        self._buffer = jax.jit(ranks.map(fill))(ranks.put(np.zeros(ranks.world, "f4")), None)
        self.queue(2)

    def queue(self, times: int) -> None:
        for _ in range(times):
            self._buffer = self._sweep(self._buffer, None)


@functools.cache
def _delay(ranks: Ranks) -> Delay:
    return Delay(ranks)


@jax.jit
def _mark(witness: jax.Array) -> jax.Array:
    """An array that is ready when `witness` is, and that the next run does not take away."""
    return witness + 1


def _queued_seconds(chains: Chains, runs: int, delay: Delay, delays: int) -> float | None:
    """The device's time for the extra calls, or None if it caught up with the host."""
    delay.queue(delays)
    chains.run(long=True)  # These two bring the ranks into step, and warm the cache.
    marks = [_mark(chains.run(long=False))]
    marks += [_mark(chains.run(long, runs)) for long in (False, True)]
    in_time = not marks[0].is_ready()
    ready = []
    for mark in marks:
        mark.block_until_ready()
        ready.append(time.perf_counter())
    start, middle, end = ready
    return (end - middle) - (middle - start) if in_time else None


def _host_seconds(chains: Chains, runs: int) -> float:
    chains.run(long=False).block_until_ready()
    ready = [time.perf_counter()]
    for long in (False, True):
        chains.run(long, runs).block_until_ready()
        ready.append(time.perf_counter())
    start, middle, end = ready
    return (end - middle) - (middle - start)


class _Stopwatch:
    """Takes one contender's samples.

    All processes must run the same programs equally often, so between processes nothing that
    was measured changes what runs next.
    """

    def __init__(self, chains: Chains, host_clock: bool) -> None:
        self._chains, self._error = chains, chains.start()
        self.in_place = chains.in_place
        ranks, contender = chains.ranks, chains.contender
        on_gpu = ranks.device.platform == "gpu"
        self._delay = _delay(Ranks(1) if ranks.mesh is None else ranks) if on_gpu else None
        self._host_clock = host_clock
        self._adapts = ranks.mode != "processes"
        self._delays = 1 if self._adapts else _MOST_DELAYS
        least_seconds = contender.links * contender.work.nbytes / 1e12
        self._runs = int(np.clip(_SAMPLE_SECONDS / least_seconds, 1, _RUNS)) if on_gpu else 1
        self._device_us: list[float] = []
        self._host_us: list[float] = []

    def sample(self) -> None:
        to_us = 1e6 / (self._runs * self._chains.contender.links)
        with self._chains.settings():
            while self._delay and not self._host_clock:
                seconds = _queued_seconds(self._chains, self._runs, self._delay, self._delays)
                if seconds is not None:
                    self._device_us.append(seconds * to_us)
                if not self._adapts:
                    break
                if seconds is not None:
                    return
                self._host_clock = self._delays == _MOST_DELAYS
                self._delays *= 2
            self._host_us.append(_host_seconds(self._chains, self._runs) * to_us)

    def timing(self, rounds: int) -> Timing:
        on_device = 2 * len(self._device_us) > rounds
        samples = self._device_us if on_device else self._host_us
        low, median, high = map(float, np.percentile(samples, (25, 50, 75)))
        clock = "device" if on_device else "host"
        launches, exchange = self._chains.launches_per_call(), self._chains.exchange()
        return Timing(median, high - low, self._error, clock, launches, exchange)


def _batches(races: Sequence[Race]) -> Iterator[list[Race]]:
    """Runs of races whose inputs fit the device together."""
    batch: list[Race] = []
    for race in races:
        batch.append(race)
        held = sum(work.nbytes * work.world for work in {r.work for r in batch})
        if held > _LOOK_AHEAD_BYTES or len(batch) == _LOOK_AHEAD_RACES:
            yield batch
            batch = []
    if batch:
        yield batch


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:600]}"


def _prepare(races: Sequence[Race]) -> list[dict[str, Chains | Exception]]:
    """Compiles everything, and returns only then, so that no compiler runs beside a timing."""

    @functools.cache
    def inputs(ranks: Ranks, work: Workload) -> tuple[Any, Any]:
        return ranks.put(work.own()), ranks.put(work.common(), common=True)

    def chains(ranks: Ranks, contender: Contender) -> Chains | Exception:
        shape = dataclasses.replace(contender.work, pattern="norm", keep_norm=False)
        try:
            return Chains(ranks, contender, inputs(ranks, shape), pool)
        except Exception as error:
            return error

    def entrants(race: Race) -> dict[str, Chains | Exception]:
        found = {name: chains(race.ranks, c) for name, c in race.contenders.items()}
        if in_place := [c for c in found.values() if isinstance(c, Chains) and c.in_place]:
            found[_PRODUCER] = chains(race.ranks, producer(in_place[0].contender))
        return found

    # Processes share XLA's autotuning, and so must compile in one order.
    with ThreadPoolExecutor(os.cpu_count() if jax.process_count() == 1 else 1) as pool:
        return [entrants(race) for race in races]


def _run(race: Race, prepared: dict[str, Chains | Exception], rounds: int) -> Outcome:
    watches, failures, meeting = {}, {}, race.ranks.meeting()
    for name, chains in prepared.items():
        problem = None
        try:
            if isinstance(chains, Exception):
                raise chains
            watches[name] = _Stopwatch(chains, race.host_clock)
        except Exception as error:
            problem = _describe(error)
        try:
            problems = meeting.exchange(problem)
        except CollectiveError as error:  # The others may be in a kernel, waiting for this process.
            raise CollectiveError(f"{name}: {problem or error}") from error
        if problem := next(filter(None, problems.values()), None):
            failures[name] = problem
            watches.pop(name, None)
    for turn in range(rounds):
        for watch in list(watches.values())[:: -1 if turn % 2 else 1]:
            watch.sample()
    timings = {name: watch.timing(rounds) for name, watch in watches.items()}
    if _PRODUCER in prepared:
        extra = timings.pop(_PRODUCER, None)
        for name in [name for name in timings if watches[name].in_place]:
            gross = timings.pop(name)
            if extra:
                timings[name] = dataclasses.replace(gross, us=gross.us - extra.us)
            else:
                failures[name] = f"{_PRODUCER} failed: {failures[_PRODUCER]}"
        failures.pop(_PRODUCER, None)
    return Outcome(race, timings, failures)


def measure(races: Sequence[Race], rounds: int = ROUNDS) -> Iterator[Outcome]:
    """Compiles, checks and times each race. A contender that fails its check is not timed."""
    for batch in _batches(races):
        prepared = _prepare(batch)
        for race in batch:
            yield _run(race, prepared.pop(0), rounds)
