"""Gives one spelling to steps that have several, so that the patterns need know only that one."""

from typing import Any

from jax_custom_ar._ir._graph import Graph, dtype, shape
from jax_custom_ar._ir._program import Program, Step, Value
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


def respelled(program: Program) -> Program:
    graph = Graph(program)

    def respell(step: Step) -> Step:
        same = _unchanged(graph, step)
        if same is not None and same.aval == step.outputs[0].aval:
            return step.made_up("copy", lambda x: x, [same], step.outputs[0])
        return _by_column(graph, step) or step

    return program.replace(steps=tuple(map(respell, program.steps))).pruned()
