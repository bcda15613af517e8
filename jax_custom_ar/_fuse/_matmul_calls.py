"""In one device's program, makes one call of a call of ours and the matmuls on either side."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jax_custom_ar._call._call import Call
from jax_custom_ar._call._matmul_call import MatmulCall
from jax_custom_ar._call._source import PLAIN
from jax_custom_ar._fuse.match._matmuls import Matmul, matmul_before, matmuls_after
from jax_custom_ar._ir._graph import Graph
from jax_custom_ar._ir._program import Program, Step, free_axes, from_jaxpr
from jax_custom_ar._ir._run import run
from jax_custom_ar._ir._tracing import trace
from jax_custom_ar._rules import _matmul_call
from jax_custom_ar._rules._transposes import retype


@dataclasses.dataclass(frozen=True)
class _Joined:
    step: Step
    first: Matmul
    following: list[Matmul]

    def operands(self, a: jax.Array, w: jax.Array, *rest: jax.Array) -> dict[str, jax.Array]:
        x, others = self.step.inputs[0].aval, self.step.params["call"].operands[1:]
        rows = self.first.as_rows(a).reshape(*x.shape[:-1], -1)  # type: ignore[attr-defined]
        weights = map(Matmul.as_matrix, self.following, rest[len(others) :])
        operands = {"a": rows, "w": self.first.as_matrix(w)}
        return operands | dict(zip(others, rest, strict=False)) | MatmulCall.named(weights)

    def __call__(self, matmul_call: MatmulCall, *values: jax.Array) -> list[jax.Array]:
        results = [*_matmul_call.bind(matmul_call, self.operands(*values)).values()]
        own = len(self.step.outputs)
        results[own:] = map(Matmul.as_result, self.following, results[own:])
        outputs = (*self.step.outputs, *(matmul.result for matmul in self.following))
        return [retype(value, var.aval) for value, var in zip(results, outputs, strict=True)]


def _with_matmul_call(program: Program) -> Program | None:
    graph = Graph(program)
    step = next((s for s in program.steps if s.name == "our all_reduce_rms_norm"), None)
    if step is None or any(free_axes(step.inputs[0].aval)):
        return None
    call: Call = step.params["call"]
    first = matmul_before(graph, step.inputs[0]) if call.source == PLAIN else None
    if not first or call.ranks.stacked is not None or "norm" not in call.results:
        return None
    following = [*matmuls_after(graph, step.outputs[call.results.index("norm")])]
    following = [other for other in following if other.transposed == following[0].transposed]
    joined = _Joined(step, first, following)
    inputs = (first.rows, first.source, *step.inputs[1:], *(other.source for other in following))
    types = jax.eval_shape(joined.operands, *(value.aval for value in inputs))
    matmul_call = MatmulCall.around(
        call, first.transposed, any(other.transposed for other in following)
    )
    if matmul_call.of(types).why_apart(types) and not matmul_call.of(types).may_prefetch(types):
        return None
    outputs = (*step.outputs, *(other.result for other in following))
    whole = step.replace(inputs=inputs, outputs=outputs, call=partial(joined, matmul_call))
    gone = {other.step for other in following}
    steps = tuple(whole if s is step else s for s in program.steps if s not in gone)
    return program.replace(steps=steps).pruned()


def joined(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which makes one call. The weights that it multiplies are among `args`."""
    jaxpr, consts, rebuild = trace(lambda: function(*args))
    program = from_jaxpr(jaxpr, outermost=True)
    return rebuild(run(_with_matmul_call(program) or program, *consts))
