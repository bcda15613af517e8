"""Gives one spelling to steps that have several, so that the patterns need know only that one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._ir._graph import CAST, Graph, Miss, dtype, shape
from jax_custom_ar._ir._program import MATMULS, PSUMS, Program, Step, Value, may_sum
from jax_custom_ar._ir._row_steps import is_elementwise
from jax_custom_ar._ir._run import apply


def _unchanged(graph: Graph, step: Step) -> Value | None:
    """The input that a whole slice or an inactive dropout gives back."""
    if step.name in ("slice", "dynamic_slice"):
        return step.inputs[0]  # if it has the result's type
    if step.name == "select_n" and (which := graph.constant(step.inputs[0])) in (0, 1):
        return step.inputs[1:][: int(which) + 1][-1]
    if step.name in ("mul", "div") and graph.constant(step.inputs[1]) == 1:
        return step.inputs[0]
    return None


def _untransposed(graph: Graph, dot: Step, side: int) -> tuple[Step | None, Value]:
    """An operand as it was before its columns came first, and the step that put them there."""
    value, (batch,) = dot.inputs[side], dot.params["dimension_numbers"][1][side]
    rank, step = len(shape(value)), graph.maker(value, "transpose")
    if step and batch == 0 and tuple(step.params["permutation"]) == (rank - 1, *range(rank - 1)):
        return step, step.inputs[0]
    if batch != rank - 1:
        raise Miss("its batch is not the columns")
    return None, value


def _over_columns(graph: Graph, dot: Step | None) -> tuple[Sequence[Step | None], Sequence[Value]]:
    """The same for both operands of a `dot_general` that has the columns as its batch."""
    if not dot or dot.name != "dot_general" or len(dot.params["dimension_numbers"][1][0]) != 1:
        raise Miss("it has no such batch")
    moves, values = zip(*(_untransposed(graph, dot, side) for side in (0, 1)), strict=True)
    if any(dtype(value) != dtype(dot.outputs[0]) for value in values):
        raise Miss("it changes the dtype")
    return moves, values


def _by_column(graph: Graph, step: Step) -> list[Step]:
    """`einsum("...k,k->...k")`, which is a `dot_general` with no sum and then a transposition."""
    dot = graph.maker(step.inputs[0]) if step.name == "transpose" else None
    (moves, values), rank = _over_columns(graph, dot), len(shape(step.outputs[0]))
    assert dot is not None
    back = tuple(step.params["permutation"]) == (*range(1, rank), 0)
    if (
        dot.params["dimension_numbers"][0][0]
        or {len(shape(v)) for v in values} != {1, rank}
        or not back
    ):
        raise Miss("it is another product")

    def all_three(*args: Any) -> Any:
        moved = [apply(move, [x])[0] if move else x for move, x in zip(moves, args, strict=True)]
        return apply(step, apply(dot, moved))[0]

    return [step.made_up("mul", all_three, values, step.outputs[0])]


def _over_rows(graph: Graph, step: Step) -> list[Step]:
    """The gradient of that one's vector, as the sum over the rows of a product in float32."""
    _, (a, b) = _over_columns(graph, step)
    (result,), summed = step.outputs, step.params["dimension_numbers"][0]
    in_order = all([*dims] == sorted(dims) for dims in summed)
    like: Any = result.aval
    plain = not (like.sharding.spec.unreduced or step.placed)
    if not (plain and in_order and a.aval == b.aval and dtype(a) in FLOATS and summed[0]):
        raise Miss("it is another product")
    if shape(result) != shape(a)[-1:] or like.sharding.spec[0] != a.aval.sharding.spec[-1]:  # type: ignore[attr-defined]
        raise Miss("it keeps rows, or moves its columns")
    wide = {"dtype": jnp.dtype(jnp.float32), "weak_type": False}
    x, y, product = (Var(a.aval.update(**wide)) for _ in range(3))
    total, axes = Var(like.update(**wide)), (*range(len(shape(a)) - 1),)
    return [
        step.made_up(CAST, partial(lax.convert_element_type, new_dtype=jnp.float32), [a], x),
        step.made_up(CAST, partial(lax.convert_element_type, new_dtype=jnp.float32), [b], y),
        step.made_up("mul", lax.mul, [x, y], product),
        step.made_up("reduce_sum", partial(lax.reduce_sum, axes=axes), [product], total, axes=axes),
        step.made_up(
            CAST, partial(lax.convert_element_type, new_dtype=like.dtype), [total], result
        ),
    ]


def _follows_a_sum(graph: Graph, value: Value) -> bool:
    """Whether only arithmetic on elements, which nothing else reads, leads to it from a sum."""
    step = graph.maker(value)
    if step is None or not graph.has_one_use(value):
        return False
    if step.name in (*PSUMS, *MATMULS):
        return may_sum(step.eqn)
    whole = (v for v in step.inputs if shape(v) == shape(value))
    return (
        is_elementwise(step) and step.call is None and any(_follows_a_sum(graph, v) for v in whole)
    )


def _sliced(graph: Graph, cut: Step, value: Value, output: Var | None = None) -> list[Step]:
    """Steps whose last gives the rows of `value` that `cut` takes, if it has any others."""
    step = graph.maker(value)
    ends = zip(cut.params["start_indices"], cut.params["limit_indices"], shape(value), strict=True)
    first, last = zip(*((a, b) if n > 1 else (0, n) for a, b, n in ends), strict=True)
    sizes = tuple(b - a for a, b in zip(first, last, strict=True))
    if sizes == shape(value) and output is None:
        return []
    output = output or Var(value.aval.update(shape=sizes))
    if not (step and is_elementwise(step) and _follows_a_sum(graph, value)):
        params = cut.params | {"start_indices": first, "limit_indices": last}
        return [cut.replace(eqn=cut.eqn.replace(params=params), inputs=(value,), outputs=(output,))]
    before = [_sliced(graph, cut, v) if shape(v) else [] for v in step.inputs]
    pairs = zip(before, step.inputs, strict=True)
    inputs = tuple(steps[-1].outputs[0] if steps else v for steps, v in pairs)
    own = step.replace(inputs=inputs, outputs=(output,))
    return [*(earlier for steps in before for earlier in steps), own]


def _takes_some_rows(graph: Graph, step: Step) -> bool:
    """Whether it slices rows off what follows a sum, as for the last token's logits."""
    if step.name != "slice" or step.call or step.params["strides"] or step.placed:
        return False
    same_columns = shape(step.inputs[0])[-1] == shape(step.outputs[0])[-1]
    return same_columns and _follows_a_sum(graph, step.inputs[0])


def respelled(program: Program) -> Program:
    graph = Graph(program)

    def respell(step: Step) -> list[Step]:
        same = _unchanged(graph, step)
        if same is not None and same.aval == step.outputs[0].aval:
            return [step.made_up("copy", lambda x: x, [same], step.outputs[0])]
        if _takes_some_rows(graph, step):
            return _sliced(graph, step, step.inputs[0], step.outputs[0])
        try:
            return (_by_column if step.name == "transpose" else _over_rows)(graph, step)
        except Miss:
            return [step]

    return program.replace(steps=tuple(s for step in program.steps for s in respell(step))).pruned()
