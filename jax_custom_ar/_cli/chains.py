"""Chains of dependent calls, unrolled in one program so that XLA captures them as a CUDA graph."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_custom_ar import _native
from jax_custom_ar._cli.ranks import Ranks
from jax_custom_ar._cli.workloads import Arrays, Step, Workload

# XLA makes a graph of five commands or more.
SHORT = 5
NO_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}

_LAUNCH = re.compile(
    r" (fusion|custom-call|copy|while|sort|(?:all-reduce|all-gather|async)(?:-start)?)\("
)


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a workload.

    Attributes:
      links: how many more calls the long chain has than the short one.
      options: XLA's compiler options.
      environment: JAX_CUSTOM_AR_* variables that hold while it runs.
      lossy: whether its sum travels as FP8.
      check: replaces the workload's check, for a step that computes something else.
    """

    work: Workload
    step: Step
    links: int
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    lossy: bool = False
    check: Callable[[dict[str, dict[int, np.ndarray]]], float] | None = None


def links_for(work: Workload, most: int) -> int:
    """Up to `most` calls: fewer for large messages, whose outputs all stay alive."""
    return min(most, max(4, (256 << 20) // (work.nbytes * work.world)))


def launches(compiled: jax.stages.Compiled) -> collections.Counter[str]:
    """How many instructions of each kind launch work, in the program's entry computation."""
    entry = (compiled.as_text() or "").partition("\nENTRY ")[2].partition("\n}")[0]
    return collections.Counter(m[1] for line in entry.splitlines() if (m := _LAUNCH.search(line)))


def _link(ranks: Ranks, step: Step) -> Callable[..., Any]:
    @jax.jit  # Traced and lowered once for the whole chain.
    def link(own: Arrays, common: Arrays, carried: Arrays) -> Any:
        results = ranks.map(step)(own | carried, common)
        # As a model's matmuls would, this stops XLA from fusing or sharing work between calls.
        own, common, results = lax.optimization_barrier((own, common, results))
        # XLA drops a result that nothing reads, barrier or not. One element keeps all of it.
        corners = [a[:, 0, 0].astype(jnp.float32) for k, a in results.items() if k not in carried]
        return own, common, results, sum(corners)

    return link


def _storable(results: Arrays) -> Arrays:
    """Widens four-bit codes, which not every compiled program takes back as an argument."""
    return {
        name: a.astype(jnp.float8_e4m3fn) if a.dtype == jnp.float4_e2m1fn else a
        for name, a in results.items()
    }


def _chain(link: Callable[..., Any], carries: tuple[str, ...], length: int) -> Any:
    def chain(state: tuple[Arrays, jax.Array], own: Arrays, common: Arrays) -> Any:
        results, witness = state
        for _ in range(length):
            own, common, results, corners = link(own, common, {k: results[k] for k in carries})
            witness += corners
        return _storable(results), witness

    # Results land in the last run's buffers: nothing is copied, and no graph is recorded again.
    return jax.jit(chain, donate_argnums=0, keep_unused=True)


class Chains:
    """A contender's short and long chain. They compile in `pool`, and run on one donated state."""

    def __init__(
        self, ranks: Ranks, contender: Contender, inputs: tuple[Arrays, Arrays], pool: Executor
    ) -> None:
        self.ranks, self.contender, self._inputs = ranks, contender, inputs
        self._carried = contender.work.carried()
        link = _link(ranks, contender.step)
        sharding = inputs[0]["x"].sharding

        def abstract(a: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding)

        results = jax.eval_shape(link, *inputs, jax.tree.map(abstract, self._carried))[2]
        self._types = jax.eval_shape(_storable, results)
        state = jax.tree.map(abstract, (self._types, np.zeros(ranks.world, np.float32)))
        self._programs = [
            pool.submit(
                _chain(link, tuple(self._carried), length).lower(state, *inputs).compile,
                dict(contender.options),
            )
            for length in (SHORT, SHORT + contender.links)
        ]
        self._state: Any = None

    def start(self) -> float:
        """Checks the short chain's results, warms both chains up, and returns the error."""
        blank = {k: np.zeros(a.shape, a.dtype) for k, a in self._types.items()}
        self._state = self.ranks.put((blank | self._carried, np.zeros(self.ranks.world, "f4")))
        contender = self.contender
        with self.settings():
            self.run(long=False)
            results = {name: self.ranks.fetch(a) for name, a in self._state[0].items()}
            if contender.check:
                error = contender.check(results)
            else:
                error = contender.work.check(results, SHORT, contender.lossy)
            del results  # On the CPU they are views, which would block donation.
            self.run(long=True, times=3)
            self.run(long=False, times=2).block_until_ready()
        return error

    def run(self, long: bool, times: int = 1) -> jax.Array:
        """Queues a chain. The array is ready when it has run, and valid until the next run."""
        program = self._programs[long].result()
        for _ in range(times):
            self._state = program(self._state, *self._inputs)
        return self._state[1]

    def launches_per_call(self) -> dict[str, float]:
        short, long = (launches(program.result()) for program in self._programs)
        return {kind: count / self.contender.links for kind, count in (long - short).items()}

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """The launch settings are the process's, and are read at each launch or capture."""
        before = {name: os.environ.get(name) for name in self.contender.environment}
        os.environ.update(self.contender.environment)
        try:
            _native.apply_environment()
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
            _native.apply_environment()
