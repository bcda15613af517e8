"""`all_reduce`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._source import PLAIN, ExpertGather, ExpertSum
from jax_custom_ar._rules._dispatch import dispatch


def all_reduce(x: Any, axis_name: AxisName, *, strategy: str = "auto") -> Any:
    """Sums `x` over ranks as `lax.psum` does, in float32 and in rank order.

    Args:
      x: an array, an `ExpertSum`, an `ExpertGather`, or a pytree of them. Dtypes other than
        bfloat16, float16 and float32 go to `lax.psum`.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    collective = Collective.read(*resolve_axes(axis_name), strategy)

    def reduce(leaf: Any) -> Any:
        call, operands = Call.read(leaf, collective, None)
        foreign = isinstance(leaf, float) or jnp.result_type(operands["x"]) not in FLOATS
        if foreign and call.source == PLAIN:
            return lax.psum(leaf, call.axes)
        return dispatch(call, operands)["sum"]

    return jax.tree.map(reduce, x, is_leaf=lambda node: isinstance(node, ExpertSum | ExpertGather))
