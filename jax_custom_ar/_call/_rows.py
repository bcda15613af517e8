"""Moving rows between the whole form and the form in which each rank holds a share."""

import math
import operator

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
        typed = set(group) <= set(manual) and _compat.check_vma.value
        same = tuple(a for a in group if a not in jax.typeof(parts).manual_axis_type.varying)
        if typed and same:
            parts = lax.pcast(parts, same, to="varying")
        parts = lax.all_gather(parts, group, tiled=True, to="invarying" if typed else "varying")
    return (parts if parts.dtype == dtype else parts.view(dtype)).astype(x.dtype)


def split_rows(r: ArrayLike, axis_name: AxisName) -> jax.Array:
    """This rank's `[ceil(m / W), h]` share of the rows of `r`, padded with zeros."""
    axes, world = resolve_axes(axis_name)
    r = jnp.asarray(r)
    if r.ndim == 0:
        raise ValueError("r is a scalar; pass an array whose last dimension holds the columns")
    rows, columns = math.prod(r.shape[:-1]), r.shape[-1]
    share = shard_rows(rows, world)
    padded = jnp.pad(r.reshape(rows, columns), ((0, world * share - rows), (0, 0)))
    shares = padded.reshape(world, share, columns)
    return lax.dynamic_index_in_dim(shares, lax.axis_index(axes), keepdims=False)


def join_rows(shard: ArrayLike, axis_name: AxisName, rows: int) -> jax.Array:
    """Undoes `split_rows`: the whole `[rows, h]` array, on every rank."""
    axes, world = resolve_axes(axis_name)
    shard = jnp.asarray(shard)
    try:
        rows = operator.index(rows)
    except TypeError:
        raise TypeError(f"rows is {rows!r}; pass a Python int") from None
    if shard.ndim != 2 or rows < 0 or len(shard) != shard_rows(rows, world):
        raise ValueError(
            f"shard has shape {shard.shape}, but rows={rows} over {world} ranks gives each "
            f"[{shard_rows(max(rows, 0), world)}, columns]"
        )
    return gather_ranks(shard, axes).reshape(world * len(shard), shard.shape[1])[:rows]
