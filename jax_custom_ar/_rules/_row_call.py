"""The primitives of calls with a row program.

They have no derivative. Each is bound behind a `stand_in`, which has that of the caller's function.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_custom_ar._base import _compat
from jax_custom_ar._call import _source
from jax_custom_ar._call._arguments import Arrays, pick
from jax_custom_ar._call._row_call import LOCAL_NAME, NAMES, RowCall
from jax_custom_ar._call._rows import all_shares, as_varying, typed
from jax_custom_ar._planner._route import Place, Plan, route
from jax_custom_ar._rules import _automatic, _in_steps, _lowering, _primitives
from jax_custom_ar._rules._dispatch import mixes_axes
from jax_custom_ar._rules._transposes import varying

_PRIMITIVES = {name: Primitive(name) for name in (*NAMES.values(), LOCAL_NAME)}


def bind(call: RowCall, operands: Arrays) -> Arrays:
    call, operands = call.of(operands), dict(operands)
    if mixes_axes(call):
        return _separately(call, route(call.request(operands), Place(mixed_axes=True)), operands)
    types = call.one_rank(operands)
    for name in call.program.inputs:
        own, rows = operands[name].shape, call.rows_read(types, name)
        operands[name] = jnp.broadcast_to(operands[name], (*own[: -len(rows) - 1], *rows, own[-1]))
    results = _PRIMITIVES[call.name].bind(*(operands[name] for name in call.operands), call=call)
    return dict(zip(call.results, results, strict=True))


def _separately(call: RowCall, plan: Plan, operands: Arrays) -> Arrays:
    """The source, the exchange and the program as steps of their own."""
    if call.ranks.stacked is not None:
        return _in_steps.over_stacked_ranks(
            call, lambda each, own: _separately(each, plan, own), operands
        )
    plain = plan.route == "plain_jax"
    locally = RowCall.compute if plain else bind
    local = call.replace(collective=None, program=call.program.gathering(frozenset()))
    if call.sums:
        x = operands["x"]
        if call.source != _source.PLAIN:
            alone = call.sum_alone().replace(source=call.source, collective=None)
            terms = pick(operands, *_source.OPERANDS)
            x = (alone.compute(terms) if plain else _primitives.bind(alone, terms))["sum"]
        operands = pick(operands, *call.program.inputs) | {"x": _in_steps.summed(call, plan, x)}
        local = local.replace(source=_source.PLAIN)
    results = locally(local, operands)
    for name in call.gathered:
        whole = all_shares(results[name], call.axes, call.ranks.dimension)
        results[name] = whole if call.ranks.invariant else as_varying(whole, call.axes)
    return results


def _types(*avals: Any, call: RowCall) -> tuple[list[Any], set[Any]]:
    operands, ranks = dict(zip(call.operands, avals, strict=True)), call.ranks
    x, sources, results = operands["x"], call.program.sources(), []
    of_sum = frozenset().union(*map(varying, pick(operands, *_source.OPERANDS).values()))
    of_sum = of_sum if ranks.divides else of_sum.difference(call.axes)
    for name, result in call.result_types(call.one_rank(operands)).items():
        axes = of_sum.union(*(varying(operands[source]) for source in sources[name]))
        if name in call.gathered and ranks.invariant:
            axes = axes.difference(call.axes)
        elif ranks.divides:
            axes = axes.union(typed(call.axes))
        shape = result.shape if ranks.stacked is None else (ranks.world, *result.shape)
        alike = call.source == _source.PLAIN and len(shape) == x.ndim and name not in call.totals
        rows = x.sharding.spec.partitions[:-1] if alike else [None] * (len(shape) - 1)
        results.append(
            x.update(
                shape=shape,
                dtype=result.dtype,
                weak_type=False,
                sharding=x.sharding.update(spec=PartitionSpec(*rows, None)),
                manual_axis_type=x.manual_axis_type.update(varying=axes),
            )
        )
    return results, {_compat.NamedAxisEffect(axis) for axis in call.axes}


def _batch(
    axis: Any, args: Sequence[jax.Array], dims: Sequence[int | None], *, call: RowCall
) -> tuple[list[jax.Array], list[int | None]]:
    operands = dict(zip(call.operands, args, strict=True))
    pairs = zip(call.operands, dims, strict=True)
    batched = {name: jnp.moveaxis(operands[name], dim, 0) for name, dim in pairs if dim is not None}
    stacked = call.ranks.stacked
    place: int | None = 0
    if axis.name in call.axes:
        results = bind(call.across(axes=(), stacked=tuple(batched)), operands | batched)
        if call.ranks.stands_in and batched.keys() <= {"x"}:
            results, place = {name: copies[0] for name, copies in results.items()}, None
    elif not batched:
        results, place = bind(call, operands), None
    elif call.source == _source.PLAIN and not call.totals:  # The batch is more rows.
        for name, array in operands.items():
            rows = batched.get(name, array[None])
            rows = jnp.broadcast_to(rows, (axis.size, *rows.shape[1:])) if name == "x" else rows
            operands[name] = jnp.swapaxes(rows, 0, 1) if name in (stacked or ()) else rows
        if call.ranks.divides:
            call = call.across(dimension=call.ranks.dimension + 1)
        results, place = bind(call, operands), int(stacked is not None)
    else:
        results = lax.map(lambda one: bind(call, operands | one), batched)
    return [results[name] for name in call.results], [place] * len(results)


def _ties(call: RowCall, operands: dict[str, Any]) -> tuple[list[list[Hashable]], range]:
    """As `_automatic.tied`. An input shares the rows that it has."""
    ties, rows = _automatic.tied(call, operands)
    for place, (name, aval) in enumerate(operands.items()):
        if name in call.program.inputs:
            ties[place] = [d if d in rows and n > 1 else None for d, n in enumerate(aval.shape)]
    return ties, rows


def _lower(gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call: RowCall) -> Sequence[Any]:
    target = _lowering.target_of(ctx, gpu)
    operands = call.one_rank(dict(zip(call.operands, ctx.avals_in, strict=True)))
    place, plan = _lowering.planned(target, call, operands)
    if plan.route == "kernel" and target.awaits_partitioner(call):
        return _automatic.on_rows(ctx, args, call, target, place, bind, *_ties(call, operands))
    if plan.route == "kernel":
        return _lowering.launch(ctx, args, call, plan, target)
    return _lowering.in_steps(ctx, args, call, target, lambda own: _separately(call, plan, own))


for _primitive in _PRIMITIVES.values():
    _primitive.multiple_results = True
    _primitive.def_effectful_abstract_eval(_types)
    _compat.fancy_primitive_batchers[_primitive] = _batch
    _compat.compile_when_eager(_primitive)
    _lowering.define(_primitive, _lower)
