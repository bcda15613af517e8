"""`all_reduce_rms_norm`."""

from typing import Unpack

from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._call import Call, norm_output
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._epilogue import Options, shows_options
from jax_custom_ar._call._quant import NormOutput
from jax_custom_ar._call._source import Input
from jax_custom_ar._rules._dispatch import dispatch


@shows_options
def all_reduce_rms_norm(
    x: Input,
    axis_name: AxisName,
    *,
    shard_residual: bool = False,
    strategy: str = "auto",
    **options: Unpack[Options],
) -> NormOutput:
    """Sums `x` over ranks, adds the residual, applies RMSNorm and quantises, in one kernel.

    Args:
      x: this rank's `[..., h]` partial result in bfloat16, float16 or float32, or an `ExpertSum`
        or `ExpertGather` that stands for it.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      shard_residual: the residual goes in and comes out as `split_rows` gives it.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    axes, world = resolve_axes(axis_name)
    if not axes:
        raise ValueError("axis_name is empty; name an axis, or call rms_norm")
    collective = Collective.read(axes, world, strategy, shard_residual)
    return norm_output(dispatch(*Call.read(x, collective, options)))
