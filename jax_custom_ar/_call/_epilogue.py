"""What follows the sum: bias, norms, residual and quantiser. `_norm.py` has the arithmetic."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_custom_ar._call._arguments import (
    FLOAT32,
    Arrays,
    Shape,
    Types,
    expect_dtype,
    expect_shape,
    flag,
    given,
    number,
    scalar,
)
from jax_custom_ar._call._quant import FP8, NVFP4, Format, Quant

BEFORE_RESIDUAL = ("bias", "pre_weight", "residual")  # the operands that change that result
OPERANDS = (*BEFORE_RESIDUAL, "weight", "scale", "eps", "norm_bias")
# The operands that do not reach a result, and so cannot make it vary over a mesh axis.
UNUSED_BY = {"residual": ("weight", "norm_bias", "scale"), "norm": ("scale",)}

_NO_QUANT = {"quant": "none", "quant_block": 0, "swizzled": False}
_FLAGS = ("wide_norm", "pre_norm", "subtract_mean", "norm_before_rounding")

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The options that are known while tracing. `pre_norm` is a first norm without a weight."""

    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False
    quant: Format | None = None
    keep_norm: bool = False
    wide_norm: bool = False
    pre_norm: bool = False
    subtract_mean: bool = False
    norm_before_rounding: bool = False

    def results(self, changes_x: bool) -> tuple[str, ...]:
        wanted = {
            "norm": self.quant is None or self.keep_norm,
            "residual": changes_x or self.pre_norm,
            "quant": self.quant is not None,
            "scales": self.quant is not None and self.quant.scale_dtype is not None,
        }
        return tuple(name for name, present in wanted.items() if present)

    def result_types(self, operands: Types, shape: Shape, kept: Shape) -> dict[str, Any]:
        """Shapes and dtypes for a sum of `shape`, of which a rank keeps `kept` as the residual."""
        dtype = operands["x"].dtype
        types = {
            "norm": (shape, jnp.float32 if self.wide_norm else dtype),
            "residual": (kept, operands.get("residual", operands["x"]).dtype),
        }
        if self.quant:
            types["quant"] = (shape, self.quant.code_dtype)
            types["scales"] = (self.quant.scales_shape(shape), self.quant.scale_dtype)
        return types

    def check(self, operands: Types, shape: Shape, share: Shape | None) -> None:
        """`share` is the shape of a rank's residual, if that is sharded."""
        dtype, columns = operands["x"].dtype, shape[-1]
        for name in ("bias", "pre_weight", "weight", "norm_bias"):
            if (vector := operands.get(name)) is not None:
                rule = f"x has {columns} columns; pass one {name} per column"
                expect_shape(name, vector, vector.shape == (columns,), rule)
                expect_dtype(name, vector, dtype, jnp.float32)
        if (residual := operands.get("residual")) is not None:
            rule = f"x has shape {shape}; they must be equal"
            if share:
                rule = f"with shard_residual=True it is this rank's {share}; see split_rows"
            expect_shape("residual", residual, residual.shape == (share or shape), rule)
            expect_dtype("residual", residual, dtype, jnp.float32)
        for name, label in (("scale", "quant.scale"), ("eps", "eps")):
            if (value := operands.get(name)) is not None:
                expect_shape(label, value, value.ndim == 0, "must be a scalar")
                expect_dtype(label, value, jnp.float32)
        fmt = self.quant
        if fmt and fmt.block and not fmt.dynamic and columns % fmt.block:
            raise ValueError(
                f"quant is {fmt.kind.upper()}, but x has {columns} columns; "
                f"it needs a multiple of {fmt.block}"
            )

    def attributes(self, columns: int) -> dict[str, Any]:
        return {
            "eps": self.eps,
            "weight_offset": self.weight_offset,
            "round_before_weight": self.round_before_weight,
            **(self.quant.attributes(columns) if self.quant else _NO_QUANT),
            **{name: getattr(self, name) for name in _FLAGS},
        }


class Options(TypedDict, total=False):
    """The keywords of `read`, for type checkers."""

    residual: ArrayLike | None
    weight: ArrayLike | None
    bias: ArrayLike | None
    pre_weight: ArrayLike | None
    eps: ArrayLike
    weight_offset: float
    round_before_weight: bool
    quant: Quant | None
    keep_norm: bool
    norm_dtype: DTypeLike | None
    subtract_mean: bool
    norm_bias: ArrayLike | None
    pre_norm: bool
    norm_before_rounding: bool


