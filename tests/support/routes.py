"""Every route that a sum can take through the kernels, and means to mix, delay and break them."""

import contextlib
import dataclasses
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from tests.support.cases import MULTICAST, favouring, strategy_of
from tests.support.oracle import BF16
from tests.support.ways import AXIS

KERNELS = ("emulated", "cuda")
ON_KERNELS = pytest.mark.needs(kernels=KERNELS)
ON_GPU = pytest.mark.needs(kernels="cuda")
# Under vmap one launch holds every rank, so none can be late, absent or of another mind.
SEPARATE_RANKS = pytest.mark.needs(kernels=KERNELS, ranks=("devices", "processes"))
CONNECT_OPTIONS = {"multicast": True, "workspace_bytes": 8 << 20}
# JAX raises a handler's error as a ValueError if it comes before dispatch has returned.
CALL_FAILED = (jax.errors.JaxRuntimeError, ValueError)
RECORD_EVERYTHING = {"xla_gpu_graph_min_graph_size": 1}


@dataclasses.dataclass(frozen=True)
class Route:
    """An exchange, with or without a sharded residual."""

    exchange: str
    sharded: bool = False

    def __str__(self):
        return self.exchange + "-sharded" * self.sharded

    @property
    def strategy(self):
        return strategy_of(self.exchange)

    def fused(self, x, **options):
        return car.all_reduce_rms_norm(
            x, AXIS, strategy=self.strategy, shard_residual=self.sharded, **options
        )

    def total(self, x, hint):
        """The sum of an `x` that holds one positive value, where that sum should be `hint`.

        A sharded route gathers only the norm. With `hint` as its weight that is the sum again, and
        a rank's own rows are replaced by what it really added.
        """
        if not self.sharded:
            return car.all_reduce(x, AXIS, strategy=self.strategy)
        out = self.fused(x, weight=jnp.full(x.shape[-1:], hint, x.dtype), eps=0.0)
        share = len(out.residual)
        own = jnp.arange(len(x))[:, None] // share == lax.axis_index(AXIS)
        added = jnp.tile(out.residual, (lax.axis_size(AXIS), 1))[: len(x)]
        return jnp.where(own, added, out.norm)


# The planner picks one variant of a strategy for a whole program, so all routes take two programs.
MIXES = (
    (
        Route("one_shot"),
        Route("two_shot"),
        Route("multicast_one_shot"),
        Route("fp8_wire"),
        Route("two_shot", sharded=True),
        Route("fp8_wire", sharded=True),
    ),
    (
        Route("one_shot_pull"),
        Route("multicast_two_shot"),
        Route("fp8_wire_islands"),
        Route("multicast_two_shot", sharded=True),
        Route("pipelined"),
        Route("pipelined", sharded=True),
    ),
)
ROUTES = (*MIXES[0], *MIXES[1])
ONE_SHOT = ROUTES[0]
EACH_ROUTE = pytest.mark.parametrize("route", ROUTES, ids=str)


def connect(ranks, world=4, **options):
    return ranks(world, **CONNECT_OPTIONS | options)


def usable(group, route):
    """`route`, or its nearest relative if these ranks lack multicast or are too few for islands."""
    if route.exchange in MULTICAST and not group.connection.topology.multicast:
        assert not on_one_gpu(group), group.connection.topology.multicast_reason
        return Route(route.exchange.removeprefix("multicast_"), route.sharded)
    if route.exchange == "fp8_wire_islands" and (group.world < 4 or group.world % 2):
        return Route("fp8_wire")
    return route


def mixes(group):
    return [[usable(group, route) for route in mix] for mix in MIXES]


def topology_for(world, routes):
    """What makes the planner take these routes."""
    exchanges = {route.exchange for route in routes}
    halves = (tuple(range(first, world, 2)) for first in (0, 1))
    islands = tuple(halves) if "fp8_wire_islands" in exchanges else ()
    tuning = favouring(exchanges, world, "pcie")
    return car.Topology(world, "pcie", islands=islands, multicast=True, tuning=tuning)


