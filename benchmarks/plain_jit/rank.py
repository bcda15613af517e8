"""One rank's process: it compiles every form at every size, and then checks and times them."""

import collections
import dataclasses
import faulthandler
import functools
import importlib
import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_custom_ar as car
from benchmarks.plain_jit import inputs
from benchmarks.plain_jit.job import BY_HAND, DECODE, FUSE, GRADIENT, XLA, Case, Job, launcher
from examples import llama, plain
from examples.blocks import Params
from examples.ranks import AXIS, Ranks
from jax_custom_ar._fuse import _compiled
from jax_custom_ar._measure import machine
from jax_custom_ar._measure.workloads import relative_error
from jax_custom_ar._peers._rendezvous import Rendezvous
from jax_custom_ar._planner._strategies import why_too_long

# Queued together, so that the device is busy while the host prepares all but the first.
_RUNS = 4
# Prefill and training take sequences of this length, and fewer steps.
_SEQUENCE, _LONG_STEPS = 512, 2
_TOLERANCE = 0.05


def forms(job: Job, ranks: Ranks) -> dict[str, Callable[..., Any]]:
    step = jax.jit(functools.partial(plain.forward, job.config))
    by_hand = llama.parallel_forward(job.config, llama.Fused(), ranks)
    return {XLA: step, FUSE: car.fuse(step, strategy=job.strategy), BY_HAND: jax.jit(by_hand)}


class Loop:
    """A form's steps as one program. Each gives an array to compare, and some state.

    Decoding goes over the last positions of the form's own cache. The tokens are given and not
    sampled, so that the forms' last results can be compared.
    """

    def __init__(
        self, job: Job, work: str, rows: int, forward: Callable[..., Any], params: Params
    ) -> None:
        mesh, length = params.embedding.sharding.mesh, math.gcd(rows, _SEQUENCE)  # type: ignore[attr-defined]
        shape = (job.steps, rows, 1) if work == DECODE else (_LONG_STEPS, rows // length, length)
        tokens = inputs.tokens(job.config, mesh, shape)

        def loss(params: Params, tokens: Array) -> Array:
            return jax.nn.logsumexp(forward(params, tokens, None, 0)[0], -1).mean()

        def step(params: Params, tokens: Array, state: Any, i: Array) -> tuple[Array, Any]:
            if work == GRADIENT:
                gradient = jax.grad(loss)(params, tokens)
                return gradient.embedding.astype(jnp.float32), gradient
            position = job.context - job.steps + i if work == DECODE else 0
            return forward(params, tokens, state, position)

        def steps(params: Params, state: Any, tokens: Array) -> tuple[Array, Any]:
            shown = (*shape[1:], job.config.vocab) if work != GRADIENT else params.embedding.shape
            first = jnp.zeros_like(tokens, jnp.float32, shown), state
            return lax.fori_loop(
                0, len(tokens), lambda i, s: step(params, tokens[i], s[1], i), first
            )

        state: Any = None
        if work == DECODE:
            state = inputs.cache(job.config, mesh, rows, job.context)
        elif work == GRADIENT:
            state = jax.tree.map(jnp.zeros_like, params)
        self._steps, self._params, self._state, self._tokens = len(tokens), params, state, tokens
        self._lowered = jax.jit(steps, donate_argnums=1).lower(params, state, tokens)

    def compile(self, share_autotuning: bool) -> None:
        self._program = self._lowered.compile({"xla_gpu_shard_autotuning": share_autotuning})

    def collectives(self) -> dict[str, int]:
        found = _compiled.collectives(self._program.as_text() or "")
        return dict(collections.Counter(collective.kind for collective in found))

    def run(self) -> Array:
        shown, self._state = self._program(self._params, self._state, self._tokens)
        return shown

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


def wrong_collectives(found: dict[str, dict[str, int]], sums: int, ours: bool) -> Iterator[str]:
    """Where a forward pass is not what its name says. `ours` is whether `fuse` takes its sums."""
    for form in (XLA, FUSE, *[BY_HAND] * ours):
        kinds, kind = found[form], "ours" if ours and form != XLA else "all-reduce"
        if set(kinds) != {kind} or kinds[kind] < sums:
            yield f"'{form}' has the collectives {kinds}, and should have { ({kind: sums}) }"


def _measure(job: Job, work: str, rows: int, loops: dict[str, Loop], meeting: Rendezvous) -> Case:
    shown = {form: np.array(loop.run().addressable_data(0)) for form, loop in loops.items()}
    errors = {form: relative_error(found, shown[XLA]) for form, found in shown.items()}
    problems = [
        f"the results of '{form}' are off by {error:.2g}"
        for form, error in errors.items()
        if not error <= _TOLERANCE
    ]
    collectives = {form: loop.collectives() for form, loop in loops.items()}
    if (
        (job.emulated or jax.default_backend() == "gpu")
        and work != GRADIENT
        and job.strategy == "auto"
    ):
        ours = not why_too_long(2 * rows * job.config.hidden)
        problems += wrong_collectives(collectives, 2 * job.layers, ours)
    problems = sorted({text for own in meeting.exchange(problems).values() for text in own})

    taken: dict[str, list[tuple[float, float]]] = {form: [] for form in loops}
    for turn in range(job.rounds):
        for form in list(loops)[:: -1 if turn % 2 else 1]:
            taken[form].append(loops[form].sample())
    samples = {form: [us for us, _ in pairs] for form, pairs in taken.items()}
    queuing = max(float(np.median([share for _, share in pairs])) for pairs in taken.values())
    return Case(work, jax.process_count(), rows, samples, collectives, errors, queuing, problems)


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

    warnings.simplefilter("ignore", car.NothingFusedWarning)  # The collectives are checked.
    # Left implicit, connecting would happen on the compiling threads, in any order.
    with car.connect(mesh, AXIS):
        tell(machine=machine.describe(), progress="connected")
        params, steps = inputs.params(config, mesh), forms(job, ranks)
        sizes: dict[tuple[str, int], dict[str, Loop]] = {size: {} for size in job.sizes}
        tell(progress="drew the weights")
        with ThreadPoolExecutor(job.threads) as pool:
            compiling = []
            for size, loops in sizes.items():
                loops |= {form: Loop(job, *size, step, params) for form, step in steps.items()}
                compiling.append(pool.submit(_compile, loops))
            for (work, rows), future in zip(sizes, compiling, strict=True):
                future.result()
                tell(progress=f"compiled {work} at m = {rows}")
        meeting.exchange(None)  # no compiler runs beside a timing
        for size, loops in sizes.items():
            tell(case=dataclasses.asdict(_measure(job, *size, loops, meeting)))
        meeting.exchange(None)


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
