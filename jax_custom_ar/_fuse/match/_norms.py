"""Finds RMSNorms by their algebra, whatever the order of their factors and casts."""

import dataclasses
import heapq
import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._fuse.ir._graph import (
    Graph,
    Miss,
    dtype,
    is_layout,
    is_reshape,
    is_rounding,
    shape,
)
from jax_custom_ar._fuse.ir._program import Step, Value


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    vector: Value
    offset: float
    rounded_before: bool


@dataclasses.dataclass(frozen=True)
class _Term:
    """`z ** rows * sqrt(mean(z ** 2) + eps) ** root * weight`."""

    rows: int = 0
    root: float = 0
    weight: Weight | None = None
    rounded: bool = False

    @property
    def complete(self) -> bool:
        return self.rows == 1 and self.root == -1


@dataclasses.dataclass(frozen=True)
class Norm:
    """The norm of `z`. `results` are the values that equal it, by the weight that they carry."""

    z: Var
    squares: Var  # their sum in each row
    eps: float | Value
    results: dict[Weight | None, list[Var]]


def _exponent(graph: Graph, step: Step) -> float | None:
    if step.name == "pow":
        return graph.constant(step.inputs[1])
    if step.name == "integer_pow":
        return step.params["y"]
    return {"rsqrt": -0.5, "sqrt": 0.5, "square": 2}.get(step.name)


def keeps_rows(step: Step) -> bool:
    """Whether the step only adds dimensions after its input's, or changes its type."""
    if not is_layout(step):
        return is_rounding(step)
    before, after = shape(step.inputs[0]), shape(step.outputs[0])
    if is_reshape(step):
        return after in (before, (*before, 1))
    in_place = tuple(step.params["broadcast_dimensions"]) == tuple(range(len(before)))
    return in_place and after[:-1] in (before, before[:-1])


def _squared(graph: Graph, value: Value) -> Value | None:
    step = graph.maker(graph.behind(value, is_rounding))
    if step is None:
        return None
    if step.name == "mul" and graph.origin(step.inputs[0]) is graph.origin(step.inputs[1]):
        return graph.origin(step.inputs[0])
    if _exponent(graph, step) != 2:
        return None
    base = graph.origin(step.inputs[0])
    return graph.origin(magnitude.inputs[0]) if (magnitude := graph.maker(base, "abs")) else base


@dataclasses.dataclass(frozen=True)
class _Statistic:
    """`factor * sum(z ** 2, axes) + eps`, where None is a factor that is not a constant."""

    z: Var
    squares: Var
    axes: tuple[int, ...]
    factor: float | None
    eps: float | Value
    by_row: bool = True  # each row's figure has stayed in that row


def _statistic(graph: Graph, value: Value) -> _Statistic | None:
    made = graph.behind(value, lambda step: is_rounding(step) or is_layout(step))
    step = graph.maker(made, "add", "mul", "div", "reduce_sum")
    found = _statistic_made_by(graph, step) if step else None
    if found and graph.behind(value, keeps_rows) is not made:
        return dataclasses.replace(found, by_row=False)
    return found


def _statistic_made_by(graph: Graph, step: Step) -> _Statistic | None:
    if step.name == "reduce_sum":
        z = _squared(graph, step.inputs[0])
        return (
            _Statistic(z, step.outputs[0], tuple(step.params["axes"]), 1, 0.0)
            if isinstance(z, Var)
            else None
        )
    orders = [step.inputs] if step.name == "div" else [step.inputs, step.inputs[::-1]]
    for inner, other in orders:
        if (scalar := graph.scalar(other)) is None or shape(inner) != shape(step.outputs[0]):
            continue
        if (found := _statistic(graph, inner)) is None or found.eps != 0 or not found.factor:
            continue
        number = graph.constant(other)
        if step.name == "add":
            return dataclasses.replace(found, eps=scalar if number is None else number)
        factor = number and found.factor * (number if step.name == "mul" else 1 / number)
        return dataclasses.replace(found, factor=factor)
    return None


