"""The linear operations that derivatives are made of, and their transposes."""

import math
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._rows import as_varying, own_share, typed
from jax_custom_ar._rules import _notes
from jax_custom_ar._rules._primitives import PRIMITIVES, bind


def varying(x: Any) -> frozenset[Hashable]:
    """The mesh axes over which the type of `x`, an array or an abstract value, varies."""
    aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return aval.manual_axis_type.varying


def retype(x: jax.Array, like: Any) -> jax.Array:
    """`x` with the dtype of `like`, and varying over all the axes that it does."""
    missing = tuple(varying(like) - varying(x))
    return (lax.pcast(x, missing, to="varying") if missing else x).astype(like.dtype)


def lossless_sum(call: Call, x: jax.Array) -> jax.Array:
    """The collective of `call` on `x`, by its strategy unless that one quantises."""
    if call.ranks.halves != "both":
        x = as_varying(x, call.axes)
    lossless = call.replace(collective=call.ranks.lossless())
    return bind(lossless.sum_alone(), {"x": x})["sum"]


def _transpose_sum(cotangents: list[Any], x: Any, *, call: Call) -> list[Any]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None]
    if typed(call.axes):
        # The sum is one value, so every rank already holds its whole cotangent.
        copies = math.prod(lax.axis_size(a) for a in call.axes if a not in varying(x.aval))
        return [retype(cotangent if copies == 1 else cotangent * copies, x.aval)]
    total = lossless_sum(call, cotangent)
    return [total.sum(0) if call.ranks.stacked == () else total]


def _transpose_half(cotangents: list[Any], _: Any, *, call: Call) -> list[Any]:
    (cotangent,), ranks = cotangents, call.ranks
    if isinstance(cotangent, ad.Zero):
        return [None]
    if ranks.invariant and typed(call.axes):
        return [own_share(cotangent, call.axes, ranks.dimension)]
    other = "gather" if ranks.halves == "scatter" else "scatter"
    found = lossless_sum(call.across(halves=other, invariant=False, stands_in=False), cotangent)
    return [found.sum(0) if ranks.stacked == () else found]


# Tangents reach only plain sums: the derivative of an expert source is taken before its sum.
ad.primitive_transposes[PRIMITIVES["all_reduce"]] = _transpose_sum
ad.primitive_transposes[PRIMITIVES["reduce_scatter"]] = _transpose_half
ad.primitive_transposes[PRIMITIVES["all_gather"]] = _transpose_half


def fan_out(call: Call, x: jax.Array) -> jax.Array:
    """`lax.pcast(x, call.axes, to="varying")`, whose transpose is our sum instead of XLA's."""
    axes = tuple(axis for axis in typed(call.axes) if axis not in varying(x))
    if not axes:
        return x
    if x.dtype not in FLOATS:
        return lax.pcast(x, axes, to="varying")
    world = math.prod(lax.axis_size(axis) for axis in axes)
    of_norm = bool(_notes.NORMS.get(x))
    return _fan_out_p.bind(x, call=call.across(axes=axes, world=world), of_norm=of_norm)


def _fan_out_type(x: Any, *, call: Call, of_norm: bool) -> Any:
    return x.update(
        sharding=x.sharding.update(mesh=jax.sharding.get_abstract_mesh()),
        manual_axis_type=x.manual_axis_type.update(varying=varying(x).union(call.axes)),
    )


def _transpose_fan_out(cotangent: jax.Array, _: Any, *, call: Call, of_norm: bool) -> list[Any]:
    total = lossless_sum(call, cotangent)
    if of_norm and isinstance(cotangent, jax.core.Tracer):
        lossless = call.replace(collective=call.ranks.lossless()).sum_alone()
        _notes.SUMS.put(total, (lossless, weakref.ref(cotangent)))
    return [total]


_fan_out_p = Primitive("fan_out")
_fan_out_p.def_abstract_eval(_fan_out_type)
mlir.register_lowering(_fan_out_p, lambda ctx, x, **_: [x])
ad.deflinear2(_fan_out_p, _transpose_fan_out)
batching.defvectorized(_fan_out_p)


def undefined(tangent: jax.Array, name: str) -> jax.Array:
    """Stands for a derivative that `name` does not have: NaN forwards, an error backwards."""
    return _undefined_p.bind(tangent, name=name)


def _refuse(cotangent: jax.Array, tangent: Any, *, name: str) -> None:
    raise TypeError(
        f"{name} has no derivative, but the function being differentiated depends on it. To train "
        "through the quantiser, pass keep_norm=True and use straight_through(quant, out); to treat "
        f"{name} as a constant, wrap it in jax.lax.stop_gradient"
    )


def _nans(tangent: jax.Array, *, name: str) -> jax.Array:
    return jnp.full_like(tangent, jnp.nan, jnp.float32).astype(tangent.dtype)


def _nans_on_purpose(tangent: jax.Array, *, name: str) -> jax.Array:
    """`jax_debug_nans` has cause to stop only at an operation that reads them."""
    with jax.debug_nans(False):
        return _nans(tangent, name=name)


_undefined_p = Primitive("undefined_derivative")
_undefined_p.def_impl(_nans_on_purpose)
_undefined_p.def_abstract_eval(lambda tangent, *, name: tangent)
mlir.register_lowering(_undefined_p, mlir.lower_fun(_nans, multiple_results=False))
ad.deflinear2(_undefined_p, _refuse)
batching.defvectorized(_undefined_p)
