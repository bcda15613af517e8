"""Differentiation: the call itself gives the values, and its `residual` result gives the tangents.

Rounding counts as the identity, as it does in `astype`. JAX transposes the tangents for `grad`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_custom_ar._linear import fan_out, lossless_sum, retype, undefined
from jax_custom_ar._primitives import PRIMITIVES, bind
from jax_custom_ar._quant import NormOutput, Quant
from jax_custom_ar._rows import split_rows
from jax_custom_ar._spec import SOURCE_OPERANDS, Arrays, Spec, message_shape

_F32 = jnp.float32
Tangent = jax.Array | None  # None is zero


def _pick(arrays: Arrays, *names: str) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def _add(*terms: Tangent) -> Tangent:
    present = [term.astype(_F32) for term in terms if term is not None]
    return functools.reduce(jnp.add, present) if present else None


def _source(spec: Spec, operands: Arrays) -> jax.Array:
    """This rank's contribution. Masks act on the factors, so an unread NaN reaches no gradient."""
    x, weights = operands["x"], operands.get("expert_weights")
    if spec.source == "plain":
        return x
    if spec.source == "expert_sum":
        read = (jnp.arange(len(x)) < operands.get("expert_count", len(x)))[:, None]
        rows, weights = x, operands["expert_weights"][: len(x)]
    else:
        indices = operands["expert_indices"].T
        read = (indices >= 0) & (indices < len(x))
        rows = x if len(x) else jnp.pad(x, ((0, 1), (0, 0)))
        # Widened first, so that the cotangents of a row that is read many times add up in float32.
        rows = jnp.take(rows.astype(_F32), indices, axis=0, mode="clip")
        weights = None if weights is None else weights.T
    terms = jnp.where(read[..., None], rows, 0).astype(_F32)
    if weights is not None:
        terms *= jnp.where(read, weights, 0).astype(_F32)[..., None]
    return (terms.sum(0) + operands.get("shared", 0)).astype(x.dtype)


def _summed(spec: Spec, contribution: jax.Array) -> jax.Array:
    return lossless_sum(spec, contribution) if spec.axes else contribution


def _sum_tangent(spec: Spec, operands: Arrays, tangents: Arrays) -> Tangent:
    moving = _pick(tangents, *SOURCE_OPERANDS)
    if not moving:
        return None
    at = _pick(operands, *moving)
    _, tangent = jax.jvp(lambda moved: _source(spec, operands | moved), (at,), (moving,))
    return _summed(spec, tangent)


def _norm_tangent(spec: Spec, v: jax.Array, dv: Tangent, weight: Any, dweight: Tangent) -> Tangent:
    # The checkpoint makes the backward pass keep `v` itself, and no float32 copies of it.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent(v: jax.Array, dv: Tangent, weight: Any, dweight: Tangent) -> Tangent:
        v = v.astype(_F32)
        inverse = lax.rsqrt(jnp.mean(v * v, -1, keepdims=True) + spec.eps)
        unit = v * inverse
        if dv is not None:
            dv = inverse * (dv - unit * jnp.mean(unit * dv, -1, keepdims=True))
            if weight is not None:
                dv *= _as_row(spec.weight_offset + weight.astype(_F32), v)
        return _add(dv, None if dweight is None else unit * _as_row(dweight.astype(_F32), v))

    return None if dv is None and dweight is None else tangent(v, dv, weight, dweight)


def _as_row(vector: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(rows.ndim - 1))


def _sharded_tangents(
    spec: Spec, shape: tuple[int, ...], z: jax.Array, ds: Tangent, operands: Arrays, moved: Arrays
) -> tuple[Tangent, Tangent]:
    """The tangents of this rank's rows of the residual, and of the whole norm."""
    rows, dtype = math.prod(shape[:-1]), operands["x"].dtype
    real = split_rows(jnp.ones((rows, 1), bool), spec.axes)
    if ds is not None:
        ds = split_rows(fan_out(spec, ds.astype(dtype)), spec.axes)
    dz = _add(ds, moved.get("residual"))
    dz = None if dz is None else jnp.where(real, dz, 0)
    dweight = fan_out(spec, moved["weight"].astype(_F32)) if "weight" in moved else None
    dy = _norm_tangent(spec, jnp.where(real, z, 1), dz, operands.get("weight"), dweight)
    if dy is None:
        return dz, None
    # A sum in which each row has one owner is a gather that needs none of XLA's collectives.
    owned = (jnp.arange(spec.world) == lax.axis_index(spec.axes))[:, None, None]
    spread = jnp.where(owned, dy.astype(dtype)[None], 0).reshape(-1, shape[-1])
    return dz, lossless_sum(spec, spread[:rows]).reshape(shape)


