"""The custom call that stands for our kernel in a compiled program.

It names operands, options, the exchange and a logical group, and holds no pointer and no device id.
ffi/attributes.h reads it.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_custom_ar import _native
from jax_custom_ar._planning import has_rows
from jax_custom_ar._spec import Spec, Types, message_shape, one_rank

# A row that fits neither registers nor shared memory waits in a scratch result, which has a row for
# each block. The first figure is kSharedRowColumns in ffi/params.h.
_SHARED_ROW_COLUMNS = 24576
_SCRATCH_ROWS = 128
MAX_COLUMNS = 1 << 28


def _describe(spec: Spec, operands: Types, exchange: str) -> str:
    """The call in words, for error messages. Ranks also compare a hash of it."""
    shape = ",".join(map(str, message_shape(spec, operands)))
    quant = f", {spec.quant.kind}" if spec.quant else ""
    return f"{spec.name}({operands['x'].dtype}[{shape}]{quant}) by {exchange}"


def emit(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    spec: Spec,
    exchange: str = "none",
    group: str = "",
    second_island: Sequence[int] = (),
) -> Sequence[Any]:
    """Emits the custom call, and returns the values of `spec.results`."""
    operands = one_rank(spec, dict(zip(spec.operands, ctx.avals_in, strict=True)))
    shape = message_shape(spec, operands)
    size = math.prod(shape)
    if has_rows(spec) and shape[-1] > MAX_COLUMNS:
        raise ValueError(f"x has {shape[-1]} columns; on a GPU a row has at most {MAX_COLUMNS}")
    ranks = 1 if spec.stacked is None else spec.world
    names, avals_in, args = list(spec.operands), list(ctx.avals_in), list(args)
    results, avals_out = list(spec.results), list(ctx.avals_out)
    if group and spec.stacked is None:
        names.append("partition")
        avals_in.append(jax.core.ShapedArray((), np.uint32))
        args.append(stablehlo.partition_id())
    if spec.norm and shape[-1] > _SHARED_ROW_COLUMNS:
        rows = min(size // shape[-1], _SCRATCH_ROWS)
        results.append("scratch")
        avals_out.append(jax.core.ShapedArray((ranks, rows, -(-shape[-1] // 8) * 8), np.float32))
    aliases = {}
    if "residual" in names and (spec.stacked is None or "residual" in spec.stacked):
        aliases[names.index("residual")] = results.index("residual")

    rule = jax.ffi.ffi_lowering(_native.TARGET, operand_output_aliases=aliases)
    values = rule(
        ctx.replace(avals_in=avals_in, avals_out=avals_out),
        *args,
        version=np.int64(_native.ATTRIBUTE_VERSION),
        call=_describe(spec, operands, exchange),
        operands=" ".join(names),
        results=" ".join(results),
        stacked=" ".join(spec.stacked or ()),
        ranks=np.int64(ranks),
        elements=np.int64(size),
        columns=np.int64(shape[-1] if has_rows(spec) else 0),
        source=spec.source,
        exchange=exchange,
        group=group,
        world=np.int64(spec.world),
        second_island=np.int64(sum(1 << rank for rank in second_island)),
        eps=np.float32(spec.eps),
        weight_offset=np.float32(spec.weight_offset),
        round_before_weight=np.int64(spec.round_before_weight),
        shard_residual=np.int64(spec.shard_residual and spec.world > 1),
        quant=spec.quant.kind if spec.quant else "none",
        quant_block=np.int64(spec.quant.block_columns(shape[-1]) if spec.quant else 0),
        swizzled=np.int64(spec.quant is not None and spec.quant.swizzled),
    )
    return list(values)[: len(spec.results)]
