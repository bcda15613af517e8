"""Chains of dependent calls, unrolled in one program so that XLA captures them as a CUDA graph."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_custom_ar import Topology, declare_topology
from jax_custom_ar._measure import clocks
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.timing import Runner
from jax_custom_ar._measure.workloads import Arrays, Fetched, Step, Workload, WrongResult

# XLA makes a graph of five commands or more.
SHORT = 5
NO_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}

# The end of a custom call's description, as in "all_reduce(bfloat16[1,64]) by two_shot".
_EXCHANGE = re.compile(r"\](?:, \w+)?\) by (\w+)")
_SAMPLE_SECONDS = 0.004


@dataclasses.dataclass(frozen=True)
class Chain:
    """A contender that is one way to do a workload.

    Attributes:
      links: how many more calls the long chain has than the short one.
      options: XLA's compiler options.
      lossy: whether its sum travels as FP8.
      topology: what to plan for, in place of the connection's.
      check: replaces the workload's check, for a step that computes something else.
      inspect: gets the compiled program's text, and raises if that is not the one meant.
      host_clock: whether the host's cost of a call counts.
    """

    work: Workload
    step: Step
    links: int
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lossy: bool = False
    topology: Topology | None = None
    check: Callable[[Fetched], float] | None = None
    inspect: Callable[[str], None] = lambda text: None
    host_clock: bool = False

    @property
    def _inputs(self) -> Workload:
        """The simplest workload with the same inputs."""
        return dataclasses.replace(self.work, pattern="norm", keep_norm=False)

    @property
    def holds(self) -> Mapping[Hashable, float]:
        return {self._inputs: self.work.nbytes * self.work.world}

    def trace(self, ranks: Ranks, shared: dict[Hashable, Any]) -> "Chains":
        key = ranks, self._inputs
        if key not in shared:
            shared[key] = ranks.put(self.work.own()), ranks.put(self.work.common(), common=True)
        return Chains(ranks, self, shared[key])


def links_for(work: Workload, most: int) -> int:
    """Up to `most` calls: fewer for large messages, whose outputs all stay alive."""
    return min(most, max(4, (256 << 20) // (work.nbytes * work.world)))


def exchange_in(text: str) -> str | None:
    """The exchange that our kernels run, as a compiled program describes it."""
    return next((name for name in _EXCHANGE.findall(text) if name != "none"), None)


def _fresh(x: jax.Array) -> jax.Array:
    """`x` in a buffer of its own, as a matmul would leave it. No input is as low as the bound."""
    return lax.optimization_barrier(jnp.maximum(x, -1000))


def _producer(like: Chain) -> Chain:
    """Only the kernel that gives an in-place contender a fresh input, whose time is not its own."""

    def check(results: Fetched) -> float:
        x = like.work.own()["x"]
        if not all(np.array_equal(part[-1], x[rank, -1]) for rank, part in results["x"].items()):
            raise WrongResult("the fresh input differs from x")
        return 0.0

    work = dataclasses.replace(like.work, pattern="sum")
    options: Arrays = {"check": check, "host_clock": like.host_clock}
    return Chain(work, lambda own, _: {"x": _fresh(own["x"])}, like.links, **options)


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


class Chains(Runner):
    """A contender's short and long chain, which run on one donated state."""

    def __init__(self, ranks: Ranks, contender: Chain, inputs: tuple[Arrays, Arrays]) -> None:
        self.ranks, self.contender, self._inputs = ranks, contender, inputs
        self._carried = contender.work.carried()
        link, x = _link(ranks, contender.step, in_place=False), inputs[0]["x"]

        def abstract(a: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(x), *a.shape[1:]), a.dtype, sharding=x.sharding)

        topology, carries = contender.topology, tuple(self._carried)
        with declare_topology(topology) if topology else contextlib.nullcontext():
            results = jax.eval_shape(link, *inputs, jax.tree.map(abstract, self._carried))[2]
            self._types = jax.eval_shape(_storable, results)
            state = jax.tree.map(abstract, (self._types, np.zeros(1, np.float32)))
            # XLA's all-reduce overwrites its input, and would copy an x that is needed again.
            in_place = ranks.mesh is not None and "stablehlo.all_reduce" in (
                _chain(link, carries, 1).lower(state, *inputs).as_text()
            )
            if in_place:
                link = _link(ranks, contender.step, in_place=True)
            self._lowered = [
                _chain(link, carries, length).lower(state, *inputs)
                for length in (SHORT, SHORT + contender.links)
            ]
        self.producer = Chains(ranks, _producer(contender), inputs) if in_place else None

    def compile(self) -> None:
        self._programs = [low.compile(dict(self.contender.options)) for low in self._lowered]
        text = self._programs[0].as_text() or ""
        self.exchange = exchange_in(text)
        self.contender.inspect(text)
        if self.producer:
            self.producer.compile()

    def start(self, earlier: Mapping[str, Runner]) -> float:
        """Checks the short chain's results."""
        ranks, contender = self.ranks, self.contender
        blank = {k: np.zeros((ranks.world, *a.shape[1:]), a.dtype) for k, a in self._types.items()}
        self._state = ranks.put((blank | self._carried, np.zeros(ranks.world, "f4")))
        self.run(False, 1)
        results = {name: ranks.fetch(a) for name, a in self._state[0].items()}
        # All that waits for peers comes before the check, which may fail in one process alone.
        self.run(True, 3)
        self.run(False, 2).block_until_ready()
        least_seconds = contender.links * contender.work.nbytes / 1e12
        runs = int(np.clip(_SAMPLE_SECONDS / least_seconds, 1, clocks.MOST_RUNS))
        self._watch = clocks.Stopwatch(self.run, ranks, runs, contender.links, contender.host_clock)
        if self.producer:
            self.producer.start({})
        if contender.check:
            return contender.check(results)
        return contender.work.check(results, SHORT, contender.lossy)

    def run(self, long: bool, times: int) -> jax.Array:
        """Queues a chain. The array is ready when it has run, and valid until the next run."""
        for _ in range(times):
            self._state = self._programs[long](self._state, *self._inputs)
        return self._state[1]

    def sample(self) -> Mapping[str, float]:
        found = self._watch.sample()
        if not self.producer:
            return found
        extra = self.producer.sample()
        return {clock: us - extra.get(clock, min(extra.values())) for clock, us in found.items()}
