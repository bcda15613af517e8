"""One rank behind the simulated link. It is given the kernels, a check, W and which two-shot."""

import os
import sys
import time

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from benchmarks import link
from jax_custom_ar._measure.ranks import AXIS
from jax_custom_ar._planner import _long_messages
from tests import emulator

SLOW = link.Link(latency_us=60e3, gb_per_s=2e-4)


def numbers(rows, columns):
    return np.random.default_rng(rows).integers(-9, 10, (rows, columns)).astype("bfloat16")


def compiled(ranks, function):
    program = jax.jit(ranks.map(lambda x, _: function(x)))
    return lambda x: ranks.fetch(program(ranks.put(x[None]), None))[0].astype(np.float32)


def total(strategy, **options):
    return lambda x: car.all_reduce_rms_norm(x, AXIS, strategy=strategy, **options).residual


def in_two(x):
    pending, own = car.all_reduce_start(x, AXIS, before=x, strategy="one_shot")
    return car.all_reduce_finish(pending, after=-own)


def sums(ranks):
    """Rows differ here, so a word that lands in another's place shows."""
    world, how = ranks.world, {"tiled": True, "strategy": "two_shot"}
    # A row for each team, then few enough for owners by warp, then many.
    for rows in (world, 3 * world, 16 * world):
        x = numbers(rows, 1024)
        wide = x.astype(np.float32)
        shared_out = wide.reshape(-1, world, 1024).sum(1).repeat(world, 0)
        if sys.argv[-1] == "pipelined":
            shared_out = np.tile(wide.reshape(world, -1, 1024).sum(0), (world, 1))
        calls = [
            (total("one_shot"), world * wide),
            (total("two_shot"), shared_out),
            (lambda x: car.reduce_scatter(x, AXIS, **how), wide.reshape(world, -1, 1024).sum(0)),
            (lambda x: car.all_gather(x, AXIS, **how), np.tile(wide, (world, 1))),
            *[(in_two, world * wide)] * (rows == world),
        ]
        for function, wanted in calls:
            run = compiled(ranks, function)
            for sign in (1, -1, 1):  # The third call uses the first one's buffer again.
                np.testing.assert_array_equal(run(sign * x), sign * wanted)
    with pytest.raises(Exception, match="the simulated link does not carry this exchange"):
        compiled(ranks, total("one_shot_pull"))(x)


def pace(ranks):
    """Only a least time is asserted, which no load on the machine can break."""
    world, how = ranks.world, {"tiled": True, "strategy": "two_shot"}
    for rows in (world, 4 * world):
        x = numbers(rows, 1024)
        others = x.nbytes * (world - 1)
        calls = [
            (total("one_shot"), SLOW.us(others)),
            (total("two_shot"), max(SLOW.us(2 * others / world), 2 * SLOW.latency_us)),
            (lambda x: car.reduce_scatter(x, AXIS, **how), SLOW.us(others / world)),
            (lambda x: car.all_gather(x, AXIS, **how), SLOW.us(others)),
        ]
        for function, least_us in calls:
            run = compiled(ranks, function)
            run(x)
            start = time.perf_counter()
            run(x)
            assert 1e6 * (time.perf_counter() - start) >= least_us, (rows, least_us)


if __name__ == "__main__":
    os.environ["JAX_CUSTOM_AR_OVERLAP"] = "1"
    kernels, name, world, two_shot = sys.argv[1:]
    if two_shot == "pipelined":
        _long_messages.needs_a_pipeline = lambda *_: True
    if kernels == "emulated":
        emulator.install()
    paced = SLOW if name == "pace" else link.Link(2, 350)
    with link.mirrored(int(world), paced, 8, 20) as (ranks, check):
        try:
            globals()[name](ranks)
        finally:
            check()
