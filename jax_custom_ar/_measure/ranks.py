"""Where a command's ranks run: on a device each, or as a `vmap` axis on one device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from jax_custom_ar._base import _config
from jax_custom_ar._measure import nccl
from jax_custom_ar._peers._rendezvous import Rendezvous

AXIS = "tp"


@dataclasses.dataclass(frozen=True)
class Ranks:
    """`world` ranks. An array of theirs is `[world, ...]`, or has no such axis if it is common.

    Attributes:
      mesh: one device for each rank, or None for a `vmap` axis on the default device.
    """

    world: int
    mesh: Mesh | None = None

    @classmethod
    def on_devices(cls, world: int) -> "Ranks":
        if world > jax.device_count():
            raise ValueError(f"world is {world}, but there are {jax.device_count()} devices")
        return cls(world, Mesh(np.array(jax.devices()[:world]), (AXIS,)))

    @classmethod
    def choose(cls, world: int | None = None) -> "Ranks":
        """A device each if there are enough, else a `vmap` axis. By default all devices, or 4."""
        devices = jax.device_count()
        world = world or (devices if devices > 1 else 4)
        if jax.process_count() > 1 and world != devices:
            raise ValueError(
                f"--world is {world}, but a job of several processes uses all its {devices} "
                "devices; leave it out, or start another job"
            )
        return cls.on_devices(world) if 1 < world <= devices else cls(world)

    def __str__(self) -> str:
        card = self.device.device_kind
        if self.mesh is None:
            return f"{self.world} {'vmap ranks' if self.world > 1 else 'rank'} on one {card}"
        processes = f" in {jax.process_count()} processes" if self.mode == "processes" else ""
        kind = "CPU devices" if self.device.platform == "cpu" else f"x {card}"
        return f"a mesh of {self.world} {kind}{processes}"

    @property
    def device(self) -> jax.Device:
        return self.mesh.local_devices[0] if self.mesh else jax.local_devices()[0]

    @property
    def local_ranks(self) -> list[int]:
        """Those whose results this process sees."""
        if self.mesh is None:
            return list(range(self.world))
        return [rank for rank, d in enumerate(self.mesh.devices) if d in self.mesh.local_devices]

    @property
    def mode(self) -> str:
        if self.mesh is None:
            return "vmap"
        return "processes" if self.mesh.is_multi_process else "devices"

    def connect(self, **options: Any) -> car.Connection:
        if self.mesh is None:
            return car.connect_vmap(self.world, **options)
        connection = car.connect(self.mesh, AXIS, **options)
        if self.mode == "processes" and self.share_a_gpu(connection):
            nccl.share_gpu()
        return connection

    def share_a_gpu(self, connection: car.Connection) -> bool:
        one = self.mesh is None or connection.topology.link == "shared_gpu"
        return one and self.world > 1 and self.device.platform == "gpu"

    def setting(self, connection: car.Connection) -> tuple[str, str, bool]:
        """The fields of a result's `Setting`."""
        return self.mode, connection.topology.link, self.share_a_gpu(connection)

    def has_psum(self, connection: car.Connection) -> bool:
        """NCCL refuses devices that are the same GPU, unless each has a process and it is new."""
        if self.mesh is None or not self.share_a_gpu(connection):
            return True
        return self.mode == "processes" and nccl.shares_gpu()

    def rendezvous(self, timeout: float | None = None) -> Rendezvous:
        """Where the ranks' processes compare notes."""
        processes = range(jax.process_count()) if self.mesh else [jax.process_index()]
        return Rendezvous("commands", processes, timeout or _config.timeout())

    def map(
        self, fn: Callable[[Any, Any], Any], check_vma: bool = False
    ) -> Callable[[Any, Any], Any]:
        """Runs `fn(own, common)` on every rank, and stacks the results.

        With `check_vma`, a residual of which each rank keeps its own copy is refused as varying.
        """
        if self.mesh is None:
            return jax.vmap(fn, (0, None), axis_name=AXIS, axis_size=self.world)

        def on_shard(own: Any, common: Any) -> Any:
            results = fn(jax.tree.map(lambda a: a.squeeze(0), own), common)
            return jax.tree.map(lambda a: jax.lax.expand_dims(a, [0]), results)

        return jax.shard_map(
            on_shard,
            mesh=self.mesh,
            in_specs=(P(AXIS), P()),
            out_specs=P(AXIS),
            check_vma=check_vma,
        )

    def put(self, arrays: Any, common: bool = False) -> Any:
        """Copies a pytree of NumPy arrays to the ranks."""
        if self.mesh is None:
            return jax.device_put(arrays, may_alias=False)
        # Between processes, `device_put` would run a collective to compare the values.
        sharding = NamedSharding(self.mesh, P() if common else P(AXIS))
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, sharding, lambda i: np.array(a[i])),
            arrays,
        )

    def fetch(self, array: jax.Array) -> dict[int, np.ndarray]:
        """This process's parts of `array`, by rank."""
        # On the CPU a view would keep the array from being donated.
        to_host: Any = np.array if self.device.platform == "cpu" else np.asarray
        if self.mesh is None:
            return dict(enumerate(to_host(array)))
        if array.size == 0:
            return dict.fromkeys(self.local_ranks, np.zeros(array.shape[1:], array.dtype))
        shards = {shard.device: shard.data for shard in array.addressable_shards}
        return {rank: to_host(shards[self.mesh.devices[rank]])[0] for rank in self.local_ranks}
