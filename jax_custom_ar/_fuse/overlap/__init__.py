"""The pass that hides long exchanges behind matmuls.

It needs each call's plan, so it runs during lowering, on programs that a primitive has kept whole.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_custom_ar._base import _compat, _config
from jax_custom_ar._fuse.overlap._arrange import Arrangement, arrange
from jax_custom_ar._fuse.overlap._regions import Judge, with_placeholders
from jax_custom_ar._fuse.overlap._writer import written
from jax_custom_ar._fuse.report._records import Hidden
from jax_custom_ar._ir._program import OVERLAPPED, Program, from_jaxpr
from jax_custom_ar._ir._run import run
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner._long_messages import LONG_BYTES
from jax_custom_ar._rules import _lowering
from jax_custom_ar._rules._stand_in import evaluate

_lister = contextvars.ContextVar[Judge | None]("lister of hidden exchanges", default=None)


@contextlib.contextmanager
def only_listing() -> Iterator[list[Hidden]]:
    """Programs compiled meanwhile keep their calls in turn, and list what GPUs would hide."""
    found: list[Hidden] = []

    def lists(arrangement: Arrangement) -> bool:
        found.extend(arrangement.hidden())
        return False

    token = _lister.set(lists)
    try:
        yield found
    finally:
        _lister.reset(token)


def _gains(arrangement: Arrangement) -> bool:
    return arrangement.hides_any


def _is_long(aval: Any) -> bool:
    known = isinstance(aval, jax.core.ShapedArray) and all(isinstance(n, int) for n in aval.shape)
    return known and math.prod(aval.shape) * aval.dtype.itemsize > LONG_BYTES


def run_overlapped(program: Program, *args: Any) -> list[Any]:
    """As `run`. A program that may have long exchanges is kept whole for the pass."""
    setting, calls = _config.overlap(), [step for step in program.steps if step.call]
    long = (_is_long(value.aval) for step in calls for value in step.outputs)
    if setting == "off" or not (any(long) or (calls and setting == "on")):
        return run(program, *args)
    jaxpr = jax.make_jaxpr(functools.partial(run, program))(*args)
    return _overlapped_p.bind(*args, call_jaxpr=jaxpr, hides_any=_hides_any)


def _may_overlap(target: Target) -> bool:
    return target.at_hand and (target.gpu or _lister.get() is not None)


def _hides_any(jaxpr: Any, target: Target) -> bool:
    return _may_overlap(target) and arrange(from_jaxpr(jaxpr), target).hides_any


def _arranged(jaxpr: Any, target: Target) -> Program | None:
    program, judge = from_jaxpr(jaxpr), _lister.get() or _gains
    if target.free:
        return with_placeholders(program, judge) if target.can_ask and target.shared else None
    arrangement = arrange(program, target)
    return written(arrangement) if judge(arrangement) else None


def _lower(
    gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call_jaxpr: Any, hides_any: Any
) -> Sequence[Any]:
    target = _lowering.target_of(ctx, gpu)
    if _may_overlap(target) and (program := _arranged(call_jaxpr, target)):
        return mlir.lower_fun(functools.partial(run, program), multiple_results=True)(ctx, *args)
    return _compat.lower_in_place(ctx, *args, call_jaxpr=call_jaxpr)


def _batch(axis: Any, args: Any, dims: Any, *, call_jaxpr: Any, **others: Any) -> Any:
    with _compat.with_axis(axis):
        jaxpr, found = _compat.batch_jaxpr(call_jaxpr, axis, dims)
    return _overlapped_p.bind(*args, call_jaxpr=jaxpr, **others), found


_overlapped_p = Primitive(OVERLAPPED)
_compat.like_a_call(_overlapped_p)
_overlapped_p.def_impl(lambda *args, call_jaxpr, **others: evaluate(call_jaxpr, *args))
_compat.fancy_primitive_batchers[_overlapped_p] = _batch
_lowering.define(_overlapped_p, _lower)
