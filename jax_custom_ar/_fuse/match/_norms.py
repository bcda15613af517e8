"""Finds RMSNorms and LayerNorms by their algebra, in any order of their factors and casts."""

import dataclasses
import heapq
import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._fuse.match._statistics import (
    Statistic,
    eps_of,
    exponent,
    keeps_rows,
    less_its_mean,
    statistic,
)
from jax_custom_ar._ir._graph import (
    Graph,
    Miss,
    dtype,
    is_rounding,
    shape,
)
from jax_custom_ar._ir._program import Step, Value


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    vector: Value
    offset: float
    rounded_before: bool
    bias: Value | None = None  # a LayerNorm's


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
    """The norm of `z`. `results` are the values that equal it, by the weight that they carry.

    Attributes:
      centred: whether it is a LayerNorm.
      psum: the sum of the squares over ranks, if they share out the columns.
    """

    z: Var
    squares: Var  # their sum in each row
    eps: float | Value
    results: dict[Weight | None, list[Var]]
    centred: bool = False
    psum: Step | None = None

    @property
    def weights(self) -> list[Weight | None]:
        """The keys of `results`, those that leave the least to do first."""
        return sorted(self.results, key=lambda w: 2 if w is None else w.bias is None)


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


def _with_bias(graph: Graph, step: Step, terms: dict[Var, _Term], z: Var) -> _Term | None:
    for value, other in (step.inputs, step.inputs[::-1]):
        term = terms.get(value) if isinstance(value, Var) else None
        bias = graph.vector(other, shape(z)[-1])
        if term and term.complete and term.weight and not term.weight.bias and bias:
            return dataclasses.replace(term, weight=dataclasses.replace(term.weight, bias=bias))
    return None


def _next_term(graph: Graph, step: Step, terms: dict[Var, _Term], found: Statistic) -> _Term | None:
    z = found.z

    def term_of(value: Value) -> _Term | None:
        if isinstance(value, Var) and value in terms:
            return terms[value]
        copied = graph.behind(value, lambda step: _copies(graph, step) and z not in step.outputs)
        if (less_its_mean(graph, value) if found.centred else copied) is z:
            return _Term(rows=1)
        return _Term() if graph.constant(value) == 1 else None

    first = term_of(step.inputs[0])
    if is_rounding(step) or (first and not first.rows and keeps_rows(step)):
        return first
    if first == _Term(root=1) and exponent(graph, step) == -1:
        return _Term(root=-1)
    if step.name == "add" and found.centred:
        return _with_bias(graph, step, terms, z)
    if step.name not in ("mul", "div"):
        return None
    second = term_of(step.inputs[1])
    if step.name == "div":
        second = _Term(root=-1) if second == _Term(root=1) else None
    if any(term and term.weight and term.weight.bias for term in (first, second)):
        return None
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


def _results(
    graph: Graph, found: Statistic, root: Step, power: float
) -> dict[Weight | None, list[Var]]:
    """Follows the root forwards, in program order, for as long as it stays a product."""
    z, terms = found.z, {root.outputs[0]: _Term(root=2 * power)}
    rows = graph.copies(z)
    if found.centred:
        rows = [
            c for v in rows for s in graph.users[v] for out in s.outputs for c in graph.copies(out)
        ]
    for step in (user for value in rows for user in graph.users[value]):
        # Some models scale the rows by the weight first.
        if step.name == "mul" and (early := _next_term(graph, step, {}, found)) and early.weight:
            terms[step.outputs[0]] = early
    pending = sorted({graph.position[user] for var in terms for user in graph.users[var]})
    results: dict[Weight | None, list[Var]] = {}
    while pending:
        step = graph.program.steps[heapq.heappop(pending)]
        if len(step.outputs) != 1 or (output := step.outputs[0]) in terms:
            continue
        term = _next_term(graph, step, terms, found)
        if term is None or shape(output) not in (shape(z)[:-1], (*shape(z)[:-1], 1), shape(z)):
            continue
        if term.complete:
            term = dataclasses.replace(term, rounded=term.rounded or dtype(output) != jnp.float32)
            results.setdefault(term.weight, []).append(output)
        terms[output] = term
        for user in graph.users[output]:
            heapq.heappush(pending, graph.position[user])
    return results


def find_norms(graph: Graph, misses: dict[Var, str], sharded: bool = False) -> Iterator[Norm]:
    """Every norm of whole rows, or else of `sharded` ones. `misses` gets each near one's flaw."""
    for step in graph.program.steps:
        power = exponent(graph, step)
        if power not in (0.5, -0.5) or not (found := statistic(graph, step.inputs[0])):
            continue
        if bool(found.psum) != sharded:
            continue
        try:
            eps = eps_of(found, step.outputs[0])
            if not (results := _results(graph, found, step, power)):
                raise Miss("the rows are not divided by their own root mean square")
            yield Norm(found.z, found.squares, eps, results, found.centred, found.psum)
        except Miss as miss:
            misses[found.z] = str(miss)
