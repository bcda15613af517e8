"""The custom calls that run an exchange on the side stream, and those that run beside it.

These are bound only while a program is lowered, so no transformation meets them. A *ticket* passes
through each in turn. Until `join`, other calls may use what `fork` gives only outside its windows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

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
from jax_custom_ar._rules._windows import NO_WINDOWS, Placing, Window, spelled

_BLAS_SCRATCH = jax.core.ShapedArray((4 << 20,), np.int8)  # More makes no long matmul faster.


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


def results_of(step: Step, placing: Placing) -> list[Any]:
    """The types of the arrays that its results lie in."""
    pairs = zip(step.params["call"].results, step.outputs, strict=True)
    return [placing.wholes.get(name, var.aval) for name, var in pairs]


def only_read(step: Step, placing: Placing) -> list[int]:
    """The places of the operands whose buffers no result takes."""
    call = step.params["call"]
    taken = _custom_call.in_place(call, placing)
    return [place for place, name in enumerate(call.operands) if name not in taken]


def buffers_of(step: Step, placing: Placing = NO_WINDOWS, given: Sequence[Any] = ()) -> list[Any]:
    """The types of all that the step's exchange reads or writes.

    First come its results, and last the operands that it only reads and the partition. `given` are
    the types of the arrays that the operands lie in, if any is a window.
    """
    given = given or [value.aval for value in step.inputs]
    partition = jax.core.ShapedArray((), np.uint32)
    read = (given[place] for place in only_read(step, placing))
    return [*results_of(step, placing), *_scratch_of(*call_of(step)), *read, partition]


def fork(step: Step, plan: Plan, placing: Placing, *args: Any) -> list[Any]:
    """Starts the exchange on its operands, the rests and a ticket. Gives buffers, and a ticket."""
    types = (*buffers_of(step, placing, [*map(jax.typeof, args)]), TICKET)
    return _fork_p.bind(*args, step=step, plan=plan, placing=placing, types=types)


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
    attributes["windows"] = spelled(windows)
    types = like, _BLAS_SCRATCH, TICKET
    product, _, ticket = _bind(_native.PRODUCT_TARGET, args, types, attributes, {})
    return [product, ticket]


def locally(
    call: Call, operands: Types, results: Sequence[Any], placing: Placing, *args: Any
) -> list[Any]:
    """A call with no exchange, on what `fork` takes. Gives arrays of those types, and a ticket."""
    scratch = _scratch_of(call, operands)
    inputs = [*operands, *placing.rest_names, "ticket"]
    outputs = [*call.results, *["scratch"] * len(scratch), "ticket"]
    in_place = {inputs.index(name): outputs.index(to) for name, to in placing.in_place({}).items()}
    attributes = _custom_call.attributes_of(
        call, operands, route(call.request(operands), Place()), ""
    )
    attributes |= {"operands": " ".join(inputs), "results": " ".join(outputs)}
    attributes = _custom_call.encoded(attributes | placing.attributes(inputs, outputs))
    types = (*results, *scratch, TICKET)
    *found, ticket = _bind(_native.TARGET, args, types, attributes, in_place)
    return [*found[: len(call.results)], ticket]


def _bind(
    target: str, args: Sequence[Any], types: Any, attributes: Any, in_place: Mapping[int, int]
) -> list[Any]:
    hashable = {"attributes": (*attributes.items(),), "in_place": (*in_place.items(),)}
    return _in_turn_p.bind(*args, target=target, types=types, **hashable)


def _lower_fork(
    gpu: bool,
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    step: Step,
    plan: Plan,
    placing: Placing,
    types: Any,
) -> Sequence[Any]:
    call, operands = call_of(step)
    group = _lowering.group_of(call, _lowering.target_of(ctx, gpu))
    own = ctx.replace(avals_in=ctx.avals_in[:-1], avals_out=ctx.avals_out[: len(call.results)])
    attributes = _custom_call.attributes_of(call, operands, plan, group)
    scratch = call.scratch(*call.message(operands)[:2])
    return _custom_call.custom_call(
        own, args[:-1], call, group, attributes, scratch, ticket=args[-1], placing=placing
    )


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
