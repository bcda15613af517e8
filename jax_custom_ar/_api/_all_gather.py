"""`all_gather`, its form with the norm, and `join_rows`."""

import dataclasses
import operator
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_custom_ar._api._row_function import RowFunction, before
from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._arguments import FLOATS, array, dimension, flag
from jax_custom_ar._call._call import Call, norm_output
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._epilogue import Options, shows_options
from jax_custom_ar._call._quant import NormOutput
from jax_custom_ar._call._rows import all_shares, as_varying, shard_rows
from jax_custom_ar._rules._dispatch import dispatch

Typing = Literal["varying", "invarying"]


def _read(axis_name: AxisName, to: Typing, strategy: str) -> Collective:
    if to not in ("varying", "invarying"):
        raise ValueError(f"to is {to!r}; use 'varying' or 'invarying'")
    collective = Collective.read_half("gather", *resolve_axes(axis_name), strategy)
    return dataclasses.replace(collective, invariant=to == "invarying")


def _gather(x: jax.Array, collective: Collective, at: int) -> jax.Array:
    call, operands = Call.read(as_varying(x, collective.axes), collective, None)
    return dispatch(call.across(dimension=at), operands)["sum"]


def all_gather(
    x: Any,
    axis_name: AxisName,
    *,
    axis: int = 0,
    tiled: bool = False,
    to: Typing = "varying",
    first: RowFunction | None = None,
    has_aux: bool = False,
    strategy: str = "auto",
) -> Any:
    """Every rank's `x` in rank order, as `lax.all_gather`.

    Args:
      x: an array or a pytree of arrays. Dtypes other than bfloat16, float16 and float32 go to
        `lax.all_gather`.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      axis: the dimension along which they are put.
      tiled: whether they are joined along one that `x` has, and not stacked along a new one.
      to: how `shard_map` types the result. "invarying" is replicated.
      first: a function of `x` that treats its rows independently. It runs inside the kernel, and
        its results are gathered in the place of `x`, which is then one array. It needs `tiled`.
      has_aux: whether `first` returns a pair, of which the second stays this rank's own.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    collective, tiled = _read(axis_name, to, strategy), flag("tiled", tiled)

    def gather(leaf: Any) -> jax.Array:
        own = array("x", leaf)
        at = dimension("axis", axis, own.ndim + (not tiled))
        if own.dtype not in FLOATS:
            return lax.all_gather(own, collective.axes, axis=at, tiled=tiled, to=to)
        return _gather(own if tiled else jnp.expand_dims(own, at), collective, at)

    if first is None and has_aux:
        raise ValueError("has_aux is True, but there is no function first")
    if first is None:
        return jax.tree.map(gather, x)
    if not tiled:
        raise ValueError("first needs tiled=True; give x a dimension for the ranks")
    call, operands = Call.read(as_varying(array("x", x), collective.axes), collective, None)
    call.source.check(operands)
    # Its results may have another rank, so a negative axis counts in x.
    axis = dimension("axis", axis, operands["x"].ndim, operands["x"].ndim - 1)
    call = call.across(dimension=axis)
    return before(call, operands["x"], first, flag("has_aux", has_aux), gather)


@shows_options
def rms_norm_all_gather(
    x: ArrayLike,
    axis_name: AxisName,
    *,
    axis: int = 0,
    to: Typing = "varying",
    strategy: str = "auto",
    **options: Unpack[Options],
) -> NormOutput:
    """`rms_norm` of this rank's rows, and a tiled `all_gather` of its results, in one kernel.

    With `quant`, only codes and scales cross the link. The residual stays this rank's own.

    Args:
      x: this rank's `[..., h]` rows, in bfloat16, float16 or float32.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      axis: the dimension along which the ranks' rows are joined; any but the last.
      to: how `shard_map` types the gathered results. "invarying" is replicated.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    collective, x = _read(axis_name, to, strategy), array("x", x)
    call, operands = Call.read(as_varying(x, collective.axes), collective, options)
    call = call.across(dimension=dimension("axis", axis, x.ndim, x.ndim - 1))
    return norm_output(dispatch(call, operands), x)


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
    if world == 1 or shard.dtype not in FLOATS or not isinstance(shard.shape[1], int):
        return all_shares(shard, axes)[:rows]
    collective = dataclasses.replace(_read(axes, "invarying", "auto"), stands_in=True)
    return _gather(shard, collective, 0)[:rows]
