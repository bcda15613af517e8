"""Moving rows between the whole form and the form in which each rank holds a share."""

import math
from collections.abc import Hashable, Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_custom_ar._base import _compat
from jax_custom_ar._base._axes import Axes, AxisName, resolve_axes


def shard_rows(rows: int, world: int) -> int:
    """How many rows of a sharded residual each rank holds."""
    return -(-rows // world)


def gather_ranks(x: jax.Array, axes: Axes) -> jax.Array:
    """Every rank's `x` along a new first axis in `axis_index` order, typed as replicated."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    # Four-bit elements share bytes, which XLA's collectives do not allow for.
    parts = (x.astype(jnp.float8_e4m3fn) if x.dtype == jnp.float4_e2m1fn else x)[None]
    dtype = parts.dtype
    if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating):
        parts = parts.view(jnp.uint8)
    # One collective serves mesh axes, but a `vmap` axis must be gathered on its own.
    for group in [axes] if set(axes) <= set(manual) else [(axis,) for axis in reversed(axes)]:
        to = "invarying" if typed(group) else "varying"
        parts = lax.all_gather(as_varying(parts, group), group, tiled=True, to=to)
    return (parts if parts.dtype == dtype else parts.view(dtype)).astype(x.dtype)


def split_rows(r: ArrayLike, axis_name: AxisName) -> jax.Array:
    """This rank's `[ceil(m / W), h]` share of the rows of `r`, padded with zeros."""
    axes, world = resolve_axes(axis_name)
    r = jnp.asarray(r)
    if r.ndim == 0:
        raise ValueError("r is a scalar; pass an array whose last dimension holds the columns")
    return own_share(padded_rows(r, world), axes, 0)


def padded_rows(x: jax.Array, world: int) -> jax.Array:
    """The rows of `x`, and as many of zeros as give each rank an equal share."""
    rows = math.prod(x.shape[:-1])
    padding = world * shard_rows(rows, world) - rows
    return jnp.pad(x.reshape(rows, x.shape[-1]), ((0, padding), (0, 0)))


def own_share(x: jax.Array, axes: Axes, dimension: int) -> jax.Array:
    """This rank's part of that dimension, which the ranks share evenly."""
    size = x.shape[dimension] // math.prod(map(lax.axis_size, axes))
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, dimension)


def all_shares(share: jax.Array, axes: Axes, dimension: int = 0) -> jax.Array:
    """Undoes `own_share`, by XLA's all-gather."""
    parts = jnp.moveaxis(gather_ranks(share, axes), 0, dimension)
    return lax.collapse(parts, dimension, dimension + 2)


def typed(axes: Iterable[Hashable]) -> Axes:
    """Those of `axes` over which types tell a replicated value from a varying one."""
    manual = jax.sharding.get_abstract_mesh().manual_axes if _compat.check_vma.value else ()
    return tuple(axis for axis in axes if axis in manual)


def as_varying(x: jax.Array, axes: Axes) -> jax.Array:
    same = tuple(a for a in typed(axes) if a not in jax.typeof(x).manual_axis_type.varying)
    return lax.pcast(x, same, to="varying") if same else x
