"""The public operations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_custom_ar import (  # noqa: F401 (three of them only register rules)
    _arguments,
    _autodiff,
    _batching,
    _composed,
    _layout,
    _linear,
    _lowering,
)
from jax_custom_ar._primitives import bind
from jax_custom_ar._quant import NormOutput, Quant
from jax_custom_ar._rows import AxisName, resolve_axes
from jax_custom_ar._sources import ExpertGather, ExpertSum, Source
from jax_custom_ar._spec import FLOATS, Arrays, Spec, result_types


def _call(spec: Spec, operands: Arrays) -> Arrays:
    result_types(spec.replace(operands=tuple(operands)), operands)  # raises before any transform
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if len(spec.axes) > 1 and not set(spec.axes).issubset(manual):
        # One launch can hold the ranks of one `vmap` axis, but not a mixture of axes.
        return _composed.run(spec, operands, _composed.default_reduce(spec))
    return bind(spec, operands) if spec.axes else _layout.bind_local(spec, operands)


def _norm_output(spec: Spec, operands: Arrays) -> NormOutput:
    results = _call(spec, operands)
    return NormOutput(
        norm=results.get("norm"),
        residual=results.get("residual", operands["x"]),
        quant=results.get("quant"),
        scales=results.get("scales"),
    )


def _is_expert_source(node: Any) -> bool:
    return isinstance(node, ExpertSum | ExpertGather)


def all_reduce(x: Any, axis_name: AxisName, *, strategy: str = "auto") -> Any:
    """Sums `x` over ranks as `lax.psum` does, in float32 and in rank order.

    Args:
      x: an array, an `ExpertSum`, an `ExpertGather`, or a pytree of them. Dtypes other than
        bfloat16, float16 and float32 go to `lax.psum`.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    axes, world = resolve_axes(axis_name)

    def reduce(leaf: Any) -> Any:
        spec, operands = _arguments.source(leaf)
        spec = _arguments.across(spec, axes, world, strategy)
        foreign = isinstance(leaf, float) or jnp.result_type(operands["x"]) not in FLOATS
        if foreign and spec.source == "plain":
            return lax.psum(leaf, axes)
        return _call(spec, operands)["sum"]

    return jax.tree.map(reduce, x, is_leaf=_is_expert_source)


def fan_out(x: Any, axis_name: AxisName, *, strategy: str = "auto") -> Any:
    """Returns `x` typed as varying, so that its gradient is summed by `all_reduce`.

    Where a replicated value meets a rank's own weights, `shard_map` otherwise sums its gradient
    with `lax.psum`. Under `vmap` or `check_vma=False` it sums nothing there, and nor does this.

    Args:
      x: an array or a pytree of arrays.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      strategy: how the ranks exchange the gradient; see docs/strategies.md.
    """
    axes, world = resolve_axes(axis_name)

    def spread(leaf: Any) -> jax.Array:
        spec, operands = _arguments.source(leaf)
        return _linear.fan_out(_arguments.across(spec, axes, world, strategy), operands["x"])

    return jax.tree.map(spread, x)


def all_reduce_rms_norm(
    x: Source,
    axis_name: AxisName,
    *,
    residual: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    pre_weight: ArrayLike | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Quant | None = None,
    keep_norm: bool = False,
    shard_residual: bool = False,
    strategy: str = "auto",
) -> NormOutput:
    """Sums `x` over ranks, adds the residual, applies RMSNorm and quantises, in one kernel.

    Args:
      x: this rank's `[..., h]` partial result in bfloat16, float16 or float32, or an `ExpertSum`
        or `ExpertGather` that stands for it.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      residual: added to the sum. It has the shape of `x`, and its dtype or float32.
      weight: the norm's `[h]` weight.
      bias: `[h]`, added to the sum first.
      pre_weight: the `[h]` weight of a second norm, applied before the residual is added.
      eps: added to the mean square.
      weight_offset: added to both weights; Gemma uses 1.
      round_before_weight: round the normalised values before the weight, as Hugging Face's Llama.
      quant: an `FP8`, `DynamicFP8`, `MXFP8` or `NVFP4` spec for the norm.
      keep_norm: return the unquantised norm as well.
      shard_residual: the residual goes in and comes out as `split_rows` gives it.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    axes, world = resolve_axes(axis_name)
    if not axes:
        raise ValueError("axis_name is empty; name an axis, or call rms_norm")
    spec, operands = _arguments.with_norm(
        x,
        residual=residual,
        weight=weight,
        bias=bias,
        pre_weight=pre_weight,
        eps=eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        quant=quant,
        keep_norm=keep_norm,
    )
    return _norm_output(_arguments.across(spec, axes, world, strategy, shard_residual), operands)


def rms_norm(
    x: Source,
    *,
    residual: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    pre_weight: ArrayLike | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Quant | None = None,
    keep_norm: bool = False,
) -> NormOutput:
    """`all_reduce_rms_norm` without the sum over ranks, for use under plain `jit`.

    Sharded rows stay on their devices. Over automatic mesh axes it runs as plain JAX.
    """
    spec, operands = _arguments.with_norm(
        x,
        residual=residual,
        weight=weight,
        bias=bias,
        pre_weight=pre_weight,
        eps=eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        quant=quant,
        keep_norm=keep_norm,
    )
    return _norm_output(spec, operands)
