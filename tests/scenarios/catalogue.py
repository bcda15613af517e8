"""Benchmarks with made-up times, and contenders that fail in each way."""

import dataclasses
import os
import time

import jax.numpy as jnp

from benchmarks.harness.benchmark import Benchmark, Target, grid
from benchmarks.harness.contenders import Program, Ready
from benchmarks.harness.placing import Host


@dataclasses.dataclass
class Takes(Ready):
    us: float

    def sample(self):
        if self.us == CRASH:
            print("its last words", flush=True)
            os._exit(3)
        if self.us == HANG:
            time.sleep(600)
        return {"device": self.us}


CRASH, HANG = -1, -2


def steady(case, site):
    return {"ours": Takes(case.rows), "rival: slow": Takes(99), "rival: fast": Takes(4)}


def faulty(case, site):
    def program(factor, like):
        return Program(lambda _, x: factor * x, jnp.ones(4), 1, like)

    if case.rows == 1:
        return {
            "rival": program(1, None),
            "wrong": program(2, "rival"),
            "lone": program(2, "wrong"),
        }
    if case.rows == 2:
        return {"rival": Takes(1), "crashes": Takes(CRASH), "ours": Takes(2)}
    return {"rival": Takes(2), "ours": Takes(1 / (case.rows - 3))}


def hanging(case, site):
    return {"hangs": Takes(HANG), "ours": Takes(1)}


def cases(*rows):
    return grid(["work"], [1], rows, [8])


BENCHMARKS = {
    "steady": Benchmark(
        "Two cases.", Host(), cases(1, 4), steady, ("rival",), 7, (Target("rival", 0.6, 0.9),)
    ),
    "faulty": Benchmark("Faults.", Host(), cases(1, 2, 3, 4), faulty, ("rival",), floor="rival"),
    "hanging": Benchmark("A hang.", Host(), cases(1), hanging),
}
