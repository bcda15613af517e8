"""Gives one spelling to steps that have several, so that the patterns need know only that one."""

from typing import Any

from jax.extend.core import Var

from jax_custom_ar._ir._graph import Graph, dtype, shape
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


def _by_column(graph: Graph, step: Step) -> Step | None:
    """`einsum("...k,k->...k")`, which is a `dot_general` with no sum and then a transposition."""
    dot = graph.maker(step.inputs[0], "dot_general") if step.name == "transpose" else None
    if dot is None:
        return None
    (summed, _), shared = dot.params["dimension_numbers"]
    rank = len(shape(step.outputs[0]))
    sides = {(len(shape(v)), tuple(dims)) for v, dims in zip(dot.inputs, shared, strict=True)}
    back = tuple(step.params["permutation"]) == (*range(1, rank), 0)
    if summed or sides != {(1, (0,)), (rank, (rank - 1,))} or not back:
        return None
    if any(dtype(value) != dtype(step.outputs[0]) for value in dot.inputs):
        return None

    def both(*args: Any) -> Any:
        return apply(step, apply(dot, args))[0]

    return step.made_up("mul", both, dot.inputs, step.outputs[0])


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
    own = step.replace(inputs=inputs, outputs=(output,), checkpoints=cut.checkpoints)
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
        return [_by_column(graph, step) or step]

    return program.replace(steps=tuple(s for step in program.steps for s in respell(step))).pruned()
