"""One rank's process: it compiles every form at every size, and then checks and times them."""

import collections
import dataclasses
import faulthandler
import functools
import importlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_custom_ar as car
from benchmarks.plain_jit import inputs
from benchmarks.plain_jit.job import BY_HAND, FUSE, XLA, Case, Job, launcher
from examples import llama, plain
from examples.blocks import Cache, Params
from examples.ranks import AXIS, Ranks
from jax_custom_ar._fuse import _compiled
from jax_custom_ar._measure import machine
from jax_custom_ar._measure.workloads import relative_error
from jax_custom_ar._peers._rendezvous import Rendezvous

# Queued together, so that the device is busy while the host prepares all but the first.
_RUNS = 4
_TOLERANCE = 0.05


def forms(job: Job, ranks: Ranks) -> dict[str, Callable[..., Any]]:
    step = jax.jit(functools.partial(plain.forward, job.config))
    by_hand = llama.parallel_forward(job.config, llama.Fused(), ranks)
    return {XLA: step, FUSE: car.fuse(step), BY_HAND: jax.jit(by_hand)}


class Loop:
    """A form's steps over the last positions of its own cache, as one program.

    The tokens are given and not sampled, so that the forms' last logits can be compared.
    """

    def __init__(
        self, job: Job, step: Callable[..., Any], params: Params, cache: Cache, tokens: Array
    ) -> None:
        def decode(params: Params, cache: Cache, tokens: Array) -> tuple[Array, Cache]:
            def one(i: Array, state: tuple[Array, Cache]) -> tuple[Array, Cache]:
                return step(params, tokens[i], state[1], job.context - job.steps + i)

            blank = jnp.zeros_like(tokens, jnp.float32, (*tokens.shape[1:], job.config.vocab))
            return lax.fori_loop(0, job.steps, one, (blank, cache))

        self._steps, self._params, self._cache, self._tokens = job.steps, params, cache, tokens
        self._lowered = jax.jit(decode, donate_argnums=1).lower(params, cache, tokens)

    def compile(self, share_autotuning: bool) -> None:
        self._program = self._lowered.compile({"xla_gpu_shard_autotuning": share_autotuning})

    def collectives(self) -> dict[str, int]:
        found = _compiled.collectives(self._program.as_text() or "")
        return dict(collections.Counter(collective.kind for collective in found))

    def run(self) -> Array:
        logits, self._cache = self._program(self._params, self._cache, self._tokens)
        return logits

    def sample(self) -> tuple[float, float]:
        """Microseconds a step, and the share of them that the host spent on queuing."""
        self.run().block_until_ready()  # brings the ranks into step
        start = time.perf_counter()
        for _ in range(_RUNS):
            logits = self.run()
        queued = time.perf_counter() - start
        logits.block_until_ready()
        seconds = time.perf_counter() - start
        return seconds / (_RUNS * self._steps) * 1e6, queued / seconds


def _compile(loops: dict[str, Loop]) -> None:
    """In turn, so that every form, on every rank, takes the matmuls that are tuned for XLA's."""
    for form, loop in loops.items():
        loop.compile(share_autotuning=form == XLA)


def wrong_collectives(found: dict[str, dict[str, int]], sums: int) -> Iterator[str]:
    """Where a program that could run our kernels is not what its name says."""
    for form, kinds in found.items():
        kind = "all-reduce" if form == XLA else "ours"
        if set(kinds) != {kind} or kinds[kind] < sums:
            yield f"'{form}' has the collectives {kinds}, and should have { ({kind: sums}) }"


def _measure(job: Job, rows: int, loops: dict[str, Loop], meeting: Rendezvous) -> Case:
    logits = {form: np.array(loop.run().addressable_data(0)) for form, loop in loops.items()}
    errors = {form: relative_error(found, logits[XLA]) for form, found in logits.items()}
    problems = [
        f"the logits of '{form}' are off by {error:.2g}"
        for form, error in errors.items()
        if not error <= _TOLERANCE
    ]
    collectives = {form: loop.collectives() for form, loop in loops.items()}
    if job.emulated or jax.default_backend() == "gpu":
        problems += wrong_collectives(collectives, 2 * job.layers)
    problems = sorted({text for own in meeting.exchange(problems).values() for text in own})

    taken: dict[str, list[tuple[float, float]]] = {form: [] for form in loops}
    for turn in range(job.rounds):
        for form in list(loops)[:: -1 if turn % 2 else 1]:
            taken[form].append(loops[form].sample())
    samples = {form: [us for us, _ in pairs] for form, pairs in taken.items()}
    queuing = max(float(np.median([share for _, share in pairs])) for pairs in taken.values())
    return Case(jax.process_count(), rows, samples, collectives, errors, queuing, problems)


def main(job: Job) -> None:
    def tell(**answer: Any) -> None:
        if jax.process_index() == 0:
            with open(job.log, "a") as log:
                print(json.dumps(answer), file=log)

    # A rank that is about to be killed says where it was.
    faulthandler.dump_traceback_later(0.9 * job.timeout)
    launcher.join()
    if job.emulated:
        importlib.import_module("tests.emulator").install()
    ranks = Ranks.on_mesh(jax.process_count(), explicit=job.axes == "explicit")
    mesh, config = ranks.mesh, job.config
    assert mesh is not None
    meeting = Rendezvous("plain_jit", range(ranks.size), job.timeout)

    # Left implicit, connecting would happen on the compiling threads, in any order.
    with car.connect(mesh, AXIS):
        tell(machine=machine.describe(), progress="connected")
        params, steps = inputs.params(config, mesh), forms(job, ranks)
        sizes: dict[int, dict[str, Loop]] = {rows: {} for rows in job.rows}
        tell(progress="drew the weights")
        with ThreadPoolExecutor(job.threads) as pool:
            compiling = []
            for rows, loops in sizes.items():
                tokens = inputs.tokens(config, mesh, rows, job.steps)
                for form, step in steps.items():
                    cache = inputs.cache(config, mesh, rows, job.context)
                    loops[form] = Loop(job, step, params, cache, tokens)
                compiling.append(pool.submit(_compile, loops))
            for rows, future in zip(sizes, compiling, strict=True):
                future.result()
                tell(progress=f"compiled m = {rows}")
        meeting.exchange(None)  # no compiler runs beside a timing
        for rows, loops in sizes.items():
            tell(case=dataclasses.asdict(_measure(job, rows, loops, meeting)))
        meeting.exchange(None)


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
