"""The primitives of calls on several arrays. Off their kernels they are plain all-reduces."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._call import _norm
from jax_custom_ar._call._arguments import Arrays, pick
from jax_custom_ar._call._leaves import Leaves
from jax_custom_ar._call._rounding import quotient, rounded, settled, tree_sum
from jax_custom_ar._rules import _custom_call, _lowering
from jax_custom_ar._rules._dispatch import dispatch, mixes_axes
from jax_custom_ar._rules._in_steps import over_stacked_ranks
from jax_custom_ar._rules._transposes import fan_out, retype, varying

_F32 = jnp.float32
_PRIMITIVES = {name: Primitive(name) for name in ("all_reduce_leaves", "sharded_rms_norm")}
# Those with `leaves` in ffi/host/exchanges.cc.
_EXCHANGES = ("one_shot", "two_shot")


def bind(call: Leaves, operands: Arrays) -> Arrays:
    call = call.of(operands)
    if mixes_axes(call):
        return _in_steps(call, operands)
    results = _PRIMITIVES[call.name].bind(*operands.values(), call=call)
    return dict(zip(call.results, results, strict=True))


def _weight(name: str) -> str:
    return name.replace("x", "weight")


def _norms(call: Leaves, operands: Arrays, exact: bool) -> list[jax.Array]:
    """With bits that ignore the batch, or else in a form that suits derivatives."""
    assert call.epilogue is not None
    options, dtype, plain = call.epilogue, operands["x0"].dtype, call.one_leaf()
    wide = [operands[name].astype(_F32) for name in call.inputs]
    own = [tree_sum(settled(v * v)) if exact else jnp.sum(v * v, -1) for v in wide]
    totals = fan_out(plain, dispatch(plain, {"x": jnp.stack([s.ravel() for s in own])})["sum"])
    results = []
    for name, v, total in zip(call.inputs, wide, totals, strict=True):
        total, columns = total.reshape(*v.shape[:-1], 1), v.shape[-1] * call.ranks.world
        weight = operands.get(_weight(name))
        if exact:
            square = quotient(total, 1.0 * columns) + _F32(options.eps)
            results.append(rounded(_norm.normalised(options, v, square, weight, dtype), dtype))
            continue
        y = v * lax.rsqrt(total / columns + options.eps)
        if weight is not None:
            y *= options.weight_offset + lax.broadcast_to_rank(weight.astype(_F32), y.ndim)
        results.append(y.astype(dtype))
    return results


def _in_steps(call: Leaves, operands: Arrays, exact: bool = True) -> Arrays:
    if call.ranks.stacked is not None:
        return over_stacked_ranks(call, lambda each, own: _in_steps(each, own, exact), operands)
    if call.epilogue:
        results = _norms(call, operands, exact)
    else:
        results = [dispatch(call.one_leaf(), {"x": operands[n]})["sum"] for n in call.inputs]
    return dict(zip(call.results, results, strict=True))


def _types(*avals: Any, call: Leaves) -> tuple[list[Any], set[Any]]:
    operands, results = dict(zip(call.operands, avals, strict=True)), []
    for name in call.inputs:
        x, reads = operands[name], operands.values() if call.epilogue else ()
        axes = (varying(x) - {*call.axes}).union(*map(varying, reads))
        kind = x.manual_axis_type.update(varying=axes)
        results.append(x.update(weak_type=x.weak_type and not call.epilogue, manual_axis_type=kind))
    return results, {_compat.NamedAxisEffect(axis) for axis in call.axes}


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Leaves) -> tuple[list, list]:
    operands = dict(zip(call.operands, map(jnp.asarray, primals), strict=True))
    pairs = zip(call.operands, tangents, strict=True)
    moved = {name: jnp.asarray(t) for name, t in pairs if not isinstance(t, ad.Zero)}
    results = bind(call, operands)
    if call.epilogue:
        at = pick(operands, *moved)
        _, found = jax.jvp(lambda m: _in_steps(call, operands | m, exact=False), (at,), (moved,))
    else:
        found = _in_steps(call.of(moved), moved)
    return [*results.values()], [
        retype(found[name], a) if name in found else ad.Zero(jax.typeof(a).to_tangent_aval())
        for name, a in results.items()
    ]


def _batch(
    axis: Any, args: Sequence[jax.Array], dims: Sequence[int | None], *, call: Leaves
) -> tuple[list[jax.Array], list[int | None]]:
    operands = dict(zip(call.operands, args, strict=True))
    pairs = zip(call.operands, dims, strict=True)
    batched = {name: dim for name, dim in pairs if dim is not None}

    def along(place: int, names: Sequence[str]) -> Arrays:
        def moved(name: str, a: jax.Array) -> jax.Array:
            if name in batched:
                return jnp.moveaxis(a, batched[name], place)
            return jnp.moveaxis(lax.broadcast(a, (axis.size,)), 0, place)

        return {name: moved(name, operands[name]) for name in names}

    place = 0 if call.ranks.stacked is None else 1
    if axis.name in call.axes:
        results = bind(call.across(axes=(), stacked=call.operands), along(0, call.operands))
        return [*results.values()], [0] * len(results)
    if not batched.keys() <= {*call.inputs}:
        results = lax.map(lambda one: bind(call, operands | one), along(0, [*batched]))
        return [results[name] for name in call.results], [0] * len(results)
    folded = call.inputs if call.epilogue and batched else [*batched]
    results = bind(call, operands | along(place, folded))
    return [*results.values()], [place if name in folded else None for name in call.inputs]


def _lower(gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call: Leaves) -> Sequence[Any]:
    target = _lowering.target_of(ctx, gpu)
    operands = call.one_rank(dict(zip(call.operands, ctx.avals_in, strict=True)))
    plan = target.plan(call, operands)
    placed = plan.route == "kernel" and not target.awaits_partitioner(call)
    sizes = (a.shape[-1] if call.epilogue else a.size for a in operands.values())
    if placed and plan.exchange in _EXCHANGES and max(sizes) <= _custom_call.MAX_COLUMNS:
        attributes = call.attributes(operands, plan.exchange)
        group = _lowering.group_of(call, target)
        return _custom_call.custom_call(ctx, args, call, group, attributes)

    def in_steps(*arrays: jax.Array) -> list[jax.Array]:
        results = _in_steps(call, dict(zip(call.operands, arrays, strict=True)))
        return [results[name] for name in call.results]

    return mlir.lower_fun(in_steps, multiple_results=True)(ctx, *args)


for _primitive in _PRIMITIVES.values():
    _primitive.multiple_results = True
    _primitive.def_effectful_abstract_eval(_types)
    ad.primitive_jvps[_primitive] = _jvp
    _compat.fancy_primitive_batchers[_primitive] = _batch
    _compat.compile_when_eager(_primitive)
    _lowering.define(_primitive, _lower)