def _eps(found: _Statistic, root: Var) -> float | Value:
    """Proves that `root` is of each row's mean square, and returns what is added to that."""
    rows = shape(found.z)
    if found.axes != (len(rows) - 1,):
        raise Miss(f"the norm is over axes {found.axes} of {rows}, not over the last alone")
    if not all(isinstance(size, int) for size in rows):
        raise Miss(f"the shape {rows} is symbolic")
    if found.factor is None or not math.isclose(found.factor * rows[-1], 1, rel_tol=1e-6):
        raise Miss(f"the sum of squares is not divided by the {rows[-1]} columns")
    if isinstance(found.eps, float) and not 0 <= found.eps <= jnp.finfo(jnp.float32).max:
        raise Miss(f"eps is {found.eps}, and the call takes a finite number of at least 0")
    if not found.by_row or shape(root) not in (rows[:-1], (*rows[:-1], 1), rows):
        raise Miss(f"the mean square is spread to the shape {shape(root)}, not along its rows")
    return found.eps


def _weight(graph: Graph, step: Step, value: Value, term: _Term, z: Var) -> Weight | None:
    columns = shape(z)[-1]
    vector = graph.vector(value, columns)
    if vector is None or term.weight or shape(step.outputs[0]) != shape(z):
        return None
    plus = graph.maker(vector, "add")
    parts = graph.split_constant(plus) if plus else None
    if parts and math.isfinite(parts[1]) and (inner := graph.vector(parts[0], columns)):
        return Weight(inner, parts[1], term.rounded)
    return Weight(vector, 0.0, term.rounded)


def _copies(graph: Graph, step: Step) -> bool:
    return is_rounding(step) or graph.subtracts_zero(step)


def _next_term(graph: Graph, step: Step, terms: dict[Var, _Term], z: Var) -> _Term | None:
    def term_of(value: Value) -> _Term | None:
        if isinstance(value, Var) and value in terms:
            return terms[value]
        if graph.behind(value, lambda step: _copies(graph, step) and z not in step.outputs) is z:
            return _Term(rows=1)
        return _Term() if graph.constant(value) == 1 else None

    first = term_of(step.inputs[0])
    if is_rounding(step) or (first and not first.rows and keeps_rows(step)):
        return first
    if first == _Term(root=1) and _exponent(graph, step) == -1:
        return _Term(root=-1)
    if step.name not in ("mul", "div"):
        return None
    second = term_of(step.inputs[1])
    if step.name == "div":
        second = _Term(root=-1) if second == _Term(root=1) else None
    if first and second:
        if (first.weight and second.weight) or first.rows + second.rows > 1:
            return None
        weight = first.weight or second.weight
        return _Term(first.rows + second.rows, first.root + second.root, weight)
    term, other = (first, step.inputs[1]) if first else (second, step.inputs[0])
    is_factor = step.name == "mul" or not first
    if is_factor and term and (weight := _weight(graph, step, other, term, z)):
        return dataclasses.replace(term, weight=weight)
    return None


def _results(graph: Graph, z: Var, root: Step, power: float) -> dict[Weight | None, list[Var]]:
    """Follows the root forwards, in program order, for as long as it stays a product."""
    terms = {root.outputs[0]: _Term(root=2 * power)}
    for step in (user for rows in graph.copies(z) for user in graph.users[rows]):
        # Some models scale the rows by the weight first.
        if step.name == "mul" and (early := _next_term(graph, step, {}, z)) and early.weight:
            terms[step.outputs[0]] = early
    pending = sorted({graph.position[user] for var in terms for user in graph.users[var]})
    results: dict[Weight | None, list[Var]] = {}
    while pending:
        step = graph.program.steps[heapq.heappop(pending)]
        if len(step.outputs) != 1 or (output := step.outputs[0]) in terms:
            continue
        term = _next_term(graph, step, terms, z)
        if term is None or shape(output) not in (shape(z)[:-1], (*shape(z)[:-1], 1), shape(z)):
            continue
        if term.complete:
            term = dataclasses.replace(term, rounded=term.rounded or dtype(output) != jnp.float32)
            results.setdefault(term.weight, []).append(output)
        terms[output] = term
        for user in graph.users[output]:
            heapq.heappush(pending, graph.position[user])
    return results


def find_norms(graph: Graph, misses: dict[Var, str]) -> Iterator[Norm]:
    """Every RMSNorm in the program. `misses` gets the flaw of each that is only nearly one."""
    for step in graph.program.steps:
        power = _exponent(graph, step)
        if power not in (0.5, -0.5) or not (found := _statistic(graph, step.inputs[0])):
            continue
        try:
            eps = _eps(found, step.outputs[0])
            if not (results := _results(graph, found.z, step, power)):
                raise Miss("the rows are not divided by their own root mean square")
            yield Norm(found.z, found.squares, eps, results)
        except Miss as miss:
            misses[found.z] = str(miss)