def lower_for(group, routes, fn, arguments, **jit_options):
    """`fn` over the ranks, lowered for what `group.put` gave, and shown to take `routes`."""
    with car.declare_topology(topology_for(group.world, routes)):
        lowered = group.jit(fn, **jit_options).lower(*arguments)
    text = lowered.as_text()
    for route in routes:
        assert f'exchange = "{route.exchange}"' in text, f"the program does not take {route}"
    return lowered


def compile_for(group, routes, fn, arguments, **jit_options):
    return lower_for(group, routes, fn, arguments, **jit_options).compile()


def holding(values=(1, 2, 3, 4), shape=(4, 4096), dtype=BF16):
    return np.stack([np.full(shape, value, dtype) for value in values])


def assert_all(got, value):
    values = np.unique(np.asarray(got, np.float32))
    assert values.tolist() == [value], f"the results hold {values[:8]}, and not only {value}"


def on_one_gpu(group):
    return len({gpu.uuid for gpu in group.connection.gpus}) == 1


def is_fast(group):
    """Whether a call takes microseconds. Emulated or time-sliced, it takes milliseconds."""
    sliced = group.way.ranks == "processes" and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ
    return group.way.kernels == "cuda" and not (sliced and on_one_gpu(group))


def workspace(group):
    (only,) = group.connection._workspaces
    return only


def rendezvous(group):
    """Waits for the ranks' other processes."""
    group.agreed(np.zeros((1, 1)))


def set_timeout(group, seconds):
    """Shortens the timeout after a warm-up, which may well take longer."""
    mine = workspace(group)
    mine.each_rank(lambda rank: mine.native.set_timeout(rank, seconds))
    rendezvous(group)


def discard(group):
    """Closes a connection that a test has spoilt or changed, so that the next test gets its own."""
    with contextlib.suppress(car.CollectiveError):
        group.connection.close()


def oversleep(group, x, rank, seconds):
    """In a program: `x`, late on one device of a process. Separate processes use `sleep_as`."""
    if group.way.ranks != "devices":
        return x

    def sleep(me):
        time.sleep(seconds * (np.asarray(me) == rank))
        return np.zeros((), x.dtype)

    return x + jax.pure_callback(sleep, jax.ShapeDtypeStruct((), x.dtype), lax.axis_index(AXIS))


def sleep_as(group, rank, seconds):
    if group.way.ranks == "processes" and rank in group.local_ranks:
        time.sleep(seconds)


def varying(value):
    return value + jnp.zeros_like(value) * lax.axis_index(AXIS).astype(value.dtype)


def unless_absent(route):
    """A function of `(x, absent)` in which that rank skips the call and returns its own `x`."""

    def fn(x, absent):
        hint = sum(range(lax.axis_size(AXIS) + 1))
        here = lax.axis_index(AXIS) != absent
        return lax.cond(here, lambda: varying(route.total(x, hint)), lambda: x)

    return fn


def put_out_of_step(group, rank, timeout):
    """Makes every wait fail, even under vmap: `rank` is set to a call that no peer will make."""
    set_timeout(group, timeout)
    mine = workspace(group)
    mine.each_rank(lambda r: r == rank and mine.native.reset(r, 1 << 20, timeout))
    rendezvous(group)


@contextlib.contextmanager
def ran_aside(connection, exactly=None, at_least=0):
    """Asserts that each rank ran so many kernels on its side channel.

    On a GPU the program must also have gone on meanwhile, which a CPU's never does.
    """

    def counts():
        connection.check()
        spaces = connection._workspaces
        aside = [n for w in spaces for n in w.each_rank(w.native.calls_aside).values()]
        return np.array(aside), sum(w.native.overlapped_calls for w in spaces)

    before = counts()
    yield
    aside, overlapped = (after - earlier for after, earlier in zip(counts(), before, strict=True))
    assert (aside >= at_least).all() and (exactly is None or (aside == exactly).all()), aside
    assert overlapped == (aside.sum() if jax.default_backend() == "gpu" else 0)
