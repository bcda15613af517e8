"""Axis names, as callers write them."""

import math
from collections.abc import Hashable
from typing import Any

from jax import lax

AxisName = Hashable | tuple[Hashable, ...]
Axes = tuple[Hashable, ...]


def as_axes(axis_name: Any) -> Axes:
    """A name, or a tuple or list of names, as a tuple."""
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def entry_axes(entry: Any) -> Axes:
    """The axes in one entry of a `PartitionSpec`."""
    return () if entry is None else as_axes(entry)


def resolve_axes(axis_name: AxisName) -> tuple[Axes, int]:
    """The enclosing axes that `axis_name` names, and the number of ranks along them."""
    axes = as_axes(axis_name)
    if any(axis is None or isinstance(axis, int) for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(f"axis_name is {axis_name!r}; pass the name of an axis, or distinct names")
    try:
        return axes, math.prod(lax.axis_size(axis) for axis in axes)
    except NameError as error:
        raise ValueError(
            f"axis_name is {axis_name!r}, but no enclosing shard_map or vmap has that axis"
        ) from error
