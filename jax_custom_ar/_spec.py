"""A call's frozen options, and the one rule for the shapes of its operands and results."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_custom_ar._quant import Format

FLOATS = tuple(jnp.dtype(t) for t in (jnp.bfloat16, jnp.float16, jnp.float32))
SOURCE_OPERANDS = ("x", "expert_weights", "expert_count", "expert_indices", "shared")
EPILOGUE_OPERANDS = ("bias", "pre_weight", "residual", "weight", "scale")

Arrays = dict[str, jax.Array]
Types = Mapping[str, Any]  # anything with .shape and .dtype


@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything about a call that is known while tracing, other than its shapes."""

    operands: tuple[str, ...] = ()
    source: Literal["plain", "expert_sum", "expert_gather"] = "plain"
    axes: tuple[Hashable, ...] = ()
    world: int = 1
    # Set once `vmap` has made the ranks a leading dimension of these operands and of all results.
    stacked: tuple[str, ...] | None = None
    strategy: str = "auto"
    default_strategy: str = "auto"
    plain_jax: bool = False
    norm: bool = False
    eps: float = 1e-6
    weight_offset: float = 0.0
    round_before_weight: bool = False
    quant: Format | None = None
    keep_norm: bool = False
    shard_residual: bool = False

    def __repr__(self) -> str:
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return "Spec(" + ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in changed) + ")"

    def replace(self, **changes: Any) -> "Spec":
        return dataclasses.replace(self, **changes)

    @property
    def collective(self) -> bool:
        return bool(self.axes) or self.stacked is not None

    @property
    def name(self) -> str:
        if not self.norm:
            return "all_reduce"
        return "all_reduce_rms_norm" if self.collective else "rms_norm"

    @property
    def results(self) -> tuple[str, ...]:
        if not self.norm:
            return ("sum",)
        changes_x = self.collective or self.source != "plain"
        changes_x |= not {"bias", "pre_weight", "residual"}.isdisjoint(self.operands)
        wanted = {
            "norm": self.quant is None or self.keep_norm,
            "residual": changes_x,
            "quant": self.quant is not None,
            "scales": self.quant is not None and self.quant.scale_dtype is not None,
        }
        return tuple(name for name, present in wanted.items() if present)


def message_shape(spec: Spec, operands: Types) -> tuple[int, ...]:
    """The shape of what each rank contributes."""
    shape = tuple(operands["x"].shape)
    if spec.source == "expert_sum":
        return shape[1:]
    if spec.source == "expert_gather":
        return (operands["expert_indices"].shape[0], shape[1])
    return shape


