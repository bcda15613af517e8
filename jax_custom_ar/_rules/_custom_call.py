"""The custom call that stands for our kernel in a compiled program.

It names operands, options, the exchange and a logical group, and holds no pointer and no device id.
ffi/binding/ reads it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_custom_ar._base import _native
from jax_custom_ar._call._arguments import Shape, Types
from jax_custom_ar._call._call import Call
from jax_custom_ar._planner._route import Plan
from jax_custom_ar._rules import _programs
from jax_custom_ar._rules._windows import NO_WINDOWS, Placing

MAX_COLUMNS = 1 << 28
# It has no value, and only orders a start or a finish among other work.
TICKET = jax.core.ShapedArray((), np.uint32)

_ENCODINGS: dict[type, Any] = {bool: np.int64, int: np.int64, float: np.float32, str: str}


def describe(call: Call, operands: Types, exchange: str) -> str:
    """The call in words, for error messages."""
    shape = ",".join(map(str, call.source.shape(operands)))
    quant = f", {call.quant.kind}" if call.quant else ""
    return f"{call.name}({operands['x'].dtype}[{shape}]{quant}) by {exchange}"


def encoded(attributes: dict[str, Any]) -> dict[str, Any]:
    attributes = attributes | {"version": _native.ATTRIBUTE_VERSION}
    return {name: _ENCODINGS[type(value)](value) for name, value in attributes.items()}


def _partition(ctx: mlir.LoweringRuleContext, group: str, world: int) -> Any:
    """The device's partition id, which is ready only once its process's other ranks are.

    XLA instantiates a run's CUDA graphs before it starts the run, and the driver can make that wait
    for a kernel on another device of the process. If that kernel waits for this device, neither
    ends. So the devices first pass a barrier on the host. It is pure, so XLA merges equal ones.
    """
    partition = stablehlo.partition_id()
    # An export does not know how its devices will be shared among processes.
    exported = ctx.module_context.lowering_parameters.for_export
    if not exported and jax.device_count() == jax.process_count():
        return partition
    scalar = [jax.core.ShapedArray((), np.uint32)]
    rule = jax.ffi.ffi_lowering(_native.BARRIER_TARGET, operand_output_aliases={0: 0})
    own = ctx.replace(avals_in=scalar, avals_out=scalar)
    return next(iter(rule(own, partition, group=group, world=np.int64(world))))


def in_place(call: Call, placing: Placing) -> dict[str, str]:
    """The operands whose buffers results take, with those."""
    own = call.operands if call.ranks.stacked is None else call.ranks.stacked
    if call.sums_in_place:
        return placing.in_place({"x": "sum"})
    return placing.in_place({"residual": "residual"} if call.in_place and "residual" in own else {})


def custom_call(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    call: Call,
    group: str,
    attributes: dict[str, Any],
    scratch: Shape | None = None,
    own: Types | None = None,
    ticket: Any = None,
    placing: Placing = NO_WINDOWS,
) -> Sequence[Any]:
    """Adds the buffers and attributes that every call has, and returns `call.results`.

    `scratch` and `own` are further results, which only the call itself reads. With a `ticket` it
    is a start, which returns all of its buffers, its results first, and then a new ticket.
    """
    names, avals_in, args = [*call.operands, *placing.rest_names], list(ctx.avals_in), list(args)
    results, avals_out, stacked = list(call.results), list(ctx.avals_out), call.ranks.stacked
    if group and stacked is None:
        names.append("partition")
        avals_in.append(jax.core.ShapedArray((), np.uint32))
        args.append(_partition(ctx, group, call.ranks.world))
        attributes = attributes | {"program": _programs.current().name}
    if scratch:
        results.append("scratch")
        avals_out.append(jax.core.ShapedArray(scratch, np.float32))
    results += own or ()
    avals_out += (own or {}).values()
    aliases = {names.index(name): results.index(to) for name, to in in_place(call, placing).items()}

    attributes = attributes | call.ranks.attributes() | placing.attributes(names, results)
    attributes |= {"operands": " ".join(names), "results": " ".join(results), "group": group}
    target = _native.TARGET
    if ticket is not None:
        # Without this, XLA could compute an operand again for the finish, and free the first.
        args = [*stablehlo.OptimizationBarrierOp([*args, ticket]).results]
        target, avals_in, avals_out = (
            _native.START_TARGET,
            [*avals_in, TICKET],
            [*avals_out, TICKET],
        )
    rule = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
    attributes = encoded(attributes)
    values = [*rule(ctx.replace(avals_in=avals_in, avals_out=avals_out), *args, **attributes)]
    if ticket is None:
        return values[: len(call.results)]
    return [*values[:-1], *(a for at, a in enumerate(args[:-1]) if at not in aliases), values[-1]]


def attributes_of(call: Call, operands: Types, plan: Plan, group: str) -> dict[str, Any]:
    """Those of the message, the exchange and the epilogue, for one rank's `operands`."""
    rows, length, run_rows = call.message(operands)
    keeps_rows = call.keeps_rows or (group and call.ranks.has_owners)
    columns = length if keeps_rows else 0
    if columns > MAX_COLUMNS:
        raise ValueError(f"x has {columns} columns; on a GPU a row has at most {MAX_COLUMNS}")
    return {
        "call": describe(call, operands, plan.exchange),
        "elements": rows * length,
        "columns": columns,
        "run_rows": run_rows if group else 0,
        "exchange": plan.exchange,
        **({"multiprocessors": plan.multiprocessors} if plan.multiprocessors else {}),
        "second_island": sum(1 << rank for island in plan.islands[1:] for rank in island),
        **call.source.attributes(),
        **call.epilogue_attributes(operands, columns),
    }


def emit(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    call: Call,
    plan: Plan,
    group: str,
) -> Sequence[Any]:
    """Emits the custom call for one array."""
    operands = call.one_rank(dict(zip(call.operands, ctx.avals_in, strict=True)))
    attributes = attributes_of(call, operands, plan, group)
    scratch = call.scratch(*call.message(operands)[:2])
    return custom_call(ctx, args, call, group, attributes, scratch)
