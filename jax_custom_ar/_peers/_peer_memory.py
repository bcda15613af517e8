"""One group's workspaces, as one process maps them.

Rank r's workspace is at `base + r * size`, and the multicast view of all of them comes last.
Recorded command buffers hold these addresses, so they stay reserved for the life of the process,
and reconnecting maps new memory at the same ones.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax_custom_ar._base import _native
from jax_custom_ar._peers import _driver
from jax_custom_ar._peers._driver import DriverError, Gpu, Shareable

GRANULE = 2 << 20
FIRST_EPOCH = 0

_reserved: dict[object, tuple[int, Any]] = {}


@dataclasses.dataclass(frozen=True)
class Geometry:
    """What launch shapes and offsets follow from. It is equal on every rank."""

    world: int
    size: int
    multiprocessors: int
    clusters: bool
    dependent_launch: bool
    blocks_each: int
    stacked: bool


class Workspace:
    """The memory of one ordered group of devices. `local` holds this process's ranks."""

    def __init__(
        self, name: str, geometry: Geometry, local: Mapping[int, Gpu], fabric: bool
    ) -> None:
        self.name, self.local = name, dict(local)
        self.geometry, self._size, self._fabric = geometry, geometry.size, fabric
        self._driver = _driver.get()
        self._gpus = list(dict.fromkeys(local.values()))
        self._memory: dict[int, Any] = {}
        self._held = contextlib.ExitStack()
        if (name, geometry) not in _reserved:
            with self._driver.current(self._gpus[0]):
                # Multicast may need more alignment than memory does, but no more than the size has.
                alignment = geometry.size & -geometry.size
                base = self._driver.reserve((geometry.world + 1) * geometry.size, alignment)
                native = _native.module.make_group(base, **dataclasses.asdict(geometry))
            _reserved[name, geometry] = base, native
        self._base, self.native = _reserved[name, geometry]

    def each_rank(self, action: Callable[[int], Any]) -> dict[int, Any]:
        """Runs `action` for each local rank, with that rank's context current."""
        results = {}
        for rank, gpu in self.local.items():
            with self._driver.current(gpu):
                results[rank] = action(rank)
        return results

    def _hold(self, memory: Any) -> Any:
        self._held.callback(self._driver.release, memory)
        return memory

    def _map(self, slot: int, memory: Any) -> None:
        address = self._base + slot * self._size
        self._driver.map(address, self._size, memory, self._gpus)
        self._held.callback(self._driver.unmap, address, self._size)

    def _export(self, memory: Any, cleanup: contextlib.ExitStack) -> Shareable:
        shared = self._driver.export(memory, self._fabric)
        if isinstance(shared, int):
            cleanup.callback(os.close, shared)
        return shared

    def _adopt(self, received: Mapping[str, Shareable], label: object) -> Any:
        if f"{self.name}/{label}" not in received:
            raise DriverError(f"the handle of workspace {label} did not arrive")
        return self._hold(self._driver.adopt(received[f"{self.name}/{label}"]))

    @contextlib.contextmanager
    def _on_first_gpu(self) -> Iterator[None]:
        with self._driver.current(self._gpus[0]):
            yield

    def allocate(self, cleanup: contextlib.ExitStack) -> dict[str, Shareable]:
        """Allocates the local ranks' workspaces, and returns what other processes need of them."""

        def allocate_one(rank: int) -> None:
            try:
                memory = self._driver.allocate(self.local[rank], self._size, self._fabric)
            except DriverError as error:
                hint = "lower XLA_PYTHON_CLIENT_MEM_FRACTION or workspace_bytes"
                if self._fabric and "OUT_OF_MEMORY" not in str(error):
                    hint = "memory shared between nodes needs an IMEX channel"
                raise DriverError(
                    f"rank {rank} could not allocate its {self._size >> 20} MiB workspace "
                    f"({error}); {hint}"
                ) from error
            self._memory[rank] = self._hold(memory)

        self.each_rank(allocate_one)
        if len(self.local) == self.geometry.world:
            return {}
        exported = self.each_rank(lambda rank: self._export(self._memory[rank], cleanup))
        return {f"{self.name}/{rank}": shared for rank, shared in exported.items()}

    def map_all(self, received: Mapping[str, Shareable]) -> None:
        with self._on_first_gpu():
            for rank in range(self.geometry.world):
                try:
                    own = rank in self.local
                    self._map(rank, self._memory[rank] if own else self._adopt(received, rank))
                except DriverError as error:
                    hint = "; all nodes must use one IMEX channel" if self._fabric else ""
                    raise DriverError(
                        f"rank {rank}'s memory could not be mapped: {error}{hint}"
                    ) from None
        self.native.set_multicast(0, False)

    def reset(self, timeout: float) -> None:
        """Empties the local workspaces. No rank may be in a call."""
        self.each_rank(lambda rank: self.native.reset(rank, FIRST_EPOCH, timeout))

    def create_multicast(self, cleanup: contextlib.ExitStack) -> dict[str, Shareable]:
        """Rank 0's process makes the multicast object, and returns what the others need of it."""
        for rank, gpu in self.local.items():
            if not self._driver.supports_multicast(gpu):
                raise DriverError(f"the driver reports no multicast support on rank {rank}")
        if 0 not in self.local:
            return {}
        with self._on_first_gpu():
            created = self._driver.create_multicast(self.geometry.world, self._size, self._fabric)
            self._multicast = self._hold(created)
            return {f"{self.name}/multicast": self._export(created, cleanup)}

    def join_multicast(self, received: Mapping[str, Shareable]) -> None:
        if 0 not in self.local:
            with self._on_first_gpu():
                self._multicast = self._adopt(received, "multicast")
        self.each_rank(lambda rank: self._driver.join_multicast(self._multicast, self.local[rank]))

    def bind_multicast(self) -> None:
        """Call only once every rank has joined: until then the driver blocks."""

        def bind(rank: int) -> None:
            self._driver.bind_multicast(self._multicast, self._memory[rank], self._size)
            gpu = self.local[rank]
            self._held.callback(self._driver.unbind_multicast, self._multicast, gpu, self._size)

        self.each_rank(bind)

    def map_multicast(self) -> None:
        with self._on_first_gpu():
            self._map(self.geometry.world, self._multicast)
        self.native.set_multicast(self._base + self.geometry.world * self._size, True)

    def release(self) -> None:
        """Unmaps everything. Memory that a peer has mapped lives until that peer lets go too."""
        self.native.close()
        # Another thread's call, or a self-test that was cut short, may still be waiting in it.
        self.native.abort()
        try:
            self.each_rank(lambda _: _native.module.synchronize())
        finally:
            with self._on_first_gpu():
                self._held.close()
