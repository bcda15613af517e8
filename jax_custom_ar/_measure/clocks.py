"""One sample of JAX programs: a long one's time less a short one's.

The difference leaves out what a program costs to launch. On a GPU the runs are queued behind
other work, so the device never waits for the host while the clock runs.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_custom_ar._measure.ranks import Ranks

# Queues the long or the short program so many times. Its result is ready when they have run.
Run = Callable[[bool, int], Any]
# JAX lets 32 programs be in flight. A sample has twice this many, five more, and the delays.
MOST_RUNS = 10
_MOST_DELAYS = 4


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


def _ready(result: Any) -> float:
    jax.block_until_ready(result)
    return time.perf_counter()


def _queued_seconds(run: Run, runs: int, delay: Delay, delays: int) -> float | None:
    """The device's time for the difference, or None if it caught up with the host."""
    delay.queue(delays)
    run(True, 1)  # These two bring the ranks into step, and warm the cache.
    marks = [_mark(run(False, 1))]
    marks += [_mark(run(long, runs)) for long in (False, True)]
    in_time = not marks[0].is_ready()
    start, middle, end = map(_ready, marks)
    return (end - middle) - (middle - start) if in_time else None


def _host_seconds(run: Run, runs: int) -> float:
    start = _ready(run(True, 1))
    middle, end = (_ready(run(long, runs)) for long in (False, True))
    return (end - middle) - (middle - start)


class Stopwatch:
    """Takes one contender's samples, each of `runs` runs with `units` of work in the difference.

    All processes must run the same programs equally often, so between processes nothing that
    was measured changes what runs next. With `host_clock`, the host's cost counts.
    """

    def __init__(self, run: Run, ranks: Ranks, runs: int, units: float, host_clock: bool) -> None:
        on_gpu = ranks.device.platform == "gpu"
        self._run, self._runs = run, runs if on_gpu else 1
        self._to_us = 1e6 / (self._runs * units)
        self._delay = None
        if on_gpu and not host_clock:
            self._delay = _delay(Ranks(1) if ranks.mesh is None else ranks)
        self._adapts = ranks.mode != "processes"
        self._delays = 1 if self._adapts else _MOST_DELAYS

    def sample(self) -> dict[str, float]:
        found = {}
        while self._delay:
            seconds = _queued_seconds(self._run, self._runs, self._delay, self._delays)
            if seconds is not None:
                found["device"] = seconds * self._to_us
            if not self._adapts:
                break
            if found:
                return found
            if self._delays == _MOST_DELAYS:
                self._delay = None
            self._delays *= 2
        return found | {"host": _host_seconds(self._run, self._runs) * self._to_us}
