"""A placeholder for work that depends on where XLA's partitioner puts arrays on automatic axes."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._ir._graph import Miss, with_whole_columns
from jax_custom_ar._peers._places import Target, with_devices
from jax_custom_ar._rules import _lowering, _partitioner
from jax_custom_ar._rules._sharding import Layout

# For each result, the operand that it equals, and whether its columns are to be whole.
Outputs = tuple[tuple[int, bool], ...]
Answer = _partitioner.Blocks | Sequence[int]


class Question(Protocol):
    """Only the operands that results equal take part in sharding propagation."""

    @property
    def outputs(self) -> Outputs: ...

    def answer(self, target: Target, layouts: list[Layout | None]) -> Answer:
        """The work for operands with these shardings, or else the operand that each result is."""

    def decline(self, miss: Miss) -> None:
        """Is told why there will be no answer."""

    def identity(self, target: Target) -> object:
        """All that the answers depend on."""


def _declined(question: Question, miss: Miss, operands: Sequence[Any]) -> list[Any]:
    question.decline(miss)
    return [operands[index] for index, _ in question.outputs]


def _answer(question: Question, target: Target, operands: Any, results: Any) -> Answer:
    return question.answer(target, operands)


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
    results = [[*operands[i][:-1], None] if whole else operands[i] for i, whole in outputs]
    identity, choose = question.identity(target), partial(_answer, question, target)
    return _partitioner.emit(ctx, args, target, (operands, results), choose, identity)


def _types(*avals: Any, question: Question) -> list[Any]:
    return [with_whole_columns(avals[i]) if whole else avals[i] for i, whole in question.outputs]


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
