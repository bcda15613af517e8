"""`fan_out`."""

from typing import Any

import jax

from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._rules import _transposes


def fan_out(x: Any, axis_name: AxisName, *, strategy: str = "auto") -> Any:
    """Returns `x` typed as varying, so that its gradient is summed by `all_reduce`.

    Where a replicated value meets a rank's own weights, `shard_map` otherwise sums its gradient
    with `lax.psum`. Under `vmap` or `check_vma=False` it sums nothing there, and nor does this.

    Args:
      x: an array or a pytree of arrays.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      strategy: how the ranks exchange the gradient; see docs/strategies.md.
    """
    collective = Collective.read(*resolve_axes(axis_name), strategy)

    def spread(leaf: Any) -> jax.Array:
        call, operands = Call.read(leaf, collective, None)
        return _transposes.fan_out(call, operands["x"])

    return jax.tree.map(spread, x)
