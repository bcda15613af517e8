"""Runs one function on W ranks, whether they are devices, a `vmap` axis or processes."""

import contextlib
import copy
import dataclasses
import hashlib
import os

import jax
import numpy as np

import jax_custom_ar as car
from jax_custom_ar._measure import ranks as placing
from jax_custom_ar._peers import _connection
from jax_custom_ar._peers._rendezvous import Rendezvous
from tests import many_devices
from tests.support import oracle

AXIS, Placed = placing.AXIS, placing.Ranks
TIMEOUT = 20.0
# Filling the usual workspace's pages would be half of the emulated tests' time. Their messages fit
# this one as well, and the tests that connect by themselves keep the usual size.
EMULATED_WORKSPACE_BYTES = 16 << 20


class SatOut(BaseException):
    """This process holds no rank of the test's world, so the test passes here at once."""


@dataclasses.dataclass(frozen=True)
class Way:
    """What the ranks are ("devices", "vmap", "processes") and run ("plain", "emulated", "cuda")."""

    ranks: str
    kernels: str

    @property
    def is_default(self):
        return self == Way("devices", "plain")

    @property
    def has_collectives(self):
        """Whether XLA's own collectives work."""
        return self.ranks == "vmap" or many_devices.VARIABLE not in os.environ

    def holds(self, world):
        return self.ranks == "vmap" or world <= jax.device_count()


def over_ranks(fn, mesh, world):
    """`fn(*own, *replicated)` on each rank of `mesh`, or of a `vmap` axis if that is None."""
    return Placed(world, mesh).map(lambda own, replicated: fn(*own, *replicated), check_vma=True)


class Ranks:
    """The library's own `Ranks`, connected in one of the ways and with the checks that tests make.

    Attributes:
      mesh: their devices, or None under `vmap`.
      local_ranks: the ranks whose results this process sees.
    """

    def __init__(self, way, world, **connect_options):
        self.way, self.world = way, world
        options = {"timeout": TIMEOUT} | connect_options
        if way.kernels == "emulated":
            options.setdefault("workspace_bytes", EMULATED_WORKSPACE_BYTES)
        self._placed = Placed(world) if way.ranks == "vmap" else Placed.on_devices(world)
        self.mesh, self.local_ranks = self._placed.mesh, self._placed.local_ranks
        if not self.local_ranks:
            raise SatOut
        self.connection = self._placed.connect(**options)

    def moved(self, order):
        """The same ranks on the devices with these indices, without connecting them."""
        other = copy.copy(self)
        other.mesh = jax.sharding.Mesh(np.array(jax.devices())[list(order)], (AXIS,))
        other._placed = Placed(self.world, other.mesh)
        other.local_ranks = other._placed.local_ranks
        return other

    def jit(self, fn, **jit_options):
        """`fn(*own, *replicated)` as a jitted function of the two values that `put` gives."""
        return jax.jit(over_ranks(fn, self.mesh, self.world), **jit_options)

    def put(self, varying=(), replicated=()):
        """Moves two sequences of NumPy pytrees to the ranks. Arrays in `varying` are `[W, ...]`."""
        for array in jax.tree.leaves(varying):
            assert len(array) == self.world, f"a varying array has shape {array.shape}"
        assert isinstance(varying, tuple | list), "varying is a sequence of arguments"
        assert isinstance(replicated, tuple | list), "replicated is a sequence of arguments"
        own, common = jax.tree.map(np.asarray, (tuple(varying), tuple(replicated)))
        return self._placed.put(own), self._placed.put(common, common=True)

    def fetch(self, results):
        """Each local rank's own copy of the results, as NumPy `[len(local_ranks), ...]`."""
        return jax.tree.map(lambda a: np.stack([*self._placed.fetch(a).values()]), results)

    def compile(self, fn, **jit_options):
        """A function of `(varying, replicated)` that does as `run`, and compiles once a shape."""
        jitted = self.jit(fn, **jit_options)
        return lambda varying=(), replicated=(): self.fetch(jitted(*self.put(varying, replicated)))

    def run(self, fn, varying=(), replicated=()):
        """The results of `fn(*own, *replicated)`, with a leading dimension of local ranks."""
        return self.compile(fn)(varying, replicated)

    def agreed(self, results):
        """One copy of fetched results, once all ranks of all processes show the same bits."""
        digest = hashlib.sha256(b"".join(a[:1].tobytes() for a in jax.tree.leaves(results)))
        if self.way.ranks == "processes":
            rendezvous = Rendezvous(f"tests/{self.world}", range(self.world), TIMEOUT)
            digests = rendezvous.exchange(digest.hexdigest()[:16])
            assert len(set(digests.values())) == 1, f"processes hold different bits: {digests}"
        return jax.tree.map_with_path(
            lambda path, a: oracle.same_on_all_ranks(f"result{jax.tree_util.keystr(path)}", a),
            results,
        )

    @contextlib.contextmanager
    def kernels_ran(self, at_least=1):
        """Asserts that every local rank ran that many exchange kernels, and that none failed."""
        before = self.connection.epochs()
        try:
            yield
        except AssertionError:
            self.connection.check()  # A timeout explains a wrong value better than the value does.
            raise
        self.connection.check()
        if self.way.kernels == "plain" or self.world == 1:
            return
        after = self.connection.epochs()
        assert after, f"no kernel can run: {self.connection.topology.reason}"
        launches = {rank: (after[rank] - before[rank]) % 2**32 for rank in after}
        assert min(launches.values()) >= at_least, f"ranks ran {launches} kernels, not {at_least}"


def disconnect_all():
    connections = [*_connection._open.values()]
    had_kernels = any(connection.multiprocessors for connection in connections)
    for connection in connections:
        connection.close()
    if had_kernels:
        jax.clear_caches()  # Only lowering connects implicitly, and a cached program skips it.


class Pool:
    """Keeps ranks connected from test to test, and the processes of a job in step."""

    def __init__(self, way):
        self.way = way
        self._held = {}
        self._rendezvous = Rendezvous("tests", range(jax.process_count()), 6 * TIMEOUT)

    def ranks(self, world=4, **connect_options):
        assert self.way.holds(world), (
            f"this way has {jax.device_count()} ranks; give the test a parameter `world`, or "
            f"mark it needs(world={world}), so that it is deselected"
        )
        options, held = self._held.get(world, (None, None))
        if options != connect_options or held.connection.closed:
            self._held[world] = connect_options, Ranks(self.way, world, **connect_options)
        return self._held[world][1]

    def agree(self, flag):
        """Waits for every process, and returns whether `flag` is true in any."""
        return any(self._rendezvous.exchange(bool(flag)).values())

    def tidy(self, test_failed):
        """After a test: if a connection may be unusable in any process, all start afresh."""
        for _, held in self._held.values():
            try:
                held.connection.check()
            except car.CollectiveError:
                test_failed = True
            test_failed |= held.connection.closed
        if self.agree(test_failed):
            while self._held:
                with contextlib.suppress(car.CollectiveError):
                    self._held.popitem()[1][1].connection.close()
