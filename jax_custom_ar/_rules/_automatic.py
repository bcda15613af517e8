"""A call beside automatic mesh axes: each device runs the kernel on the rows that XLA gives it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_custom_ar._call._arguments import Arrays
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._scale_layouts import laid_out
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner._route import Place
from jax_custom_ar._rules import _partitioner
from jax_custom_ar._rules._primitives import bind
from jax_custom_ar._rules._sharding import Layout


def _row_dimensions(call: Call, operands: dict[str, Any]) -> tuple[dict[str, range], range]:
    """The dimensions that devices may share out: each operand's, and every result's."""
    if call.ranks.shard_residual:
        return {}, range(0)  # A rank's share is defined on all of the rows.
    if call.ranks.divides:
        before = range(call.ranks.dimension)
        return {"x": before, "residual": before}, before
    if not call.keeps_rows:
        return {"x": range(operands["x"].ndim)}, range(operands["x"].ndim)
    rows = range(len(call.source.shape(operands)) - 1)
    return call.source.row_dimensions(operands) | {"residual": rows}, rows


def _ties(aval: Any, dims: range) -> list[Hashable]:
    return [dims.index(d) if d in dims else None for d in range(aval.ndim)]


def tied(call: Call, operands: dict[str, Any]) -> tuple[list[list[Hashable]], range]:
    """For each dimension of each operand the results' one that it is, if any, and all of those."""
    own, rows = _row_dimensions(call, operands)
    return [_ties(aval, own.get(name, range(0))) for name, aval in operands.items()], rows


def lower(
    ctx: mlir.LoweringRuleContext, args: Sequence[Any], call: Call, target: Target, place: Place
) -> Any:
    if (fmt := call.quant) and fmt.tiled:
        # Tiles interleave the rows of all devices, so they are laid out afterwards.
        linear = call.quantised(fmt.linear())

        def then_tiles(*arrays: jax.Array) -> list[jax.Array]:
            results = bind(linear, dict(zip(call.operands, arrays, strict=True)))
            return [laid_out(fmt.layout, a) if n == "scales" else a for n, a in results.items()]

        return mlir.lower_fun(then_tiles, multiple_results=True)(ctx, *args)

    ties = tied(call, dict(zip(call.operands, ctx.avals_in, strict=True)))
    return on_rows(ctx, args, call, target, place, bind, *ties)


def on_rows(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    call: Call,
    target: Target,
    place: Place,
    bind: Callable[[Any, Arrays], Arrays],
    operand_ties: list[list[Hashable]],
    rows: range,
) -> Any:
    """Each device binds the call anew, on the `rows` of the results that XLA gives it."""
    result_ties = [_ties(aval, rows) for aval in ctx.avals_out]

    def on_blocks(*blocks: jax.Array) -> list[jax.Array]:
        return [*bind(call, dict(zip(call.operands, blocks, strict=True))).values()]

    def choose(_: Any, results: list[Layout | None]) -> _partitioner.Blocks:
        split = dict[Hashable, Any](zip(rows, results[0] or (), strict=False))

        def layouts(side: list[list[Hashable]]) -> list[Layout]:
            return [tuple(split.get(tie, ()) for tie in array) for array in side]

        return _partitioner.Blocks(on_blocks, layouts(operand_ties), layouts(result_ties))

    both = operand_ties, result_ties
    return _partitioner.emit(ctx, args, target, both, choose, (call, both, place))
