"""Turns a caller's arguments into a `Spec` and named operands, or says what is wrong with them."""

import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_custom_ar import _config
from jax_custom_ar._quant import FP8, NVFP4, Quant
from jax_custom_ar._sources import ExpertGather, ExpertSum, Source
from jax_custom_ar._spec import Arrays, Spec

_FLOAT32 = np.finfo(np.float32)


def _array(label: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray | np.generic | numbers.Real):
        return jnp.asarray(value)
    raise TypeError(f"{label} is a {type(value).__name__}; pass an array")


def _optional(prefix: str, **named: Any) -> Arrays:
    """The operands that were given. Errors call them by `prefix` and the caller's own word."""
    return {
        name: _array(prefix + name.removeprefix("expert_"), value)
        for name, value in named.items()
        if value is not None
    }


def _number(name: str, value: Any, least: float, rule: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass a Python number")
    if not least <= float(value) <= float(_FLOAT32.max):
        raise ValueError(f"{name} is {value!r}; it must be {rule} in float32")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)


def _scale(scale: Any) -> Any:
    if isinstance(scale, jax.Array):
        # A Python number that came through `jit` is weakly typed.
        return scale.astype(jnp.float32) if jax.typeof(scale).weak_type else scale
    if isinstance(scale, np.ndarray | np.generic) and not isinstance(scale, numbers.Real):
        if scale.shape or scale.dtype not in (np.float32, np.float64):
            return scale  # The shape rule says what is wrong with it.
        scale = scale.item()
    return np.float32(_number("quant.scale", scale, float(_FLOAT32.tiny), "positive and finite"))


def _count(count: Any) -> Any:
    if type(count) is not int:
        return count
    if not -(2**31) <= count < 2**31:
        raise ValueError(f"ExpertSum.count is {count}; it must fit int32")
    return np.int32(count)


def source(x: Source) -> tuple[Spec, Arrays]:
    """A call that only produces this rank's contribution."""
    spec = Spec(plain_jax=_config.disabled())
    if isinstance(x, ExpertSum):
        operands = {"x": _array("ExpertSum.outputs", x.outputs)}
        return spec.replace(source="expert_sum"), operands | _optional(
            "ExpertSum.", expert_weights=x.weights, expert_count=_count(x.count), shared=x.shared
        )
    if isinstance(x, ExpertGather):
        operands = {
            "x": _array("ExpertGather.outputs", x.outputs),
            "expert_indices": _array("ExpertGather.indices", x.indices),
        }
        return spec.replace(source="expert_gather"), operands | _optional(
            "ExpertGather.", expert_weights=x.weights, shared=x.shared
        )
    return spec, {"x": _array("x", x)}


def with_norm(
    x: Source,
    *,
    residual: Any = None,
    weight: Any = None,
    bias: Any = None,
    pre_weight: Any = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    quant: Quant | None = None,
    keep_norm: bool = False,
) -> tuple[Spec, Arrays]:
    """A call of the source and the epilogue on one device."""
    spec, operands = source(x)
    if quant is not None and not isinstance(quant, Quant):
        raise TypeError(
            f"quant is {quant!r}; pass FP8(...), DynamicFP8(...), MXFP8(...), NVFP4(...) or None"
        )
    scale = _scale(quant.scale) if isinstance(quant, FP8 | NVFP4) else None
    operands |= _optional(
        "", residual=residual, weight=weight, bias=bias, pre_weight=pre_weight, scale=scale
    )
    spec = spec.replace(
        norm=True,
        eps=_number("eps", eps, 0, "finite and not negative"),
        weight_offset=_number("weight_offset", weight_offset, float(_FLOAT32.min), "finite"),
        round_before_weight=_flag("round_before_weight", round_before_weight),
        quant=None if quant is None else quant.format,
        keep_norm=_flag("keep_norm", keep_norm),
    )
    if spec.weight_offset and weight is None and pre_weight is None:
        raise ValueError(f"weight_offset is {weight_offset}, but there is no weight to add it to")
    return spec, operands


def across(
    spec: Spec, axes: tuple[Hashable, ...], world: int, strategy: str, shard_residual: bool = False
) -> Spec:
    """`spec` with a sum over ranks after its source."""
    if not isinstance(strategy, str) or strategy not in _config.STRATEGIES:
        raise ValueError(f"strategy is {strategy!r}; use one of {', '.join(_config.STRATEGIES)}")
    if _flag("shard_residual", shard_residual) and strategy.startswith("one_shot"):
        raise ValueError(
            f"strategy is {strategy!r}, in which every rank finishes every row, but "
            "shard_residual=True gives each row one owner; use 'two_shot' or 'auto'"
        )
    return spec.replace(
        axes=axes,
        world=world,
        strategy="xla" if spec.plain_jax else strategy,
        default_strategy=_config.default_strategy(),
        shard_residual=bool(shard_residual),
    )
