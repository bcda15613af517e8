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

from jax_custom_ar import Topology, declare_topology
from jax_custom_ar._base import _native
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import Arrays, Fetched, Step, Workload, WrongResult

# XLA makes a graph of five commands or more.
SHORT = 5
NO_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}

# The end of a custom call's description, as in "all_reduce(bfloat16[1,64]) by two_shot".
_EXCHANGE = re.compile(r"\](?:, \w+)?\) by (\w+)")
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
      topology: what to plan for, in place of the connection's.
      check: replaces the workload's check, for a step that computes something else.
    """

    work: Workload
    step: Step
    links: int
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    lossy: bool = False
    topology: Topology | None = None
    check: Callable[[Fetched], float] | None = None


def links_for(work: Workload, most: int) -> int:
    """Up to `most` calls: fewer for large messages, whose outputs all stay alive."""
    return min(most, max(4, (256 << 20) // (work.nbytes * work.world)))


def launches(compiled: jax.stages.Compiled) -> collections.Counter[str]:
    """How many instructions of each kind launch work, in the program's entry computation."""
    entry = (compiled.as_text() or "").partition("\nENTRY ")[2].partition("\n}")[0]
    return collections.Counter(m[1] for line in entry.splitlines() if (m := _LAUNCH.search(line)))


def _fresh(x: jax.Array) -> jax.Array:
    """`x` in a buffer of its own, as a matmul would leave it. No input is as low as the bound."""
    return lax.optimization_barrier(jnp.maximum(x, -1000))


def producer(like: Contender) -> Contender:
    """Only the kernel that gives an in-place contender a fresh input, whose time is not its own."""

    def check(results: Fetched) -> float:
        x = like.work.own()["x"]
        if not all(np.array_equal(part[-1], x[rank, -1]) for rank, part in results["x"].items()):
            raise WrongResult("the fresh input differs from x")
        return 0.0

    work = dataclasses.replace(like.work, pattern="sum")
    return Contender(work, lambda own, _: {"x": _fresh(own["x"])}, like.links, check=check)


def _link(ranks: Ranks, step: Step, in_place: bool) -> Callable[..., Any]:
    @jax.jit  # Traced and lowered once for the whole chain.
    def link(own: Arrays, common: Arrays, carried: Arrays) -> Any:
        fresh = {"x": _fresh(own["x"])} if in_place else {}
        results = ranks.map(step)(own | carried | fresh, common)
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
        link = _link(ranks, contender.step, in_place=False)
        sharding = inputs[0]["x"].sharding

        def abstract(a: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding)

        results = jax.eval_shape(link, *inputs, jax.tree.map(abstract, self._carried))[2]
        self._types = jax.eval_shape(_storable, results)
        state = jax.tree.map(abstract, (self._types, np.zeros(ranks.world, np.float32)))
        topology = contender.topology
        with declare_topology(topology) if topology else contextlib.nullcontext():
            # XLA's all-reduce overwrites its input, and would copy an x that is needed again.
            self.in_place = ranks.mesh is not None and "stablehlo.all_reduce" in (
                _chain(link, tuple(self._carried), 1).lower(state, *inputs).as_text()
            )
            if self.in_place:
                link = _link(ranks, contender.step, in_place=True)
            lowered = [
                _chain(link, tuple(self._carried), length).lower(state, *inputs)
                for length in (SHORT, SHORT + contender.links)
            ]
        self._programs = [pool.submit(low.compile, dict(contender.options)) for low in lowered]
        self._state: Any = None

    def start(self) -> float:
        """Checks the short chain's results, warms both chains up, and returns the error."""
        blank = {k: np.zeros(a.shape, a.dtype) for k, a in self._types.items()}
        self._state = self.ranks.put((blank | self._carried, np.zeros(self.ranks.world, "f4")))
        contender = self.contender
        with self.settings():
            self.run(long=False)
            results = {name: self.ranks.fetch(a) for name, a in self._state[0].items()}
            # Before the check, so that a process whose check fails leaves no peer waiting.
            self.run(long=True, times=3)
            self.run(long=False, times=2).block_until_ready()
        if contender.check:
            return contender.check(results)
        return contender.work.check(results, SHORT, contender.lossy)

    def run(self, long: bool, times: int = 1) -> jax.Array:
        """Queues a chain. The array is ready when it has run, and valid until the next run."""
        program = self._programs[long].result()
        for _ in range(times):
            self._state = program(self._state, *self._inputs)
        return self._state[1]

    def launches_per_call(self) -> dict[str, float]:
        short, long = (launches(program.result()) for program in self._programs)
        return {kind: count / self.contender.links for kind, count in (long - short).items()}

    def exchange(self) -> str | None:
        """The exchange that our kernels run, as the compiled program describes it."""
        found = _EXCHANGE.findall(self._programs[0].result().as_text() or "")
        return next((name for name in found if name != "none"), None)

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
