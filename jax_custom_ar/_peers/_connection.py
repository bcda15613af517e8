"""`connect`, and the life of a connection: checking it, closing it, and closing it at exit."""

import atexit
import contextlib
import numbers
import sys
import threading
import warnings
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

import jax
from jax.sharding import Mesh

from jax_custom_ar._base import _config, _native
from jax_custom_ar._base._axes import AxisName
from jax_custom_ar._base._errors import CollectiveError, FallbackWarning
from jax_custom_ar._call import _collective
from jax_custom_ar._peers import _driver
from jax_custom_ar._peers._nvml import GpuFacts
from jax_custom_ar._peers._peer_memory import GRANULE, Workspace
from jax_custom_ar._peers._setup import Settings, Setup
from jax_custom_ar._planner._groups import Groups
from jax_custom_ar._planner._strategies import DEFAULT_WORKSPACE_BYTES
from jax_custom_ar._planner._topology import Topology

# The ranks of a `vmap` axis share a GPU, and so by default this many bytes, unless that leaves
# each too few for a wide row of every other.
_VMAP_WORKSPACES_BYTES, _LEAST_VMAP_BYTES = 512 << 20, 16 << 20
_EXIT_SECONDS = 2.0

_lock = threading.RLock()
_open: dict[tuple[Groups, tuple[jax.Device, ...]], "Connection"] = {}
_untold: list[str] = []  # failures of closed connections that nothing has raised


