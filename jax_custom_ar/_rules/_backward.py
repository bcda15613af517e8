"""The backward kernel's primitive: a norm's gradients, with the sum of its cotangent if it has one.

Every rule but lowering sees it as the steps of `_in_steps`. So does lowering, off the kernel.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._call._arguments import Arrays, pick
from jax_custom_ar._call._call import SHARED_ROW_COLUMNS, Call
from jax_custom_ar._call._norm import add
from jax_custom_ar._planner._route import route
from jax_custom_ar._rules import _composite, _lowering
from jax_custom_ar._rules._norm_tangent import norm_tangent
from jax_custom_ar._rules._transposes import lossless_sum

# One block takes a row, and keeps its totals in shared memory. The exchanges are those with
# `gradients` in ffi/host/exchanges.cc, and the widest rows fill the blocks of ffi/host/shapes.cc.
_WIDEST_ROW_BYTES = {"none": 32 << 10, "one_shot": 16 << 10, "two_shot": 16 << 10}
# A shorter row would leave most of a multiprocessor idle.
_FEWEST_COLUMNS = 1024


@dataclasses.dataclass(frozen=True, repr=False)
class Backward(Call):
    """`x` is the norm's cotangent, and `residual` the residual's. Both flow to `norm_input`.

    Attributes:
      totals: which of "weight_total" and "bias_total" are wanted. They are float32.
    """

    totals: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{super().name}_backward"

    @property
    def results(self) -> tuple[str, ...]:
        return ("residual", *self.totals)

    def scratch(self, rows: int, columns: int) -> tuple[int, ...] | None:
        return self.room_for_totals(len(self.totals), rows, columns)


def takes_rows(x: Any, totals: int, exchange: str = "none") -> bool:
    """Whether a kernel takes cotangents of the type of `x`."""
    if not all(isinstance(size, int) and size for size in x.shape):
        return False
    columns, row_bytes = x.shape[-1], x.shape[-1] * x.dtype.itemsize
    fits = row_bytes <= _WIDEST_ROW_BYTES.get(exchange, 0)
    fits &= totals * columns <= SHARED_ROW_COLUMNS
    return fits and columns >= _FEWEST_COLUMNS and row_bytes % 16 == 0


def bind(call: Backward, operands: Arrays) -> Arrays:
    call = call.replace(operands=tuple(operands))
    return dict(zip(call.results, _backward_p.bind(*operands.values(), call=call), strict=True))


def _with_sum_first(call: Backward, operands: Arrays) -> tuple[Backward, Arrays]:
    if not call.collective:
        return call, operands
    total = lossless_sum(Call(collective=call.collective, disabled=call.disabled), operands["x"])
    return call.replace(collective=None), operands | {"x": total}


def _in_steps(*arrays: jax.Array, call: Backward) -> list[jax.Array]:
    call, operands = _with_sum_first(call, dict(zip(call.operands, arrays, strict=True)))
    z = operands["norm_input"]

    def tangent(dz: jax.Array, moved: Arrays) -> Any:
        return norm_tangent(call, z, dz, pick(operands, "weight", "eps"), moved)

    wide = jnp.zeros_like(z, jnp.float32)
    wanted = {}
    if "weight_total" in call.totals:
        wanted["weight"] = jnp.zeros_like(operands["weight"], jnp.float32)
    dz, found = jax.vjp(tangent, wide, wanted)[1](operands["x"].astype(jnp.float32))
    dz = add(dz, operands.get("residual"))
    assert dz is not None
    results = {"residual": dz.astype(z.dtype), "weight_total": found.get("weight")}
    results["bias_total"] = dz.sum(range(dz.ndim - 1))
    return [results[name] for name in call.results]


def _types(*avals: Any, call: Backward) -> tuple[list[Any], set[Any]]:
    z = avals[call.operands.index("norm_input")].update(weak_type=False)
    whole = z.sharding.update(spec=jax.P(None))
    total = z.update(shape=z.shape[-1:], dtype=np.dtype(np.float32), sharding=whole)
    return [z] + [total] * len(call.totals), {_compat.NamedAxisEffect(a) for a in call.axes}


def _lower(gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call: Backward) -> Sequence[Any]:
    target, x = _lowering.target_of(ctx, gpu), ctx.avals_in[call.operands.index("x")]
    plan = route(call.request({"x": x}), target.place(call, {"x": x}))
    placed = plan.route == "kernel" and not target.awaits_partitioner(call)
    if placed and takes_rows(x, len(call.totals), plan.exchange):
        return _lowering.launch(ctx, args, call, plan, target)

    def apart(*arrays: jax.Array) -> list[jax.Array]:
        operands = dict(zip(call.operands, arrays, strict=True))
        return [*bind(*_with_sum_first(call, operands)).values()]

    steps = apart if call.collective else functools.partial(_in_steps, call=call)
    return mlir.lower_fun(steps, multiple_results=True)(ctx, *args)


_backward_p = _composite.primitive("rms_norm_backward", _in_steps)
_backward_p.def_effectful_abstract_eval(_types)
_compat.compile_when_eager(_backward_p)
_lowering.define(_backward_p, _lower)
