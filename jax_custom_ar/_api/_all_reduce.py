"""`all_reduce`."""

import collections
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar._api._row_function import RowFunction, after
from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._leaves import MAX_LEAVES, Leaves
from jax_custom_ar._call._source import PLAIN, is_source
from jax_custom_ar._planner._long_messages import LONG_BYTES
from jax_custom_ar._rules import _leaves
from jax_custom_ar._rules._dispatch import dispatch

# A larger leaf gains more from a kernel for long messages than from saving a launch.
_LARGEST_PACKED_BYTES = 1 << 20


def _bytes(x: Any) -> int:
    """Of an array, or 0 if its shape is symbolic."""
    size = math.prod(jnp.shape(x)) * jnp.result_type(x).itemsize
    return size if isinstance(size, int) else 0


def _for_tree(collective: Collective, arrays: list[Any]) -> Collective:
    """XLA merges a pytree's sums into one message, so `auto` leaves it a long one."""
    on_mesh = {*collective.axes} <= {*jax.sharding.get_abstract_mesh().manual_axes}
    if collective.is_auto and on_mesh and arrays[1:] and sum(map(_bytes, arrays)) > LONG_BYTES:
        return dataclasses.replace(collective, strategy="xla")
    return collective


def all_reduce(
    x: Any, axis_name: AxisName, *, then: RowFunction | None = None, strategy: str = "auto"
) -> Any:
    """Sums `x` over ranks as `lax.psum` does. Our kernels add in float32 and in rank order.

    Args:
      x: an array, an `ExpertSum`, an `ExpertGather`, or a pytree of them. Dtypes other than
        bfloat16, float16 and float32 go to `lax.psum`. Small arrays of one dtype share a launch.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      then: a function of the sum that treats its rows independently. It runs inside the kernel,
        and its results are returned. `x` is then one array or source, in one of those dtypes.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    collective = Collective.read(*resolve_axes(axis_name), strategy)
    if then is not None:
        return after(*Call.read(x, collective, None), then)
    leaves, tree = jax.tree.flatten(x, is_source)
    small: dict[Any, dict[int, jax.Array]] = collections.defaultdict(dict)
    plain = (Call.read(leaf, None, None)[1]["x"] for leaf in leaves if not is_source(leaf))
    collective = _for_tree(collective, [*plain])
    for at, leaf in enumerate(leaves):
        call, operands = Call.read(leaf, collective, None)
        size = _bytes(operands["x"])
        foreign = isinstance(leaf, float) or jnp.result_type(operands["x"]) not in FLOATS
        if foreign and call.source == PLAIN:
            leaves[at] = lax.psum(leaf, call.axes)
        elif call.source == PLAIN and collective.world > 1 and 0 < size <= _LARGEST_PACKED_BYTES:
            small[operands["x"].dtype][at] = operands["x"]
        else:
            leaves[at] = dispatch(call, operands)["sum"]
    for arrays in small.values():
        for first in range(0, len(arrays), MAX_LEAVES):
            places = [*arrays][first : first + MAX_LEAVES]
            sums = _together(collective, [arrays[at] for at in places])
            for at, total in zip(places, sums, strict=True):
                leaves[at] = total
    return jax.tree.unflatten(tree, leaves)


def _together(collective: Collective, arrays: list[jax.Array]) -> list[jax.Array]:
    call, operands = Call.read(arrays[0], collective, None)
    if len(arrays) == 1:
        return [dispatch(call, operands)["sum"]]
    packed = Leaves(collective=collective, disabled=call.disabled)
    return [*_leaves.bind(packed, {f"x{i}": a for i, a in enumerate(arrays)}).values()]
