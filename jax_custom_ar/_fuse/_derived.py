"""A primitive for the programs that differentiation makes of a fused function.

It holds the model's own operations, so derivatives, checkpoints and their policies are exactly what
they are without `fuse`. Each program that comes out, forward or backward, is fused when it runs.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._ir._program import DERIVED, equations, variables
from jax_custom_ar._rules._stand_in import evaluate

# Gives the results of a function of no arguments, fused.
Fuser = Callable[[Callable[[], Sequence[Any]]], Sequence[Any]]


def fused_later(fuser: Fuser, function: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
    """Refs and hijax types can only cross JAX's own calls, so a program with such stays unfused."""
    jaxpr = jax.make_jaxpr(function)(*args)
    read = (var for outer in jaxpr.eqns for eqn in equations(outer) for var in eqn.invars)
    if jaxpr.jaxpr.is_high or not all(isinstance(var.aval, jax.core.ShapedArray) for var in read):
        return evaluate(jaxpr, *args)
    return _bind(fuser, jaxpr, *args)


def _bind(fuser: Fuser, jaxpr: Any, *args: Any) -> list[Any]:
    """Arguments that are only passed on, and second copies, stay outside: they would be saved."""
    values, results = dict(zip(jaxpr.jaxpr.invars, args, strict=True)), jaxpr.jaxpr.outvars
    made = [var for var in dict.fromkeys(variables(results)) if var not in values]
    if made or jaxpr.effects:
        untyped = all(jax.typeof(arg).sharding.mesh.empty for arg in args)
        primitive = _untyped_p if untyped and jax.device_count() > 1 else _typed_p
        found = primitive.bind(*args, call_jaxpr=_compat.with_results(jaxpr, made), fuser=fuser)
        values |= zip(made, found, strict=True)
    return [values[var] if isinstance(var, core.Var) else var.val for var in results]


def _run(*args: Any, call_jaxpr: Any, fuser: Fuser) -> Sequence[Any]:
    return fuser(partial(evaluate, call_jaxpr, *args))


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    return mlir.lower_fun(partial(_run, **params), multiple_results=True)(ctx, *args)


def _jvp(primals: Any, tangents: Any, *, call_jaxpr: Any, fuser: Fuser) -> Any:
    moves = [not isinstance(t, ad.Zero) and jax.typeof(t).dtype != jax.float0 for t in tangents]
    jaxpr, moved = _compat.jvp_jaxpr(call_jaxpr, moves, False)
    found = _bind(fuser, jaxpr, *primals, *itertools.compress(tangents, moves))
    results, rest = found[: len(moved)], iter(found[len(moved) :])
    return results, [
        next(rest) if own else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, own in zip(results, moved, strict=True)
    ]


def _split(primitive: Any, trace: Any, *tracers: Any, call_jaxpr: Any, fuser: Fuser) -> list[Any]:
    """Runs what is known now, and leaves the rest to a second such call."""
    later = [not tracer.is_known() for tracer in tracers]
    first, second, unknown, saved = _compat.split_jaxpr(call_jaxpr, later, False)
    known = _bind(fuser, first, *(t.pval.get_known() for t in tracers if t.is_known()))
    count = len(known) - len(saved)
    waiting = [*map(trace.new_instantiated_const, known[count:])]
    waiting += [tracer for tracer in tracers if not tracer.is_known()]
    rest = trace.default_process_primitive(
        primitive, waiting, {"call_jaxpr": second, "fuser": fuser}
    )
    sides = iter(known), iter(rest)
    return [next(sides[own]) for own in unknown]


def _transpose(cotangents: Any, *args: Any, call_jaxpr: Any, fuser: Fuser) -> list[Any]:
    def is_symbolic(x: Any) -> bool:
        return ad.is_undefined_primal(x) or isinstance(x, ad.Zero)

    both = [*args, *cotangents]
    arrays = {i: x for i, x in enumerate(both) if not is_symbolic(x)}
    found: list[Any] = []

    def backward(*given: Any) -> list[Any]:
        own = [*(dict(enumerate(both)) | dict(zip(arrays, given, strict=True))).values()]
        every = _compat.transpose_jaxpr(call_jaxpr, own[: len(args)], own[len(args) :])
        found[:] = (x is not None and not is_symbolic(x) for x in every)
        return [x for x, exists in zip(every, found, strict=True) if exists]

    results = iter(fused_later(fuser, backward, *arrays.values()))
    return [next(results) if exists else None for exists in found]


def _batch(axis: Any, args: Any, dims: Any, *, call_jaxpr: Any, fuser: Fuser) -> Any:
    with _compat.with_axis(axis):
        jaxpr, found = _compat.batch_jaxpr(call_jaxpr, axis, dims)
    return _bind(fuser, jaxpr, *args), found


def _primitive(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    _compat.like_a_call(primitive, partial(_split, primitive))
    primitive.def_impl(_run)
    mlir.register_lowering(primitive, _lower)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    _compat.fancy_primitive_batchers[primitive] = _batch
    _compat.checkify_as(primitive, lambda params: params["call_jaxpr"])
    return primitive


# As in `_asking`, where types name no mesh.
_typed_p, _untyped_p = map(_primitive, DERIVED)
_compat.lowering_needs_devices(_untyped_p)