class Connection:
    """The peer memory of one mesh axis. `connect` makes it; as a context manager it closes itself.

    Attributes:
      topology: how the ranks are linked, and so which strategies can run.
      gpus: what NVML says about each device of the mesh. Empty off NVIDIA GPUs.
      workspace_bytes: the size of each rank's workspace.
    """

    def __init__(self, devices: tuple[jax.Device, ...], groups: Groups, settings: Settings) -> None:
        self._identity = (groups, devices)
        self._workspaces: list[Workspace] = []
        self._reported = False
        self.workspace_bytes = settings.workspace_bytes
        self.gpus: list[GpuFacts] = []
        self.topology = settings.topology or Topology(
            groups.world, "none", "the devices are not NVIDIA GPUs, so calls run as plain JAX"
        )
        if all(map(_driver.is_cuda, devices)) and not _config.disabled():
            _native.apply_environment()
            setup = Setup(devices, groups, settings)
            setup.run()
            self._workspaces, self.topology, self.gpus = (
                setup.workspaces,
                setup.topology,
                setup.gpus,
            )
            if setup.failure:
                message = f"all ranks fall back to XLA's collectives: {setup.failure}"
                warnings.warn(message, FallbackWarning, stacklevel=4)

    @property
    def multiprocessors(self) -> int | None:
        """The most that a rank's kernel may take, or None if there are no kernels."""
        return next((workspace.geometry.multiprocessors for workspace in self._workspaces), None)

    @property
    def closed(self) -> bool:
        return _open.get(self._identity) is not self

    def epochs(self) -> dict[int, int]:
        """How many kernels each of this process's ranks has run, read from device memory.

        On a mesh with several groups, the first one that this process takes part in is shown.
        """
        self._wait()
        return next((w.each_rank(w.native.epoch) for w in self._workspaces), {})

    def check(self) -> None:
        """Waits for the calls in flight, and raises `CollectiveError` if any call has failed."""
        self._wait()
        if failure := self._failure():
            self._reported = True
            raise CollectiveError(failure)

    def close(self) -> None:
        """Waits for the calls in flight and frees the workspaces. Raises a failure not yet seen."""
        if failure := self._close(None):
            raise CollectiveError(failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif failure := self._close(_EXIT_SECONDS):
            _untold.append(failure)

    def __repr__(self) -> str:
        state = "closed" if self.closed else self.topology.reason
        return f"<Connection of {self.topology.world} ranks: {state}>"

    def _wait(self, patience: float | None = None) -> None:
        """Waits until the local GPUs are idle. Ctrl-C, or `patience`, makes our kernels give up."""
        if not self._workspaces:
            return
        errors: list[RuntimeError] = []
        idle = threading.Event()

        def synchronize() -> None:
            try:
                for workspace in self._workspaces:
                    workspace.each_rank(lambda _: _native.module.synchronize())
            except RuntimeError as error:
                errors.append(error)
            finally:
                idle.set()

        if patience is not None:
            # Python starts no threads at exit, so the module keeps this deadline.
            for workspace in self._workspaces:
                workspace.native.abort_after(patience)
            synchronize()
        else:
            threading.Thread(target=synchronize, daemon=True).start()
            try:
                idle.wait()
            except BaseException:
                for workspace in self._workspaces:
                    workspace.native.abort()
                # A thread that leaves the module while Python exits would abort the process.
                if idle.wait(_EXIT_SECONDS):
                    for workspace in self._workspaces:
                        workspace.native.resume()
                raise
        if errors:
            raise errors[0]

    def _failure(self) -> str:
        found = (w.each_rank(w.native.failure).values() for w in self._workspaces)
        return next((text for texts in found for text in texts if text), "")

    def _close(self, patience: float | None) -> str:
        """Closes, and returns the failure that nobody has been told of."""
        with _lock:
            if self.closed:
                return ""
            self._wait(patience)
            told = self._reported or any(w.native.reported for w in self._workspaces)
            failure = "" if told else self._failure()
            del _open[self._identity]
            while self._workspaces:
                self._workspaces.pop().release()
            return failure


def _positive(name: str, value: Any, kind: type, least: float, most: float) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(
            f"{name} is {value!r}; pass {'an int' if kind is numbers.Integral else 'a number'}"
        )
    if not least <= value <= most:  # type: ignore[operator]
        raise ValueError(f"{name} is {value!r}; use a value from {least} to {most}")


def _connect(
    devices: Sequence[jax.Device],
    groups: Groups,
    timeout: float | None = None,
    workspace_bytes: int | None = None,
    multiprocessors: int | None = None,
    multicast: bool = False,
    topology: Topology | None = None,
) -> Connection:
    _positive("timeout", timeout, numbers.Real, 0.001, 10**9)
    _positive("workspace_bytes", workspace_bytes, numbers.Integral, GRANULE, 1 << 31)
    _positive("multiprocessors", multiprocessors, numbers.Integral, 1, 1 << 16)
    if topology is not None and getattr(topology, "world", None) != groups.world:
        raise ValueError(f"topology is {topology!r}; pass a Topology of {groups.world} ranks")
    size = DEFAULT_WORKSPACE_BYTES
    if groups.stacked:
        size = min(size, max(_LEAST_VMAP_BYTES, _VMAP_WORKSPACES_BYTES // groups.world))
    settings = Settings(
        timeout=float(timeout or _config.timeout()),
        workspace_bytes=int(workspace_bytes or size) // GRANULE * GRANULE,
        multiprocessors=multiprocessors and int(multiprocessors),
        multicast=bool(multicast) or _collective.default_strategy() == "multicast",
        topology=topology,
    )
    identity = (groups, tuple(devices))
    with _lock:
        if identity in _open and (failure := _open[identity]._close(None)):
            warnings.warn(f"before reconnecting: {failure}", RuntimeWarning, stacklevel=3)
        connection = _open[identity] = Connection(identity[1], groups, settings)
        return connection


def connect(
    mesh: Mesh,
    axis_name: AxisName,
    *,
    timeout: float | None = None,
    workspace_bytes: int | None = None,
    multiprocessors: int | None = None,
    multicast: bool = False,
    topology: Topology | None = None,
) -> Connection:
    """Reads the topology, maps peer memory and proves it with an exchange.

    Every process of the mesh calls it. It replaces an earlier connection of the same ranks, and is
    implicit wherever lowering sees a concrete mesh.

    Args:
      mesh: the devices.
      axis_name: the mesh axis, or tuple of axes, that calls sum over.
      timeout: seconds that a rank waits for its peers. The default is JAX_CUSTOM_AR_TIMEOUT.
      workspace_bytes: memory for each rank, rounded down to 2 MiB. Larger messages go in pieces.
      multiprocessors: the most multiprocessors' worth of blocks that a call may use.
      multicast: also set up and test NVSwitch multicast.
      topology: plan for this topology instead of the one that NVML shows.
    """
    groups = Groups.of_mesh(mesh, axis_name)
    if not isinstance(mesh, Mesh):
        raise TypeError("mesh is an AbstractMesh, which has no devices; pass a Mesh")
    if not mesh.local_devices:
        raise ValueError(f"mesh has no device of process {jax.process_index()}")
    devices = list(mesh.devices.flat)
    return _connect(devices, groups, timeout, workspace_bytes, multiprocessors, multicast, topology)


def connect_vmap(
    world: int,
    device: jax.Device | None = None,
    *,
    timeout: float | None = None,
    workspace_bytes: int | None = None,
    multiprocessors: int | None = None,
    multicast: bool = False,
    topology: Topology | None = None,
) -> Connection:
    """`connect` for the `world` ranks of a `vmap` axis. It is implicit on the default device."""
    _positive("world", world or 0, numbers.Integral, 1, 1 << 16)
    devices, groups = [device or default_device()], Groups.of_vmap(int(world))
    return _connect(devices, groups, timeout, workspace_bytes, multiprocessors, multicast, topology)


def default_device() -> jax.Device:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def implicit(devices: Sequence[jax.Device], groups: Groups, multicast: bool) -> Connection:
    """The open connection of these ranks, or a new one. New programs then attach to it."""
    with _lock:
        connection = _open.get((groups, tuple(devices)))
        if connection is None:
            return _connect(devices, groups, multicast=multicast)
        for workspace in connection._workspaces:
            workspace.native.prefer()
        return connection


def latest(groups: Groups) -> Connection | None:
    """The newest open connection of these groups, on whatever devices."""
    with _lock:
        return next((c for (g, _), c in reversed(_open.items()) if g == groups), None)


@atexit.register
def _close_all() -> None:
    for connection in list(_open.values()):
        with contextlib.suppress(RuntimeError):  # The CUDA context may have failed already.
            if failure := connection._close(_EXIT_SECONDS):
                _untold.append(failure)
    for failure in _untold:
        _native.module.fail_at_exit()
        print(f"jax_custom_ar.CollectiveError: {failure}", file=sys.stderr)
