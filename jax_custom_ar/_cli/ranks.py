"""Where a command's ranks run: on a device each, or as a `vmap` axis on one device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car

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
        return cls(world, Mesh(np.array(jax.devices()[:world]), (AXIS,)))

    @property
    def device(self) -> jax.Device:
        return self.mesh.local_devices[0] if self.mesh else jax.local_devices()[0]

    @property
    def mode(self) -> str:
        if self.mesh is None:
            return "vmap"
        return "processes" if self.mesh.is_multi_process else "devices"

    def connect(self, **options: Any) -> car.Connection:
        if self.mesh is None:
            return car.connect_vmap(self.world, **options)
        return car.connect(self.mesh, AXIS, **options)

    def map(self, fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Runs `fn(own, common)` on every rank, and stacks the results."""
        if self.mesh is None:
            return jax.vmap(fn, (0, None), axis_name=AXIS, axis_size=self.world)

        def on_shard(own: Any, common: Any) -> Any:
            results = fn(jax.tree.map(lambda a: a[0], own), common)
            return jax.tree.map(lambda a: a[None], results)

        # Each rank keeps its own copy of the residual, which the types would call varying.
        return jax.shard_map(
            on_shard, mesh=self.mesh, in_specs=(P(AXIS), P()), out_specs=P(AXIS), check_vma=False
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
        if self.mesh is None:
            return dict(enumerate(np.asarray(array)))
        return {s.index[0].start or 0: np.asarray(s.data)[0] for s in array.addressable_shards}
