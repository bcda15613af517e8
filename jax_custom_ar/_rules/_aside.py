"""The custom calls that run an exchange on the side stream, and those that run beside it.

These are bound only while a program is lowered, so no transformation meets them. A *ticket* passes
through each in turn. Nothing but `join` may read what `fork` gives.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_custom_ar._base import _native
from jax_custom_ar._call._arguments import Types
from jax_custom_ar._call._call import Call
from jax_custom_ar._ir._program import Step
from jax_custom_ar._planner._route import Place, Plan, route
from jax_custom_ar._rules import _custom_call, _lowering
from jax_custom_ar._rules._custom_call import TICKET

_BLAS_SCRATCH = jax.core.ShapedArray((32 << 20,), np.int8)  # as cuBLAS asks for on Hopper


class Window(NamedTuple):
    """A run of an array's elements that a call takes in its place. See ffi/binding/windows.h."""

    first: int
    length: int


def _spelled(windows: Mapping[int, Window]) -> str:
    return " ".join(f"{place} {w.first} {w.length}" for place, w in windows.items())


def first_ticket() -> jax.Array:
    return jnp.zeros(TICKET.shape, TICKET.dtype)


def call_of(step: Step) -> tuple[Call, Types]:
    """The call of one of our steps, and the types of its operands."""
    call: Call = step.params["call"]
    types: list[Any] = [value.aval for value in step.inputs]
    return call, call.one_rank(dict(zip(call.operands, types, strict=True)))


def is_exchange(step: Step) -> bool:
    call = step.params.get("call")
    return isinstance(call, Call) and bool(call.axes)


def _scratch_of(call: Call, operands: Types) -> list[Any]:
    scratch = call.scratch(*call.message(operands)[:2])
    return [jax.core.ShapedArray(scratch, np.float32)] if scratch else []


def buffers_of(step: Step) -> list[Any]:
    """The types of all that the step's exchange reads or writes, with its results first."""
    call, operands = call_of(step)
    pairs = zip(call.operands, step.inputs, strict=True)
    read = (v.aval for n, v in pairs if n not in _custom_call.in_place(call))
    partition = jax.core.ShapedArray((), np.uint32)
    return [*(var.aval for var in step.outputs), *_scratch_of(call, operands), *read, partition]


def fork(step: Step, plan: Plan, *args: Any) -> list[Any]:
    """Starts the step's exchange on its operands and a ticket. Gives its buffers, and a ticket."""
    types = (*buffers_of(step), TICKET)
    return _fork_p.bind(*args, call=step.params["call"], plan=plan, types=types)


def join(step: Step, plan: Plan, *given: Any) -> list[Any]:
    """Waits for it, with those buffers and a ticket. Gives the step's results, and a ticket."""
    label = _custom_call.describe(*call_of(step), plan.exchange)
    types = (*map(jax.typeof, given[: len(step.outputs)]), TICKET)
    in_place = {place: place for place in range(len(step.outputs))}
    return _bind(_native.FINISH_TARGET, given, types, {"call": label}, in_place)


def multiply(
    numbers: Mapping[str, int], windows: Mapping[int, Window], like: Any, *args: Any
) -> list[Any]:
    """cuBLAS's product of two sides, after a ticket. Gives it in the type `like`, and a ticket.

    `numbers` are the attributes that ffi/binding/product.cc reads.
    """
    attributes: dict[str, Any] = {name: np.int64(number) for name, number in numbers.items()}
    attributes["windows"] = _spelled(windows)
    types = like, _BLAS_SCRATCH, TICKET
    product, _, ticket = _bind(_native.PRODUCT_TARGET, args, types, attributes, {})
    return [product, ticket]


def locally(
    call: Call,
    operands: Types,
    windows: Mapping[str, Window],
    results: Mapping[str, tuple[Any, Window | None]],
    rests: Sequence[str],
    *args: Any,
) -> list[Any]:
    """A call with no exchange, whose arrays may be windows. Gives its results, and a ticket.

    Args:
      operands: their types, as the call sees them.
      windows: of those that are such.
      results: the type of each one's whole array, and its window in that.
      rests: the results whose arrays are partly written already.
      *args: the operands, those arrays, and a ticket.
    """
    scratch = _scratch_of(call, operands)
    inputs = [*operands, *(f"rest{index}" for index in range(len(rests))), "ticket"]
    outputs = [*results, *["scratch"] * len(scratch), "ticket"]
    every = {inputs.index(name): window for name, window in windows.items()}
    every |= {len(inputs) + at: own for at, (_, own) in enumerate(results.values()) if own}
    in_place = {len(operands) + at: outputs.index(name) for at, name in enumerate(rests)}
    attributes = _custom_call.attributes_of(
        call, operands, route(call.request(operands), Place()), ""
    )
    attributes |= {"operands": " ".join(inputs), "results": " ".join(outputs)}
    attributes = _custom_call.encoded(attributes | {"windows": _spelled(every)})
    types = (*(aval for aval, _ in results.values()), *scratch, TICKET)
    *found, ticket = _bind(_native.TARGET, args, types, attributes, in_place)
    return [*found[: len(results)], ticket]


def _bind(
    target: str, args: Sequence[Any], types: Any, attributes: Any, in_place: Mapping[int, int]
) -> list[Any]:
    hashable = {"attributes": (*attributes.items(),), "in_place": (*in_place.items(),)}
    return _in_turn_p.bind(*args, target=target, types=types, **hashable)


def _lower_fork(
    gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call: Call, plan: Plan, types: Any
) -> Sequence[Any]:
    group = _lowering.group_of(call, _lowering.target_of(ctx, gpu))
    own = ctx.replace(avals_in=ctx.avals_in[:-1], avals_out=ctx.avals_out[: len(call.results)])
    return _custom_call.emit(own, args[:-1], call, plan, group, args[-1])


def _lower_in_turn(
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    target: str,
    attributes: Any,
    in_place: Any,
    types: Any,
) -> Any:
    rule = jax.ffi.ffi_lowering(target, operand_output_aliases=dict(in_place))
    return rule(ctx, *args, **dict(attributes))


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, types, **others: [*types])
    return primitive


_fork_p, _in_turn_p = map(_primitive, ("fork_exchange", "call_in_turn"))
_lowering.define(_fork_p, _lower_fork)
mlir.register_lowering(_in_turn_p, _lower_in_turn)
