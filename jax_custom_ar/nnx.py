"""Flax layers. Flax is an optional dependency, so `jax_custom_ar` does not import this module."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_custom_ar._api._all_reduce_rms_norm import all_reduce_rms_norm
from jax_custom_ar._api._layer_norm import as_options
from jax_custom_ar._api._row_parallel import row_parallel
from jax_custom_ar._base._axes import AxisName
from jax_custom_ar._call._quant import NormOutput
from jax_custom_ar._call._source import ExpertGather, ExpertSum, Input

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jax_custom_ar.nnx needs Flax; install jax_custom_ar[flax]", name=error.name
    ) from error

__all__ = ["AllReduceLayerNorm", "AllReduceRMSNorm"]


def _check_norm(norm: Any, kind: type) -> None:
    if not isinstance(norm, kind):
        raise TypeError(f"norm is a {type(norm).__name__}; pass an nnx.{kind.__name__}")
    last = (-1, (-1,), [-1])
    for name, fits in {"reduction_axes": last, "feature_axes": last, "axis_name": (None,)}.items():
        if getattr(norm, name) not in fits:
            raise ValueError(
                f"norm.{name} is {getattr(norm, name)!r}, but this layer normalises whole rows "
                f"on each rank; it must be {fits[0]}"
            )


class AllReduceRMSNorm(nnx.Module):
    """The sum over ranks, the residual and `nnx.RMSNorm`, whose state it has, in one call.

    Args:
      num_features: the size of the last dimension.
      axis_name: the tensor-parallel axis, or a tuple of axes.
      epsilon: added to the mean square.
      dtype: the input and the scale are cast to it. With None the norm has the dtype of the input.
      param_dtype: the dtype of the scale.
      use_scale: whether there is a scale.
      scale_init: its initialiser.
      scale_metadata: its Flax metadata, such as a sharding.
      strategy: how the ranks exchange their data; see docs/strategies.md.
      rngs: for `scale_init`; the default one needs none.
    """

    def __init__(
        self,
        num_features: int,
        axis_name: AxisName,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        scale_init: nnx.Initializer = nnx.initializers.ones,
        scale_metadata: Mapping[str, Any] | None = None,
        strategy: str = "auto",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_features = num_features
        self.axis_name = axis_name
        self.epsilon = epsilon
        self.dtype = dtype
        self.strategy = strategy
        scale: nnx.Param[jax.Array] | None = None
        if use_scale:
            if rngs is None and scale_init is not nnx.initializers.ones:
                raise ValueError("rngs is None, but scale_init needs a key; pass nnx.Rngs(seed)")
            key = jax.random.key(0) if rngs is None else rngs.params()
            value = scale_init(key, (num_features,), param_dtype)
            scale = nnx.Param(value, **(scale_metadata or {}))
        self.scale = nnx.data(scale)

    @classmethod
    def from_rms_norm(
        cls, norm: nnx.RMSNorm, axis_name: AxisName, *, strategy: str = "auto"
    ) -> "AllReduceRMSNorm":
        """A layer with the settings of `norm` and a copy of its scale."""
        _check_norm(norm, nnx.RMSNorm)
        layer = cls(
            norm.num_features,
            axis_name,
            epsilon=norm.epsilon,
            dtype=norm.dtype,
            use_scale=False,
            strategy=strategy,
        )
        layer.scale = nnx.data(nnx.clone(norm).scale)
        return layer

    def __call__(
        self,
        x: Input,
        residual: ArrayLike | None = None,
        *,
        kernel: ArrayLike | nnx.Variable | None = None,
        **options: Any,
    ) -> NormOutput:
        """Normalises `residual` plus the sum of `x`, or of `x @ kernel`, over the ranks.

        Args:
          x: inside `shard_map` or `vmap`, this rank's partial result. With `kernel`, the input of
            the row-parallel matmul.
          residual: added to the sum.
          kernel: for programs without `shard_map`: the `[k, num_features]` matrix of the matmul.
          **options: other keywords of `all_reduce_rms_norm`, or with `kernel`, of `row_parallel`.
        """
        weight = None if self.scale is None else self._cast(self.scale)
        options = {"strategy": self.strategy} | options
        own: dict[str, Any] = {"residual": residual, "weight": weight, "eps": self.epsilon}
        if kernel is not None:
            return row_parallel(self._cast(x), self._cast(kernel), self.axis_name, **own, **options)
        if not isinstance(x, ExpertSum | ExpertGather):
            x = self._cast(x)
        elif self.dtype is not None and (found := jnp.result_type(x.outputs)) != self.dtype:
            raise TypeError(f"x.outputs has dtype {found}; use the layer's {jnp.dtype(self.dtype)}")
        return all_reduce_rms_norm(x, self.axis_name, **own, **options)

    def _cast(self, x: Any) -> jax.Array:
        return jnp.asarray(x[...] if isinstance(x, nnx.Variable) else x, self.dtype)


class AllReduceLayerNorm(AllReduceRMSNorm):
    """As `AllReduceRMSNorm`, with the state of an `nnx.LayerNorm`. A new bias is zero."""

    def __init__(
        self, num_features: int, axis_name: AxisName, *, use_bias: bool = True, **options: Any
    ) -> None:
        super().__init__(num_features, axis_name, **options)
        zeros = jnp.zeros(num_features, options.get("param_dtype", jnp.float32))
        self.bias = nnx.data(nnx.Param(zeros) if use_bias else None)

    @classmethod
    def from_layer_norm(
        cls, norm: nnx.LayerNorm, axis_name: AxisName, *, strategy: str = "auto"
    ) -> "AllReduceLayerNorm":
        """A layer with the settings of `norm`, and a copy of its scale and bias."""
        _check_norm(norm, nnx.LayerNorm)
        settings = {"epsilon": norm.epsilon, "dtype": norm.dtype, "strategy": strategy}
        layer, copy = cls(norm.num_features, axis_name, use_bias=False, **settings), nnx.clone(norm)
        layer.scale, layer.bias = nnx.data(copy.scale), nnx.data(copy.bias)
        return layer

    def __call__(self, x: Input, residual: ArrayLike | None = None, **options: Any) -> NormOutput:
        """As for `AllReduceRMSNorm`. `input_bias` is added to the sum."""
        if "bias" in options:
            raise TypeError("bias is this layer's own; pass input_bias= for that of the sum")
        bias = None if self.bias is None else self._cast(self.bias)
        return super().__call__(x, residual, **as_options(bias, **options))
