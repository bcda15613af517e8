"""Runs one per-rank function on a mesh of devices, or as `vmap` ranks on a single device."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "tp"
SPLIT = PartitionSpec(AXIS)  # each rank holds a slice of the first dimension
WHOLE = PartitionSpec()  # each rank holds all of it


@dataclass(frozen=True)
class Ranks:
    """`size` ranks, one on each device of `mesh`, or all on the default device without a mesh.

    Specs are pytree prefixes made of SPLIT and WHOLE. Arrays have their global shapes either way.
    """

    size: int
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"size is {self.size}; pass at least 1 rank")
        if self.mesh is not None and dict(self.mesh.shape) != {AXIS: self.size}:
            raise ValueError(
                f"mesh is {dict(self.mesh.shape)}; pass one of { ({AXIS: self.size}) }"
            )

    @classmethod
    def on_mesh(cls, size: int, backend: str | None = None, explicit: bool = False) -> "Ranks":
        devices = jax.devices(backend)
        if not 1 <= size <= len(devices):
            raise ValueError(
                f"size is {size}, but JAX has {len(devices)} {devices[0].platform} devices; "
                f"pass 1 to {len(devices)}, or set JAX_NUM_CPU_DEVICES for a larger CPU mesh"
            )
        kind = AxisType.Explicit if explicit else AxisType.Auto
        return cls(size, Mesh(devices[:size], (AXIS,), axis_types=(kind,)))

    @classmethod
    def choose(cls, size: int) -> "Ranks":
        """A GPU for each rank if there are enough, else all ranks on one GPU, else a CPU mesh."""
        if jax.default_backend() == "gpu" and jax.device_count() < size:
            return cls(size)
        return cls.on_mesh(size)

    @classmethod
    def for_plain_jit(cls, size: int, explicit: bool = False) -> "Ranks":
        """The partitioner needs a device for each rank, so too few GPUs mean a CPU mesh."""
        return cls.on_mesh(size, None if size <= jax.device_count() else "cpu", explicit)

    @property
    def devices(self) -> str:
        if self.mesh is None:
            return f"one {jax.devices()[0].device_kind}"
        return f"{self.size} x {self.mesh.devices[0].device_kind}"

    def __str__(self) -> str:
        way = f"{self.size} vmap ranks on" if self.mesh is None else "shard_map over"
        return f"{way} {self.devices}"

    def place(self, tree: Any, specs: Any) -> Any:
        """Puts `tree` on the devices once, so that calls do not copy it."""
        mesh = self.mesh
        if mesh is None:
            return jax.device_put(tree)
        return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    def map(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """`fn` on every rank, with the axis name AXIS bound."""
        if self.mesh is not None:
            return jax.shard_map(fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs)

        def split(spec: PartitionSpec, x: jax.Array) -> jax.Array:
            return x.reshape(self.size, -1, *x.shape[1:]) if spec == SPLIT else x

        def join(spec: PartitionSpec, x: jax.Array) -> jax.Array:
            return x.reshape(-1, *x.shape[2:]) if spec == SPLIT else x[0]

        in_axes = jax.tree.map(lambda spec: 0 if spec == SPLIT else None, in_specs)
        batched = jax.vmap(fn, in_axes, axis_name=AXIS, axis_size=self.size)
        return lambda *args: _by_spec(join, out_specs, batched(*_by_spec(split, in_specs, args)))


def allow_cpu_mesh(size: int) -> None:
    """A CPU mesh needs a device and a thread for each rank. JAX reads these when it starts."""
    jax.config.update("jax_num_cpu_devices", max(size, 1))
    os.environ.setdefault("PJRT_NPROC", str(max(2 * size, os.cpu_count() or 1)))


def _by_spec(fn: Callable[[PartitionSpec, jax.Array], jax.Array], specs: Any, tree: Any) -> Any:
    return jax.tree.map(lambda spec, sub: jax.tree.map(lambda x: fn(spec, x), sub), specs, tree)