def shard_rows(rows: int, world: int) -> int:
    """How many rows of a sharded residual each rank holds."""
    return -(-rows // world)


def one_rank(spec: Spec, operands: Types) -> dict[str, jax.ShapeDtypeStruct]:
    """The operands' types as one rank sees them."""
    stacked = spec.stacked or ()
    return {
        name: jax.ShapeDtypeStruct(a.shape[1:] if name in stacked else a.shape, a.dtype)
        for name, a in operands.items()
    }


def result_types(spec: Spec, operands: Types) -> dict[str, jax.ShapeDtypeStruct]:
    """One rank's results. Raises, naming the argument, if the operands do not fit together."""
    _check_source(spec, operands)
    shape, dtype = message_shape(spec, operands), operands["x"].dtype
    types = {"sum": (shape, dtype), "norm": (shape, dtype)}
    if spec.norm:
        if not shape or shape[-1] == 0:
            raise ValueError(f"x has shape {shape}; a norm needs rows of at least one column")
        kept = shape
        if spec.shard_residual:
            kept = (shard_rows(math.prod(shape[:-1]), spec.world), shape[-1])
        _check_epilogue(spec, operands, shape, kept)
        types["residual"] = (kept, operands.get("residual", operands["x"]).dtype)
    if spec.quant:
        types["quant"] = (shape, spec.quant.code_dtype)
        types["scales"] = (spec.quant.scales_shape(shape), spec.quant.scale_dtype)
    return {name: jax.ShapeDtypeStruct(*types[name]) for name in spec.results}


def _expect_dtype(label: str, got: Any, *allowed: Any) -> None:
    names = list(dict.fromkeys(np.dtype(d).name for d in allowed))
    if got.dtype.name not in names:
        raise TypeError(f"{label} has dtype {got.dtype}; use {' or '.join(names)}")


def _expect_shape(label: str, got: Any, fits: bool, rule: str) -> None:
    if not fits:
        raise ValueError(f"{label} has shape {tuple(got.shape)}, but {rule}")


def _check_source(spec: Spec, operands: Types) -> None:
    x = operands["x"]
    if spec.source == "plain":
        _expect_dtype("x", x, *FLOATS)
        return
    weights = operands.get("expert_weights")
    kind = "ExpertSum" if spec.source == "expert_sum" else "ExpertGather"
    _expect_dtype(f"{kind}.outputs", x, *FLOATS)
    if spec.source == "expert_sum":
        _expect_shape(f"{kind}.outputs", x, x.ndim == 3, "must be [experts, rows, columns]")
        if weights is None:
            raise TypeError(f"{kind}.weights is None; pass an array of shape [experts, rows]")
        fits = weights.shape[1:] == x.shape[1:2] and weights.shape[0] >= x.shape[0]
        rule = f"outputs has shape {x.shape}; pass [{x.shape[0]} or more, {x.shape[1]}]"
        _expect_shape(f"{kind}.weights", weights, fits, rule)
    else:
        indices = operands["expert_indices"]
        _expect_shape(f"{kind}.outputs", x, x.ndim == 2, "must be [expert rows, columns]")
        _expect_shape(f"{kind}.indices", indices, indices.ndim == 2, "must be [rows, k]")
        _expect_dtype(f"{kind}.indices", indices, jnp.int32)
        if weights is not None:
            rule = f"indices has shape {indices.shape}; pass one weight per index"
            _expect_shape(f"{kind}.weights", weights, weights.shape == indices.shape, rule)
    if weights is not None:
        _expect_dtype(f"{kind}.weights", weights, x.dtype, jnp.float32)
    if (count := operands.get("expert_count")) is not None:
        _expect_shape(f"{kind}.count", count, count.ndim == 0, "must be a scalar")
        _expect_dtype(f"{kind}.count", count, jnp.int32)
    if (shared := operands.get("shared")) is not None:
        shape = message_shape(spec, operands)
        _expect_shape(f"{kind}.shared", shared, shared.shape == shape, f"the sum has shape {shape}")
        _expect_dtype(f"{kind}.shared", shared, x.dtype)


def _check_epilogue(
    spec: Spec, operands: Types, shape: tuple[int, ...], kept: tuple[int, ...]
) -> None:
    dtype, columns = operands["x"].dtype, shape[-1]
    for name in ("bias", "pre_weight", "weight"):
        if (vector := operands.get(name)) is not None:
            rule = f"x has {columns} columns; pass one {name} per column"
            _expect_shape(name, vector, vector.shape == (columns,), rule)
            _expect_dtype(name, vector, dtype, jnp.float32)
    if (residual := operands.get("residual")) is not None:
        rule = f"x has shape {shape}; they must be equal"
        if spec.shard_residual:
            rule = f"with shard_residual=True it is this rank's {kept}; see split_rows"
        _expect_shape("residual", residual, residual.shape == kept, rule)
        _expect_dtype("residual", residual, dtype, jnp.float32)
    if (scale := operands.get("scale")) is not None:
        _expect_shape("quant.scale", scale, scale.ndim == 0, "must be a scalar")
        _expect_dtype("quant.scale", scale, jnp.float32)
    fmt = spec.quant
    if fmt and fmt.block and fmt.kind != "dynamic_fp8" and columns % fmt.block:
        raise ValueError(
            f"quant is {fmt.kind.upper()}, but x has {columns} columns; "
            f"it needs a multiple of {fmt.block}"
        )