def read(
    *,
    residual: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    pre_weight: ArrayLike | None = None,
    eps: ArrayLike = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Quant | None = None,
    keep_norm: bool = False,
    norm_dtype: DTypeLike | None = None,
    subtract_mean: bool = False,
    norm_bias: ArrayLike | None = None,
    pre_norm: bool = False,
    norm_before_rounding: bool = False,
    **unknown: Any,
) -> tuple[Epilogue, Arrays]:
    """The record and the operands for a caller's keywords.

    The epilogue's keywords:
      residual: added to the sum. It has the shape of `x`, and its dtype or float32.
      weight: the norm's `[h]` weight.
      bias: `[h]`, added to the sum first.
      pre_weight: the `[h]` weight of a second norm, applied before the residual is added.
      eps: added to the mean square; a number, or a float32 scalar array.
      weight_offset: added to both weights; Gemma uses 1.
      round_before_weight: round the normalised values before the weight, as Hugging Face's Llama.
      quant: an `FP8`, `DynamicFP8`, `DynamicInt8`, `MXFP8`, `MXFP4` or `NVFP4` spec for the norm.
      keep_norm: return the unquantised norm as well.
      norm_dtype: float32 leaves the norm unrounded. None gives it the dtype of `x`.
      subtract_mean: makes the last norm a LayerNorm.
      norm_bias: `[h]`, added after the norm's weight.
      pre_norm: apply the norm before the residual even without a `pre_weight`.
      norm_before_rounding: the norm reads the float32 sum with the residual, as vLLM's does.
    """
    for name in unknown:
        raise TypeError(
            f"{name} is not an option; the norm takes {', '.join(Options.__annotations__)}"
        )
    if quant is not None and not isinstance(quant, Quant):
        specs = ", ".join(f"{spec.__name__}(...)" for spec in get_args(Quant))
        raise TypeError(f"quant is {quant!r}; pass {specs} or None")
    scale = _scale(quant.scale) if isinstance(quant, FP8 | NVFP4) else None
    operands = given(
        "",
        residual=residual,
        weight=weight,
        bias=bias,
        pre_weight=pre_weight,
        scale=scale,
        norm_bias=norm_bias,
    )
    if isinstance(eps, jax.Array):
        operands["eps"], eps = _scale(eps), 0
    elif isinstance(eps, np.ndarray) and eps.size == 1:
        eps = eps.item()
    if norm_dtype is not None and jnp.dtype(norm_dtype) != jnp.float32:
        raise TypeError(f"norm_dtype is {jnp.dtype(norm_dtype)}; pass float32, or None for x's own")
    epilogue = Epilogue(
        eps=number("eps", eps, 0, "finite and not negative"),
        weight_offset=number("weight_offset", weight_offset, float(FLOAT32.min), "finite"),
        round_before_weight=flag("round_before_weight", round_before_weight),
        quant=None if quant is None else quant.format,
        keep_norm=flag("keep_norm", keep_norm),
        wide_norm=norm_dtype is not None,
        pre_norm=flag("pre_norm", pre_norm) and pre_weight is None,
        subtract_mean=flag("subtract_mean", subtract_mean),
        norm_before_rounding=flag("norm_before_rounding", norm_before_rounding),
    )
    if epilogue.weight_offset and weight is None and pre_weight is None:
        raise ValueError(f"weight_offset is {weight_offset}, but there is no weight to add it to")
    return epilogue, operands


def shows_options(function: _Function) -> _Function:
    """Has `help` and `inspect` show the keywords of `read` in the place of `**options`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    *keywords, _ = inspect.signature(read).parameters.values()
    merged = sorted([*keywords, *own], key=lambda parameter: parameter.kind)
    vars(function)["__signature__"] = signature.replace(parameters=merged)
    described = (inspect.getdoc(read) or "").partition("\n\n")[2]
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{described}"
    return function


def _scale(scale: Any) -> Any:
    scale = scalar(scale)
    if isinstance(scale, jax.Array):
        # A Python number that came through `jit` is weakly typed.
        return scale.astype(jnp.float32) if jax.typeof(scale).weak_type else scale
    if isinstance(scale, np.ndarray | np.generic) and not isinstance(scale, numbers.Real):
        if scale.shape or scale.dtype not in (np.float32, np.float64):
            return scale  # The shape rule says what is wrong with it.
        scale = scale.item()
    return np.float32(number("quant.scale", scale, float(FLOAT32.tiny), "positive and finite"))
