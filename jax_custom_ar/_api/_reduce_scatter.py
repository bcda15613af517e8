"""`reduce_scatter`, and its form with the norm."""

from typing import Any, Unpack

import jax
from jax import lax

from jax_custom_ar._api._row_function import RowFunction, after
from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._arguments import FLOATS, Arrays, dimension, flag
from jax_custom_ar._call._call import Call, norm_output
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._epilogue import Options, shows_options
from jax_custom_ar._call._quant import NormOutput
from jax_custom_ar._call._rows import as_varying
from jax_custom_ar._call._source import PLAIN, Input, is_source
from jax_custom_ar._rules._dispatch import dispatch


def _along(call: Call, operands: Arrays, given: Any, rows: bool = False) -> tuple[Call, Arrays]:
    call.source.check(operands)
    rank = len(call.source.shape(operands))
    usable = rank - 1 if rows or call.keeps_rows else None
    found = dimension("scatter_dimension", given, rank, usable)
    return call.across(dimension=found), operands | {"x": as_varying(operands["x"], call.axes)}


def reduce_scatter(
    x: Any,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    tiled: bool = False,
    then: RowFunction | None = None,
    strategy: str = "auto",
) -> Any:
    """This rank's share of the sum of `x`, as `lax.psum_scatter`, in float32 and in rank order.

    Args:
      x: an array, an `ExpertSum`, an `ExpertGather`, or a pytree of them. Dtypes other than
        bfloat16, float16 and float32 go to `lax.psum_scatter`.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      scatter_dimension: the one that the ranks share out.
      tiled: whether each rank keeps a part of it. If not, it has one element a rank, and goes.
      then: as for `all_reduce`, of this rank's share. The last dimension must stay whole.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    collective = Collective.read_half("scatter", *resolve_axes(axis_name), strategy)
    tiled = flag("tiled", tiled)

    def scatter(leaf: Any) -> Any:
        call, operands = Call.read(leaf, collective, None)
        if then is None and call.source == PLAIN and operands["x"].dtype not in FLOATS:
            at = dimension("scatter_dimension", scatter_dimension, operands["x"].ndim)
            return lax.psum_scatter(operands["x"], call.axes, scatter_dimension=at, tiled=tiled)
        call, operands = _along(call, operands, scatter_dimension, rows=then is not None)
        at, shape = call.ranks.dimension, call.source.shape(operands)
        if not tiled and shape[at] != collective.world:
            raise ValueError(
                f"x has shape {shape}, but without tiled=True its dimension {at} must have one "
                f"element for each of the {collective.world} ranks"
            )
        if then is not None:
            return after(call, operands, then, None if tiled else at)
        share = dispatch(call, operands)["sum"]
        return share if tiled else share.squeeze(at)

    return jax.tree.map(scatter, x, is_leaf=is_source) if then is None else scatter(x)


@shows_options
def reduce_scatter_rms_norm(
    x: Input,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    strategy: str = "auto",
    **options: Unpack[Options],
) -> NormOutput:
    """`rms_norm` of `reduce_scatter(x, tiled=True)`, in one kernel.

    The residual and all results have the shape of this rank's share.

    Args:
      x: as for `all_reduce_rms_norm`.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      scatter_dimension: the one that the ranks share out; any but the last.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    collective = Collective.read_half("scatter", *resolve_axes(axis_name), strategy)
    return norm_output(dispatch(*_along(*Call.read(x, collective, options), scatter_dimension)))
