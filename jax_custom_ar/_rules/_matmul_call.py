"""The primitive of a call with its matmuls. Off the kernels it is those steps, one by one."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._call import _epilogue
from jax_custom_ar._call._arguments import Arrays, pick
from jax_custom_ar._call._matmul_call import MatmulCall, matmul
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner._route import Plan
from jax_custom_ar._rules import _composite, _custom_call, _lowering, _programs, _sharding
from jax_custom_ar._rules._dispatch import dispatch, mixes_axes
from jax_custom_ar._rules._in_steps import over_stacked_ranks
from jax_custom_ar._rules._transposes import fan_out, varying


def bind(call: MatmulCall, operands: Arrays) -> Arrays:
    call = call.of(operands)
    call.inner.result_types(call.inner_types(call.one_rank(operands)))
    apply = _matmul_call_p.bind
    if mixes_axes(call) or _sharding.mesh_of(operands).explicit_axes:
        apply = _in_steps
    return dict(zip(call.results, apply(*operands.values(), call=call), strict=True))


def _on_one_rank(call: MatmulCall, operands: Arrays) -> Arrays:
    x = matmul(operands["a"], operands["w"], call.w_transposed)
    results = {"residual": x} | dispatch(call.inner, {"x": x} | pick(operands, *_epilogue.OPERANDS))
    weights, norm = pick(operands, *call.next_results), results.get("norm", x)
    if call.axes and weights and all({*call.axes} <= varying(w) for w in weights.values()):
        norm = fan_out(call.inner, norm)
    following = {
        call.next_results[n]: matmul(norm, w, call.next_transposed) for n, w in weights.items()
    }
    return pick(results | following, *call.results)


def _in_steps(*arrays: jax.Array, call: MatmulCall) -> list[jax.Array]:
    operands = dict(zip(call.operands, arrays, strict=True))
    if call.ranks.stacked is None:
        return [*_on_one_rank(call, operands).values()]
    results = over_stacked_ranks(call, _on_one_rank, operands)
    return [results[name][0] if name in call.single() else results[name] for name in call.results]


def _types(*avals: Any, call: MatmulCall) -> tuple[list[Any], set[Any]]:
    traced = jax.make_jaxpr(functools.partial(_in_steps, call=call))(*avals)
    return traced.out_avals, {_compat.NamedAxisEffect(axis) for axis in call.axes}


def _batch(
    axis: Any, args: Sequence[jax.Array], dims: Sequence[int | None], *, call: MatmulCall
) -> Any:
    if axis.name not in call.axes:
        return _batch_of_calls(axis, args, dims, call=call)
    operands = dict(zip(call.operands, args, strict=True))
    pairs = zip(call.operands, dims, strict=True)
    batched = {n: jnp.moveaxis(operands[n], dim, 0) for n, dim in pairs if dim is not None}
    call = call.across(axes=(), stacked=tuple(batched))
    results = bind(call, operands | batched)
    return [*results.values()], [None if name in call.single() else 0 for name in results]


def _lower_prefetching(
    ctx: mlir.LoweringRuleContext, args: Sequence[Any], call: MatmulCall, plan: Plan, target: Target
) -> Sequence[Any]:
    """XLA's matmuls, around a call that has the next weight as one more operand."""
    avals = dict(zip(call.operands, ctx.avals_in, strict=True))
    values = dict(zip(call.operands, args, strict=True))
    stacked = {*(call.ranks.stacked or ())}

    def multiply(rows: str, weight: str, result: str, transposed: bool) -> None:
        """As `_in_steps` does, so that XLA rounds alike."""
        axes = [0 if name in stacked else None for name in (rows, weight)]

        def work(a: jax.Array, w: jax.Array) -> jax.Array:
            one = functools.partial(matmul, transposed=transposed)
            if axes == [None, None]:
                return one(a, w)
            each = jax.vmap(one, axes)(a, w)
            return each[0] if result in call.single() else each

        operands = avals[rows], avals[weight]
        (avals[result],) = jax.make_jaxpr(work)(*operands).out_avals
        own = ctx.replace(avals_in=operands, avals_out=[avals[result]])
        (values[result],) = mlir.lower_fun(work, False)(own, values[rows], values[weight])

    multiply("a", "w", "x", call.w_transposed)
    first = next(iter(call.next_results))
    avals["prefetch"], values["prefetch"] = avals[first], values[first]
    inner = call.inner.replace(operands=(*call.inner.operands, "prefetch"))
    if call.ranks.stacked is not None:
        stacked |= {"norm", *({"x"} - {*call.single()}), *["prefetch"] * (first in stacked)}
        inner = inner.across(stacked=tuple(name for name in inner.operands if name in stacked))
    types = ctx.avals_out[: len(inner.results)]
    own = ctx.replace(avals_in=[avals[name] for name in inner.operands], avals_out=types)
    results = _lowering.launch(own, [values[n] for n in inner.operands], inner, plan, target)
    at = inner.results.index("norm")
    avals["norm"], values["norm"] = types[at], results[at]
    for weight, result in call.next_results.items():
        multiply("norm", weight, result, call.next_transposed)
    return [*results, *(values[result] for result in call.next_results.values())]


def _lower(gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call: MatmulCall) -> Sequence[Any]:
    target = _lowering.target_of(ctx, gpu)
    operands = call.one_rank(dict(zip(call.operands, ctx.avals_in, strict=True)))
    plan = target.plan(call, operands)
    if not plan.matmuls_inside and target.prefetches(call, operands, plan):
        # XLA's matmul reads through a slice or a cast, but for an operand of ours it makes a copy.
        weight: Any = ctx.avals_in[call.operands.index(next(iter(call.next_results)))]
        devices = target.mesh.size if target.mesh else target.devices
        if not _programs.current().may_compute(weight.size, devices):
            return _lower_prefetching(ctx, args, call, plan, target)
    if not plan.matmuls_inside:
        steps = functools.partial(_in_steps, call=call)
        return mlir.lower_fun(steps, multiple_results=True)(ctx, *args)
    group, inner = _lowering.group_of(call, target), call.inner_types(operands)
    attributes = _custom_call.attributes_of(call.inner, inner, plan, group) | call.attributes()
    attributes["call"] = f"{1 + len(call.next_results)} matmuls and {attributes['call']}"
    x = inner["x"]
    copies = () if call.ranks.stacked is None or "x" in call.single() else (call.ranks.world,)
    own = {"x": jax.core.ShapedArray((*copies, *x.shape), x.dtype)}
    scratch = call.scratch(x.size // x.shape[-1], x.shape[-1])
    return _custom_call.custom_call(ctx, args, call, group, attributes, scratch, own)


_matmul_call_p = _composite.primitive("matmul_and_norm", _in_steps)
_matmul_call_p.def_effectful_abstract_eval(_types)
_batch_of_calls = _compat.fancy_primitive_batchers[_matmul_call_p]
_compat.fancy_primitive_batchers[_matmul_call_p] = _batch
_compat.compile_when_eager(_matmul_call_p)
_lowering.define(_matmul_call_p, _lower)