def _tangents(spec: Spec, operands: Arrays, moved: Arrays, results: Arrays) -> dict[str, Tangent]:
    ds = _sum_tangent(spec, operands, moved)
    if not spec.norm:
        return {"sum": ds}
    shape = message_shape(spec, operands)
    ds = _add(ds, jnp.broadcast_to(moved["bias"].astype(_F32), shape) if "bias" in moved else None)
    if "pre_weight" in operands and (ds is not None or "pre_weight" in moved):
        s = _summed(spec, _source(spec, operands))
        if "bias" in operands:
            s = (s.astype(_F32) + _as_row(operands["bias"], s)).astype(s.dtype)
        ds = _norm_tangent(spec, s, ds, operands["pre_weight"], moved.get("pre_weight"))
    z = results.get("residual", operands["x"])
    if spec.shard_residual:
        dz, dy = _sharded_tangents(spec, shape, z, ds, operands, moved)
    else:
        dz = _add(ds, moved.get("residual"))
        dy = _norm_tangent(spec, z, dz, operands.get("weight"), moved.get("weight"))
    tangents = {"residual": dz, "norm": dy}
    # A cotangent has the dtype of its value, and in 8 or 4 bits most gradients round to zero.
    cause = _add(None if dy is None else dy.sum(), moved.get("scale"))
    for name, codes in _pick(results, "quant", "scales").items():
        if cause is not None:
            filled = retype(jnp.broadcast_to(cause, codes.shape), codes)
            tangents[name] = undefined(filled, f"out.{name}")
    return tangents


def _one_rank(spec: Spec, operands: Arrays, moved: Arrays) -> tuple[Arrays, Arrays]:
    """The results, and those of their tangents that are not zero."""
    if "pre_weight" in operands and spec.axes and not spec.shard_residual:
        return _in_two_calls(spec, operands, moved)
    results = bind(spec, operands)
    tangents = _tangents(spec, operands, moved, results)
    return results, {
        name: retype(tangent, results[name])
        for name, tangent in tangents.items()
        if tangent is not None and name in results
    }


def _in_two_calls(spec: Spec, operands: Arrays, moved: Arrays) -> tuple[Arrays, Arrays]:
    """The first norm's tangent needs the sum, which a call returns only if it ends at that norm."""

    def first(arrays: Arrays) -> Arrays:
        named = _pick(arrays, *SOURCE_OPERANDS, "bias", "pre_weight")
        return {"weight" if name == "pre_weight" else name: a for name, a in named.items()}

    def second(arrays: Arrays, before: Arrays) -> Arrays:
        x = {"x": before["norm"]} if "norm" in before else {}
        return x | _pick(arrays, "residual", "weight", "scale")

    middle = _one_rank(spec.replace(quant=None), first(operands), first(moved))
    local = spec.replace(source="plain", axes=(), world=1)
    inputs = second(operands, middle[0]), second(moved, middle[1])
    results, tangents = _one_rank(local, *inputs)
    if "residual" not in results:
        results["residual"] = inputs[0]["x"]
        tangents |= {"residual": inputs[1]["x"]} if "x" in inputs[1] else {}
    return results, tangents


def _stacked(spec: Spec, operands: Arrays, moved: Arrays) -> tuple[Arrays, Arrays]:
    axis = object()
    each = functools.partial(_one_rank, spec.replace(stacked=None, axes=(axis,)))
    dims = tuple(
        {name: 0 if name in (spec.stacked or ()) else None for name in arrays}
        for arrays in (operands, moved)
    )
    return jax.vmap(each, dims, axis_name=axis, axis_size=spec.world)(operands, moved)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: Spec) -> tuple[list, list]:
    operands = {name: jnp.asarray(a) for name, a in zip(spec.operands, primals, strict=True)}
    moved = {
        name: jnp.asarray(tangent)
        for name, tangent in zip(spec.operands, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    results, nonzero = (_one_rank if spec.stacked is None else _stacked)(spec, operands, moved)
    zeros = {name: ad.Zero(jax.typeof(a).to_tangent_aval()) for name, a in results.items()}
    return [results[n] for n in spec.results], [(zeros | nonzero)[n] for n in spec.results]


for _primitive in PRIMITIVES.values():
    ad.primitive_jvps[_primitive] = _jvp


@jax.custom_jvp
def _not_learned(scale: jax.Array) -> jax.Array:
    return scale


_not_learned.defjvps(lambda tangent, *_: undefined(tangent, "quant.scale"))


def straight_through(quant: Quant, out: NormOutput) -> jax.Array:
    """The float32 values of `quant.dequantize(out)`, with the derivative of `out.norm`.

    Args:
      quant: the spec that was passed to the call.
      out: the results of a call with `keep_norm=True`.
    """
    if not isinstance(quant, Quant):
        raise TypeError(f"quant is {quant!r}; pass the spec that was given to the call")
    if out.norm is None:
        raise ValueError("out.norm is None, but it carries the gradient; pass keep_norm=True")
    fixed = jax.tree.map(lambda scale: _not_learned(jnp.asarray(scale, _F32)), quant)
    norm = out.norm.astype(_F32)
    zero = jnp.where(jnp.isinf(norm), 0, norm - lax.stop_gradient(norm))
    return fixed.dequantize(lax.stop_gradient(out)) + zero
