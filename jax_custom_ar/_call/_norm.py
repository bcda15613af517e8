"""The epilogue's arithmetic in plain JAX: the kernels' values, and the norm's tangent."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_custom_ar._call._arguments import Arrays
from jax_custom_ar._call._epilogue import Epilogue
from jax_custom_ar._call._quantize import quantize
from jax_custom_ar._call._rounding import rounded, settled, tree_sum

_F32 = jnp.float32
Tangent = jax.Array | None  # None is zero


def _as_row(vector: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector.astype(_F32), range(rows.ndim - 1))


def _norm(options: Epilogue, v: jax.Array, weight: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    v = v.astype(_F32)
    mean = settled(tree_sum(settled(v * v)) * _F32(1 / v.shape[-1]))
    # XLA's CPU rsqrt is an approximation that differs between vector and scalar code.
    root = lax.optimization_barrier(jnp.sqrt(mean + _F32(options.eps)))
    y = v * lax.optimization_barrier(1 / root)
    if weight is not None:
        if options.round_before_weight:
            y = rounded(y, dtype).astype(_F32)
        y = y * (_F32(options.weight_offset) + _as_row(weight, y))
    return rounded(y, dtype)


def with_bias(total: jax.Array, operands: Arrays) -> jax.Array:
    if "bias" not in operands:
        return total
    return rounded(total.astype(_F32) + _as_row(operands["bias"], total), total.dtype)


def finish(options: Epilogue, total: jax.Array, operands: Arrays) -> Arrays:
    """Every result that the epilogue can give for the rounded sum `total`."""
    z, dtype = with_bias(total, operands), total.dtype
    if "pre_weight" in operands:
        z = _norm(options, z, operands["pre_weight"], dtype)
    if (residual := operands.get("residual")) is not None:
        z = rounded(settled(z.astype(_F32)) + residual.astype(_F32), residual.dtype)
    y = _norm(options, z, operands.get("weight"), dtype)
    codes = quantize(options.quant, y, operands.get("scale")) if options.quant else {}
    return {"norm": y, "residual": z} | codes


def add(*terms: Tangent) -> Tangent:
    present = [term.astype(_F32) for term in terms if term is not None]
    return functools.reduce(jnp.add, present) if present else None


def tangent(
    options: Epilogue, v: jax.Array, dv: Tangent, weight: jax.Array | None, dweight: Tangent
) -> Tangent:
    """The tangent of the norm of `v`. Rounding counts as the identity, as it does in `astype`."""

    # The checkpoint makes the backward pass keep `v` itself, and no float32 copies of it.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def at(v: jax.Array, dv: Tangent, weight: jax.Array | None, dweight: Tangent) -> Tangent:
        v = v.astype(_F32)
        inverse = lax.rsqrt(jnp.mean(v * v, -1, keepdims=True) + options.eps)
        unit = v * inverse
        if dv is not None:
            dv = inverse * (dv - unit * jnp.mean(unit * dv, -1, keepdims=True))
            if weight is not None:
                dv *= options.weight_offset + _as_row(weight, v)
        return add(dv, None if dweight is None else unit * _as_row(dweight, v))

    return None if dv is None and dweight is None else at(v, dv, weight, dweight)
