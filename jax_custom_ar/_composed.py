"""A collective call as separate steps: the source, one of XLA's collectives, the epilogue."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar import _reference
from jax_custom_ar._primitives import bind
from jax_custom_ar._quant import swizzle
from jax_custom_ar._rows import gather_ranks, join_rows, split_rows
from jax_custom_ar._spec import SOURCE_OPERANDS, Arrays, Spec

Reduce = Callable[[Spec, jax.Array], jax.Array]
Islands = Sequence[Sequence[int]]


def psum(spec: Spec, x: jax.Array) -> jax.Array:
    return lax.psum(x, spec.axes)


def ordered_sum(spec: Spec, x: jax.Array) -> jax.Array:
    return _reference.rounded(_reference.ordered_sum(gather_ranks(x, spec.axes)), x.dtype)


def fp8_wire_sum(spec: Spec, x: jax.Array, islands: Islands = ()) -> jax.Array:
    """The arithmetic of `fp8_wire`: every value that crosses a link is quantised first."""
    wire = _reference.through_fp8_wire
    has_rows = spec.norm or spec.source != "plain"
    parts = gather_ranks(wire(x if has_rows else x.ravel()), spec.axes)
    if islands:
        sums = [_reference.ordered_sum(parts[jnp.array(island)]) for island in islands]
        parts = wire(jnp.stack(sums))
    total = _reference.ordered_sum(parts)
    total = total if spec.shard_residual else wire(total)
    return _reference.rounded(total.reshape(x.shape), x.dtype)


def flat_kernel_sum(spec: Spec, x: jax.Array) -> jax.Array:
    """Our own all-reduce with no regard for rows, for those that are wider than the workspace."""
    flat = Spec(
        axes=spec.axes,
        world=spec.world,
        strategy=spec.strategy,
        default_strategy=spec.default_strategy,
    )
    return bind(flat, {"x": x})["sum"]


def default_reduce(spec: Spec, islands: Islands = ()) -> Reduce:
    """The arithmetic of the call's strategy, where no kernel of ours can do the exchange."""
    named = spec.default_strategy if spec.strategy == "auto" else spec.strategy
    if named == "xla":
        return psum
    if spec.strategy == "fp8_wire" and spec.world > 1:
        return lambda spec, x: fp8_wire_sum(spec, x, () if spec.shard_residual else islands)
    return ordered_sum


def run(spec: Spec, operands: Arrays, reduce: Reduce) -> Arrays:
    """Computes the call with `reduce` as its exchange. The local steps are still primitives."""
    x = operands["x"]
    if spec.source != "plain":
        parts = {name: a for name, a in operands.items() if name in SOURCE_OPERANDS}
        x = bind(Spec(source=spec.source, plain_jax=spec.plain_jax), parts)["sum"]
    total = reduce(spec, x)
    if not spec.norm:
        return {"sum": total}

    epilogue = spec.replace(source="plain", axes=(), world=1, shard_residual=False)
    rest = {name: a for name, a in operands.items() if name not in SOURCE_OPERANDS}
    if not spec.shard_residual:
        return {"residual": total} | bind(epilogue, rest | {"x": total})

    if spec.quant:
        epilogue = epilogue.replace(quant=spec.quant.linear())
    own = split_rows(total, spec.axes)
    results = {"residual": own} | bind(epilogue, rest | {"x": own})
    rows = math.prod(x.shape[:-1])
    real = split_rows(jnp.ones((rows, 1), bool), spec.axes)
    kept = jnp.where(real, results.pop("residual"), 0)
    for name, shard in results.items():
        results[name] = join_rows(shard, spec.axes, rows).reshape(*x.shape[:-1], shard.shape[-1])
    if spec.quant and spec.quant.swizzled:
        results["scales"] = swizzle(results["scales"])
    return results | {"residual": kept}


def run_stacked(spec: Spec, operands: Arrays, reduce: Reduce) -> Arrays:
    """`run` for ranks that are a leading dimension."""
    axis = object()
    each = spec.replace(stacked=None, axes=(axis,))
    dims = {name: 0 if name in (spec.stacked or ()) else None for name in operands}
    return jax.vmap(
        lambda own: run(each, own, reduce), in_axes=(dims,), axis_name=axis, axis_size=spec.world
    )(operands)
