"""A collective call as separate steps: the source, a sum over ranks, and the epilogue."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar._call import _epilogue, _source
from jax_custom_ar._call._arguments import Arrays, pick
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._quantize import through_fp8_wire
from jax_custom_ar._call._rounding import ordered_sum, rounded
from jax_custom_ar._call._rows import (
    all_shares,
    as_varying,
    gather_ranks,
    own_share,
    padded_rows,
    split_rows,
)
from jax_custom_ar._call._scale_layouts import laid_out
from jax_custom_ar._planner import _exchanges
from jax_custom_ar._planner._route import Plan
from jax_custom_ar._rules._primitives import bind


def _fp8_wire_sum(call: Call, plan: Plan, x: jax.Array) -> jax.Array:
    """Every value that crosses a link is quantised first."""
    parts = gather_ranks(through_fp8_wire(x if call.keeps_rows else x.ravel()), call.axes)
    if plan.islands:
        sums = [ordered_sum(parts[jnp.array(island)]) for island in plan.islands]
        parts = through_fp8_wire(jnp.stack(sums))
    total = ordered_sum(parts)
    total = total if call.ranks.shard_residual else through_fp8_wire(total)
    return rounded(total.reshape(x.shape), x.dtype)


def _by_xla(plan: Plan, add: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Among its own operations XLA may skip the rounding of the parts and of their sum."""
    if plan.route != "plain_jax":
        return add(x)
    return rounded(add(rounded(x.astype(jnp.float32), x.dtype)).astype(jnp.float32), x.dtype)


def summed(call: Call, plan: Plan, x: jax.Array) -> jax.Array:
    """What the epilogue reads."""
    exchange = _exchanges.by_id(plan.exchange)
    if call.ranks.divides:
        dimension, manual = call.ranks.dimension, jax.sharding.get_abstract_mesh().manual_axes
        if exchange is _exchanges.PSUM and set(call.axes).issubset(manual):
            scatter = partial(lax.psum_scatter, scatter_dimension=dimension, tiled=True)
            return _by_xla(plan, lambda part: scatter(part, call.axes), as_varying(x, call.axes))
        total = summed(call.across(halves="both", rejoins=False, dimension=0), plan, x)
        return own_share(total, call.axes, dimension)
    if plan.route == "flat_kernel":
        return bind(call.sum_alone(), {"x": x})["sum"]
    if exchange is _exchanges.PSUM:
        return _by_xla(plan, lambda part: lax.psum(part, call.axes), x)
    if exchange.bits == "lossy":
        return _fp8_wire_sum(call, plan, x)
    return rounded(ordered_sum(gather_ranks(x, call.axes)), x.dtype)


def _on_own_rows(call: Call, locally: Callable[..., Arrays], operands: Arrays) -> Arrays:
    """The epilogue with linear scales, which can be gathered by row."""
    local = call.replace(source=_source.PLAIN, collective=None)
    return locally(local.quantised(call.quant and call.quant.linear()), operands)


def _with_layout(call: Call, results: Arrays) -> Arrays:
    layout = call.quant.layout if call.quant else "linear"
    return {name: laid_out(layout, a) if name == "scales" else a for name, a in results.items()}


def _all_gather(call: Call, locally: Callable[..., Arrays], operands: Arrays) -> Arrays:
    results = _on_own_rows(call, locally, operands) if call.epilogue else {"sum": operands["x"]}
    for name in (name for name in results if name != "residual"):
        whole = all_shares(results[name], call.axes, call.ranks.dimension)
        results[name] = whole if call.ranks.invariant else as_varying(whole, call.axes)
    return _with_layout(call, results)


def run(call: Call, plan: Plan, operands: Arrays) -> Arrays:
    """Computes the call by any route but "kernel"."""
    if call.ranks.stacked is not None:
        return over_stacked_ranks(call, lambda each, own: run(each, plan, own), operands)
    locally = Call.compute if plan.route == "plain_jax" else bind
    local = call.replace(collective=None)
    if not call.collective:
        return locally(local, operands)
    if not call.sums:
        return _all_gather(call, locally, operands)
    x = operands["x"]
    if call.source != _source.PLAIN:
        x = locally(local.replace(epilogue=None), pick(operands, *_source.OPERANDS))["sum"]
    if not call.epilogue:
        return {"sum": summed(call, plan, x)}

    local, rest = local.replace(source=_source.PLAIN), pick(operands, *_epilogue.OPERANDS)
    if not call.ranks.shard_residual:
        total = summed(call, plan, x)
        if call.ranks.rejoins:
            return {"residual": total} | _all_gather(call, locally, rest | {"x": total})
        return {"residual": total} | locally(local, rest | {"x": total})

    if plan.exchange == _exchanges.PSUM.id:  # Each rank needs the sum of its own rows alone.
        own = summed(call.across(halves="scatter"), plan, padded_rows(x, call.ranks.world))
    else:
        own = split_rows(summed(call, plan, x), call.axes)
    results = {"residual": own} | _on_own_rows(call, locally, rest | {"x": own})
    rows = math.prod(x.shape[:-1])
    real = split_rows(jnp.ones((rows, 1), bool), call.axes)
    kept = jnp.where(real, results.pop("residual"), 0)
    for name, shard in results.items():
        results[name] = all_shares(shard, call.axes)[:rows].reshape(*x.shape[:-1], shard.shape[-1])
    return _with_layout(call, results) | {"residual": kept}


def over_stacked_ranks(call: Call, function: Callable[..., Any], *arrays: Arrays) -> Any:
    """`function(call, *arrays)` as each rank sees it, for ranks that are a leading dimension."""
    axis, stacked = object(), call.ranks.stacked or ()
    each = call.across(stacked=None, axes=(axis,))
    dims = tuple({name: 0 if name in stacked else None for name in named} for named in arrays)
    return jax.vmap(
        lambda *own: function(each, *own), dims, axis_name=axis, axis_size=call.ranks.world
    )(*arrays)
