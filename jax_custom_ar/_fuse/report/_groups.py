"""Which devices a collective joins, and the mesh axes that make those groups."""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np
from jax.sharding import AbstractMesh

from jax_custom_ar._base._axes import Axes
from jax_custom_ar._fuse.report._hlo import integers
from jax_custom_ar._planner._groups import Groups

Partitions = tuple[tuple[int, ...], ...]

_LISTED = re.compile(r"(?:replica_groups|source_target_pairs)=\"?\{((?:\{[\d,]*\},?)*)\}")
_IOTA = re.compile(r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)")
_MESH = re.compile(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}")
# A whole axis, or `:(before)size` for a part of one.
_AXIS = re.compile(r"([^,:]+)(?::\((\d+)\)(\d+))?")


def _ids(text: str) -> np.ndarray:
    """A list of numbers, or `[shape]T(order)` for a range that is reshaped and transposed."""
    if not text.startswith("["):
        return np.array(integers(text))
    shape, _, order = text.partition("T")
    ids = np.arange(math.prod(integers(shape))).reshape(integers(shape))
    return (ids.transpose(integers(order)) if order else ids).ravel()


def _of_mesh(mesh: str, ids: str | None, axes: str) -> np.ndarray:
    sizes = {name: int(size) for name, _, size in (a.rpartition("=") for a in mesh.split(","))}
    places = np.arange(math.prod(sizes.values()))
    coordinates = dict(zip(sizes, np.unravel_index(places, [*sizes.values()]), strict=True))
    world = 1
    for name, before, size in _AXIS.findall(axes):
        count = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * count)
        coordinates[name] = coordinates[name] - coordinates[name] // stride % count * stride
        world *= count
    # The places of a group now have the same coordinates.
    order = np.lexsort([*coordinates.values()][::-1])
    return (_ids(ids) if ids else places)[order].reshape(-1, world)


def read(instruction: str, devices: int) -> Partitions:
    """Its groups or its pairs, in any of XLA's spellings. An unknown spelling gives none."""
    if found := _LISTED.search(instruction):
        return tuple(map(integers, re.findall(r"\{.*?\}", found[1]))) or (tuple(range(devices)),)
    if found := _IOTA.search(instruction):
        groups = _ids(found[2]).reshape(integers(found[1]))
    elif found := _MESH.search(instruction):
        groups = _of_mesh(found[1], found[2], found[3])
    else:
        return ()
    return tuple(map(tuple, groups.tolist()))


def _along(groups: Partitions, mesh: AbstractMesh) -> Axes:
    places = [np.unravel_index(group, mesh.axis_sizes) for group in groups]
    names = enumerate(mesh.axis_names)
    return tuple(name for index, name in names if any(np.ptp(own[index]) for own in places))


def axes_of(groups: Partitions, meshes: Sequence[AbstractMesh]) -> Axes:
    """Those along which a group's devices differ, in the mesh that fits the groups best."""
    last = max(map(max, groups), default=math.inf)
    found = [(_along(groups, mesh), mesh) for mesh in meshes if mesh.size > last]
    spans = [(math.prod(mesh.shape[axis] for axis in axes), axes) for axes, mesh in found]
    return min(spans, key=lambda span: span[0], default=(0, ()))[1]


def with_key(key: str, meshes: Sequence[AbstractMesh]) -> Partitions:
    """The groups that a custom call of ours names, or none if they are no mesh's."""
    for mesh in meshes:
        names = [name for name, size in mesh.shape.items() if size > 1]
        for count in range(len(names)):
            # The order of the axes is that of the ranks, and so changes the key.
            for axes in itertools.permutations(names, count + 1):
                if (groups := Groups.of_mesh(mesh, axes)).key == key:
                    return groups.partitions
    return ()
