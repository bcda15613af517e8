"""`vmap`: its axis is either the ranks themselves, or a batch of independent calls."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar import _compat
from jax_custom_ar._primitives import PRIMITIVES, bind
from jax_custom_ar._spec import Arrays, Spec

_ROW_OPERANDS = {"x", "residual"}


def _folds_into_rows(spec: Spec, batched: Arrays) -> bool:
    """Whether the batch can be more rows of one call."""
    layout_counts_rows = spec.shard_residual or (spec.quant is not None and spec.quant.swizzled)
    return spec.source == "plain" and batched.keys() <= _ROW_OPERANDS and not layout_counts_rows


def _fold(spec: Spec, operands: Arrays, batched: Arrays, size: int) -> Arrays:
    folded = dict(operands)
    for name in _ROW_OPERANDS.intersection(operands):
        rows = batched[name] if name in batched else lax.broadcast(operands[name], (size,))
        folded[name] = jnp.swapaxes(rows, 0, 1) if name in (spec.stacked or ()) else rows
    return bind(spec, folded)


def _batch(
    axis: Any, args: Sequence[jax.Array], dims: Sequence[int | None], *, spec: Spec
) -> tuple[list[jax.Array], list[int | None]]:
    operands = dict(zip(spec.operands, args, strict=True))
    batched = {
        name: jnp.moveaxis(operands[name], dim, 0)
        for name, dim in zip(spec.operands, dims, strict=True)
        if dim is not None
    }
    out_dim: int | None = 0
    if axis.name in spec.axes:
        results = bind(spec.replace(axes=(), stacked=tuple(batched)), operands | batched)
    elif not batched:
        results, out_dim = bind(spec, operands), None
    elif _folds_into_rows(spec, batched):
        results = _fold(spec, operands, batched, axis.size)
        out_dim = 0 if spec.stacked is None else 1
    else:
        results = lax.map(lambda one: bind(spec, operands | one), batched)
    return [results[name] for name in spec.results], [out_dim] * len(results)


for _primitive in PRIMITIVES.values():
    _compat.fancy_primitive_batchers[_primitive] = _batch
