"""The primitive that sends a message ahead of its call.

Its result is a ticket, which that call takes as one more operand. A start never changes a result,
so wherever it cannot send it does nothing, and the call is then an ordinary one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._call._call import Call
from jax_custom_ar._rules import _custom_call, _lowering
from jax_custom_ar._rules._dispatch import mixes_axes
from jax_custom_ar._rules._primitives import PRIMITIVES


@dataclasses.dataclass(eq=False)
class Progress:
    """How far the program has come with one start."""

    source: str
    bound: bool = False  # If lowering comes before this, it is of the start alone, outside `jit`.
    finished: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Start(Call):
    @property
    def results(self) -> tuple[str, ...]:
        return ("ticket",)


def no_ticket(shape: tuple[int, ...] = ()) -> jax.Array:
    return jnp.zeros(shape, np.uint32)


def start(call: Call, x: jax.Array, progress: Progress) -> jax.Array:
    if mixes_axes(call):
        return no_ticket()
    return _start_p.bind(x, call=Start(**vars(call)), progress=progress)[0]


def _types(x: Any, *, call: Start, progress: Progress) -> tuple[list[Any], set[Any]]:
    ticket = x.update(
        shape=() if call.ranks.stacked is None else (call.ranks.world,),
        dtype=np.dtype(np.uint32),
        weak_type=False,
        sharding=x.sharding.update(spec=jax.P()),
        manual_axis_type=x.manual_axis_type.update(varying=frozenset()),
    )
    return [ticket], {_compat.NamedAxisEffect(axis) for axis in call.axes}


def _jvp(primals: Sequence[Any], _: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    (ticket,) = _start_p.bind(*primals, **params)
    return [ticket], [ad.Zero(jax.typeof(ticket).to_tangent_aval())]


def _batch(axis: Any, args: Any, dims: Any, *, call: Start, progress: Progress) -> Any:
    (x,), (dim,) = args, dims
    if axis.name in call.axes:
        x, stacked = (x, ()) if dim is None else (jnp.moveaxis(x, dim, 0), ("x",))
        return _start_p.bind(x, call=call.across(axes=(), stacked=stacked), progress=progress), [0]
    if dim is None:
        return _start_p.bind(x, call=call, progress=progress), [None]
    # Only the finish will know whether the batch is one message or several.
    return [no_ticket(() if call.ranks.stacked is None else (call.ranks.world,))], [None]


def _lower(
    gpu: bool, ctx: mlir.LoweringRuleContext, x: Any, *, call: Start, progress: Progress
) -> Any:
    if progress.bound and not progress.finished:
        raise ValueError(
            f"the all_reduce_start at {progress.source} is never finished; pass what it returned "
            "to all_reduce_finish or all_reduce_rms_norm_finish"
        )
    target = _lowering.target_of(ctx, gpu)
    operands = call.one_rank({"x": ctx.avals_in[0]})
    if not (progress.bound and target.sends_ahead(call, operands)):
        return mlir.lower_fun(lambda: [no_ticket(ctx.avals_out[0].shape)])(ctx.replace(avals_in=()))
    rows, columns, _ = call.message(operands)
    attributes: dict[str, Any] = {"elements": rows * columns, "columns": columns}
    attributes |= {"call": _custom_call.describe(call, operands, "start"), "exchange": "start"}
    return _custom_call.custom_call(ctx, [x], call, _lowering.group_of(call, target), attributes)


_start_p = Primitive("all_reduce_start")
_start_p.multiple_results = True
_start_p.def_effectful_abstract_eval(_types)
ad.primitive_jvps[_start_p] = _jvp
_compat.fancy_primitive_batchers[_start_p] = _batch
_compat.compile_when_eager(_start_p)
_lowering.define(_start_p, _lower)
# A message that no finish takes would hold the channel, and later starts could not send.
for _name in ("all_reduce", "all_reduce_rms_norm"):
    _compat.keep_unused(PRIMITIVES[_name], lambda params: "ticket" in params["call"].operands)
