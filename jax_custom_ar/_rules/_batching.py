"""`vmap`: its axis is either the ranks themselves, or a batch of independent calls."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar._base import _compat
from jax_custom_ar._call._arguments import Arrays
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._source import PLAIN
from jax_custom_ar._rules._primitives import PRIMITIVES, bind

_ROW_OPERANDS = {"x", "residual"}


def _folds_into_rows(call: Call, batched: Arrays) -> bool:
    """Whether the batch can be more rows of one call."""
    layout_counts_rows = call.ranks.shard_residual or (call.quant is not None and call.quant.tiled)
    return call.source == PLAIN and batched.keys() <= _ROW_OPERANDS and not layout_counts_rows


def _fold(call: Call, operands: Arrays, batched: Arrays, size: int) -> Arrays:
    folded = dict(operands)
    for name in _ROW_OPERANDS.intersection(operands):
        rows = batched[name] if name in batched else lax.broadcast(operands[name], (size,))
        folded[name] = jnp.swapaxes(rows, 0, 1) if name in (call.ranks.stacked or ()) else rows
    if call.ranks.divides:
        call = call.across(dimension=call.ranks.dimension + 1)
    return bind(call, folded)


def _batch(
    axis: Any, args: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int | None]]:
    operands = dict(zip(call.operands, args, strict=True))
    batched = {
        name: jnp.moveaxis(operands[name], dim, 0)
        for name, dim in zip(call.operands, dims, strict=True)
        if dim is not None
    }
    out_dim: int | None = 0
    if axis.name in call.axes:
        results = bind(call.across(axes=(), stacked=tuple(batched)), operands | batched)
        if call.ranks.stands_in and batched.keys() <= {"x"}:
            results, out_dim = {name: copies[0] for name, copies in results.items()}, None
    elif not batched:
        results, out_dim = bind(call, operands), None
    elif _folds_into_rows(call, batched):
        results = _fold(call, operands, batched, axis.size)
        out_dim = 0 if call.ranks.stacked is None else 1
    else:
        results = lax.map(lambda one: bind(call, operands | one), batched)
    return [results[name] for name in call.results], [out_dim] * len(results)


for _primitive in PRIMITIVES.values():
    _compat.fancy_primitive_batchers[_primitive] = _batch
