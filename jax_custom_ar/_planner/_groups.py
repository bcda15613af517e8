"""Which ranks sum together, said without naming a device."""

import dataclasses
import hashlib
import math

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jax_custom_ar._base._axes import AxisName, as_axes


def digest(value: object) -> str:
    """A short name for `value` that is the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Groups:
    """Each group's partition ids in rank order. The ranks of a `vmap` axis are all partition 0."""

    partitions: tuple[tuple[int, ...], ...]
    stacked: bool = False

    @property
    def world(self) -> int:
        return len(self.partitions[0])

    @property
    def key(self) -> str:
        """What a compiled program calls these groups."""
        return f"vmap/{self.world}" if self.stacked else f"mesh/{digest(self.partitions)}"

    @classmethod
    def of_vmap(cls, world: int) -> "Groups":
        return cls(((0,) * world,), stacked=True)

    @classmethod
    def of_mesh(cls, mesh: Mesh | AbstractMesh, axis_name: AxisName) -> "Groups":
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"mesh is a {type(mesh).__name__}; pass a jax.sharding.Mesh")
        axes = as_axes(axis_name)
        if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(mesh.axis_names):
            raise ValueError(
                f"axis_name is {axis_name!r}; name one or more of the mesh's axes {mesh.axis_names}"
            )
        ids = np.arange(mesh.size).reshape(mesh.axis_sizes)
        ids = np.moveaxis(ids, [mesh.axis_names.index(a) for a in axes], range(-len(axes), 0))
        world = math.prod(mesh.shape[axis] for axis in axes)
        return cls(tuple(map(tuple, ids.reshape(-1, world).tolist())))
