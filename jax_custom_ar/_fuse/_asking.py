"""A placeholder for work that depends on where XLA's partitioner puts arrays on automatic axes."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Protocol

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import batching, mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._ir._graph import Miss, with_whole_columns
from jax_custom_ar._peers._places import Target, with_devices
from jax_custom_ar._rules import _lowering, _partitioner
from jax_custom_ar._rules._sharding import Layout

# A result is sharded as an operand, has whole columns, or is sharded as its readers like.
Form = Literal["same", "whole columns", "gathered"]
# For each result, the operand that it equals, and its form.
Outputs = tuple[tuple[int, Form], ...]
Answer = _partitioner.Blocks | Sequence[int]
Layouts = Sequence[Layout | None]


def same(count: int) -> Outputs:
    """The first operands, as they are."""
    return tuple((index, "same") for index in range(count))


class Question(Protocol):
    """Only the operands that results equal take part in sharding propagation."""

    @property
    def outputs(self) -> Outputs: ...

    def answer(self, target: Target, layouts: Layouts, results: Layouts) -> Answer:
        """The work for arrays with these shardings, or else the operand that each result is."""

    def decline(self, miss: Miss) -> None:
        """Is told why there will be no answer."""

    def identity(self, target: Target) -> object:
        """All that the answers depend on."""


def _declined(question: Question, miss: Miss, operands: Sequence[Any]) -> list[Any]:
    question.decline(miss)
    return [operands[index] for index, _ in question.outputs]


def _with_flag(question: Question, target: Target, operands: Layouts, results: Layouts) -> Answer:
    """The answer for a placeholder whose last result is its last operand."""
    answer = question.answer(target, operands[:-1], results[:-1])
    if not isinstance(answer, _partitioner.Blocks):
        return [*answer, len(operands) - 1]
    return _partitioner.Blocks(
        lambda *blocks: [*answer.function(*blocks[:-1]), blocks[-1]],
        [*answer.operands, None],
        [*answer.results, ()],
    )


def _lower(gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, question: Question) -> Any:
    target = _lowering.target_of(ctx, gpu)
    if not target.shared:
        return _declined(question, _split.NoSum("the program runs on one device"), args)
    if not target.can_ask or target.mesh is None:
        reason = (
            "its mesh axes are automatic, and XLA's partitioner cannot be asked in an exported "
            "program, without a mesh or without Shardy; use explicit axes, or row_parallel"
        )
        return _declined(question, Miss(reason), args)
    # XLA asks later, when `jax.set_mesh` may no longer hold.
    target = dataclasses.replace(target, mesh=with_devices(target.mesh) or target.mesh)
    avals, outputs = list[Any](ctx.avals_in), question.outputs
    operands = [[(i, d) for d in range(aval.ndim)] for i, aval in enumerate(avals)]
    tied = {"same": None, "whole columns": -1, "gathered": 0}
    kept = ((operands[i][: tied[form]], avals[i].ndim) for i, form in outputs)
    results = [[*ties, *[None] * (rank - len(ties))] for ties, rank in kept]
    identity, choose = question.identity(target), partial(_with_flag, question, target)
    flag = jax.core.ShapedArray((), bool)
    own = ctx.replace(avals_in=[*avals, flag], avals_out=[*ctx.avals_out, flag])
    ties = [*operands, []], [*results, []]
    *new, true = _partitioner.emit(
        own, [*args, mlir.ir_constant(np.True_)], target, ties, choose, identity
    )
    # XLA propagates shardings through a placeholder only late, which can change its layout of the
    # program. Through a select it does so at once, and that is folded away afterwards.
    pairs = zip(new, outputs, strict=True)
    return [stablehlo.select(true, x, args[i]) if form == "same" else x for x, (i, form) in pairs]


def _types(*avals: Any, question: Question) -> list[Any]:
    own = ((avals[i], form) for i, form in question.outputs)
    return [with_whole_columns(aval) if form == "whole columns" else aval for aval, form in own]


def _eagerly(*args: Any, question: Question) -> list[Any]:
    reason = "its mesh axes are automatic, and it runs outside jit; fuse the jitted function"
    return _declined(question, Miss(reason), args)


def _batch(args: Sequence[Any], dims: Sequence[Any], *, question: Question) -> Any:
    reason = "its mesh axes are automatic, and vmap is around fuse; put fuse around vmap"
    return _declined(question, Miss(reason), args), [dims[i] for i, _ in question.outputs]


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_eagerly)
    primitive.def_abstract_eval(_types)
    batching.primitive_batchers[primitive] = _batch
    _lowering.define(primitive, _lower)
    return primitive


_typed_p = _primitive("fused_or_not")
# Where types name no mesh, this one has lowering show it. JAX then allows the program only one.
_untyped_p = _primitive("fused_or_not_untyped")
_compat.lowering_needs_devices(_untyped_p)


def ask(question: Question, *args: Any) -> list[Any]:
    untyped = all(jax.typeof(arg).sharding.mesh.empty for arg in args)
    return (_untyped_p if untyped else _typed_p).bind(*args, question=question)


def _lower_one_way(gpu: bool, ctx: mlir.LoweringRuleContext, x: Any, *, forward: bool) -> Any:
    target = _lowering.target_of(ctx, gpu)
    direction = sdy.PropagationDirection.FORWARD if forward else sdy.PropagationDirection.BACKWARD
    return [sdy.propagation_barrier(x, direction) if target.shared and target.can_ask else x]


def one_way(x: Any, forward: bool) -> Any:
    """`x`, past a point that shardings cross only forwards, or only backwards."""
    return _one_way_p.bind(x, forward=forward)


_one_way_p = Primitive("one_way")
_one_way_p.def_impl(lambda x, forward: x)
_one_way_p.def_abstract_eval(lambda x, forward: x)
batching.defvectorized(_one_way_p)
_lowering.define(_one_way_p, _lower_one_way)
