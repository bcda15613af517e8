"""Mends the chain that a scan's carry cuts in two.

A layer ends with a sum, and the next one starts with the norm of the carry. So each iteration also
computes the next one's norm, and carries that. The first norm comes before the scan. The last
iteration's is the model's final norm, if that has the same form. Otherwise nothing reads it, so it
may be only arithmetic.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._fuse._scans import Carry, Scan
from jax_custom_ar._fuse.match._fp8 import find_fp8
from jax_custom_ar._fuse.match._norms import Norm, Weight, find_norms
from jax_custom_ar._fuse.match._split import typed
from jax_custom_ar._ir._graph import (
    ADDS,
    PLACEMENTS,
    Graph,
    Miss,
    dtype,
    is_rounding,
    shape,
)
from jax_custom_ar._ir._program import (
    Step,
    Value,
    equations,
    may_sum,
    renamed,
    variables,
)
from jax_custom_ar._ir._row_growth import grow
from jax_custom_ar._ir._row_steps import REDUCTIONS, size
from jax_custom_ar._rules._transposes import varying

# What a norm reads of each layer's parameters is copied, so it may be at most this many rows.
_ROWS_COPIED = 4
_OF_LAX = {value.name for value in vars(lax).values() if isinstance(value, Primitive)}
_ARITHMETIC = _OF_LAX - {"while"} | {
    "jit",
    "custom_jvp_call",
    "name",
    "pvary",
    "add_any",
    *PLACEMENTS,
}


@dataclasses.dataclass(frozen=True)
class Head:
    """The part of a body that makes `results` from its inputs. `norm` is among them, if known."""

    norm: Norm | None
    weight: Weight | None
    results: tuple[Var, ...]
    steps: tuple[Step, ...]


def _read_results(graph: Graph, norm: Norm, weight: Weight | None) -> list[Var]:
    """The values of the norm that something reads, other than to round them."""
    results = norm.results[weight]
    read = [y for y in results if y in graph.outputs or not all(map(is_rounding, graph.users[y]))]
    firsts = (
        graph.behind(y, lambda s: is_rounding(s) and dtype(s.inputs[0]) == dtype(s.outputs[0]))
        for y in read
    )
    return list(dict.fromkeys(variables(firsts)))


def _added(graph: Graph, z: Var) -> list[Value]:
    """`z`, or the two values that it is the sum of."""
    add = graph.maker(z, *ADDS)
    return [graph.origin(value) for value in add.inputs] if add else [z]


def _is_arithmetic(step: Step) -> bool:
    """Whether the step leaves no trace, on whatever values, if its result is unused."""
    known = all(eqn.primitive.name in _ARITHMETIC for eqn in equations(step.eqn))
    return known and not step.eqn.effects and not step.placed and not may_sum(step.eqn)


def _norms_of_carries(
    graph: Graph, carried: set[Var]
) -> Iterator[tuple[Norm, Weight | None, list[Var]]]:
    for norm in find_norms(graph, {}):
        parts = _added(graph, norm.z)
        if not carried.issuperset(variables(parts)) or len(variables(parts)) < len(parts):
            continue
        weight = norm.weights[0]
        results = [norm.z] * (norm.z not in carried) + _read_results(graph, norm, weight)
        results += [norm.squares] * (not norm.centred)  # for a backward pass that is traced already
        try:
            fp8 = find_fp8(graph, norm.results[weight])
            results += fp8.results if fp8 else ()
        except Miss:
            pass  # The cast is left unfused.
        yield norm, weight, results


def _rows_of_carry(graph: Graph, scan: Scan, var: Var) -> list[Var]:
    """What a row program could make of a carry, if that takes a reduction."""
    if getattr(var.aval, "dtype", None) not in FLOATS or not shape(var) or size(var) == 0:
        return []
    growth = grow(graph, var)
    needs = {s: graph.upstream(growth.operands(s), lambda _: False) for s in growth.steps}
    dear = [s for s, earlier in needs.items() if not _is_cheap(scan, [*earlier, s], shape(var)[-1])]
    growth.drop(dear, "it cannot come an iteration early")
    reduces = any(step.name in REDUCTIONS for step in growth.steps)
    return [y for y in growth.stored if y is not var] * reduces


def _is_cheap(scan: Scan, steps: Sequence[Step], columns: int) -> bool:
    read = {var for step in steps for var in variables(step.inputs)} & scan.slices.keys()
    small = all(size(var) <= _ROWS_COPIED * columns for var in read)
    # Over rows that are split, a reduction is one more collective.
    reductions = (
        step for step in steps if step.name.startswith("reduce_") and "axes" in step.params
    )
    by_row = all({*s.params["axes"]} <= {len(shape(s.inputs[0])) - 1} for s in reductions)
    return small and by_row and all(map(_is_arithmetic, steps))


def _cheap_heads(scan: Scan) -> Iterator[Head]:
    graph, carried = Graph(scan.body), {carry.input for carry in scan.carries}
    for norm, weight, results in _norms_of_carries(graph, carried):
        steps = graph.upstream(results, lambda _: False)
        if _is_cheap(scan, steps, shape(norm.z)[-1]):
            yield Head(norm, weight, tuple(results), tuple(steps))
    for var in (carry.input for carry in scan.carries):
        if results := _rows_of_carry(graph, scan, var):
            yield Head(None, None, tuple(results), tuple(graph.upstream(results, lambda _: False)))


@dataclasses.dataclass(frozen=True)
class Ending:
    """What a norm after the scan shares with a head. `results` gives the head's value for each."""

    results: dict[Var, Var]
    slices: dict[Var, Value]  # its weight, for the slice that is the head's


def _final_slices(scan: Scan, ours: Weight, theirs: Weight, outer: Graph) -> dict[Any, Value]:
    """The arrays of `theirs`, after the scan, if each can take the place of a slice in `ours`."""
    forms = [(w.offset, w.rounded_before, w.bias is None) for w in (ours, theirs)]
    pairs = [(ours.vector, theirs.vector)]
    pairs += [(ours.bias, theirs.bias)] if ours.bias and theirs.bias else []

    def fits(a: Value, b: Value) -> bool:
        types = [(dtype(v), typed(v)[-1], varying(v.aval)) for v in (a, b)]
        sliced = isinstance(a, Var) and a in scan.slices
        return sliced and types[0] == types[1] and outer.ready_before(scan.step, b)

    distinct = ours.vector is not ours.bias
    return dict(pairs) if forms[0] == forms[1] and distinct and all(fits(*p) for p in pairs) else {}


def _ending(scan: Scan, head: Head, outer: Graph) -> Ending:
    if head.norm is None:
        return Ending({}, {})
    last = {carry.input: carry.last for carry in scan.carries}
    parts = Counter(last[var] for var in variables(_added(Graph(scan.body), head.norm.z)))
    own = [y for y in head.results if y in head.norm.results[head.weight]]
    # Whatever its eps and weight, a norm of the same rows has the same sum of squares.
    results: dict[Var, Var] = {}
    for norm in find_norms(outer, {}):
        added, weight = _added(outer, norm.z), norm.weights[0]
        if len(added) != parts.total() or Counter(variables(added)) != parts:
            continue
        if norm.centred != head.norm.centred:
            continue
        alike = (norm.z.aval, norm.squares.aval) == (head.norm.z.aval, head.norm.squares.aval)
        if alike and not norm.centred:
            results[norm.squares] = head.norm.squares
        if not isinstance(norm.eps, float) or norm.eps != head.norm.eps:
            continue
        slices = _final_slices(scan, head.weight, weight, outer) if weight and head.weight else {}
        if (weight or head.weight) and not slices:
            continue
        results |= {
            y: v for y in _read_results(outer, norm, weight) for v in own if y.aval == v.aval
        }
        if len(added) > 1 and norm.z.aval == head.norm.z.aval:
            results[norm.z] = head.norm.z
        return Ending(results, slices)
    return Ending(results, {})


def heads(scan: Scan) -> Iterator[Head]:
    """Each norm of the carry, and then each other function of its rows, that could come early."""
    length = scan.step.params["length"]
    if isinstance(length, int) and length:
        yield from _cheap_heads(scan)


def _ahead(reverse: bool, stacked: jax.Array, final: jax.Array | None = None) -> jax.Array:
    """Each iteration's slice, one iteration early. The last iteration gets `final`."""
    end = (
        (stacked[-1:] if reverse else stacked[:1])
        if final is None
        else final.reshape(1, *stacked.shape[1:])
    )
    return jnp.concatenate([end, stacked[:-1]] if reverse else [stacked[1:], end])


def rotated(scan: Scan, head: Head, outer: Graph) -> Scan:
    """The scan with `head` an iteration early. `outer` is the program that it is a step of."""
    reverse, like, end = scan.step.params["reverse"], scan.step, _ending(scan, head, outer)
    hoisted = outer.needed_after(like, end.slices.values())
    read = {var for step in head.steps for var in variables(step.inputs)}
    first: dict[Var, Value] = scan.constants | {c.input: c.first for c in scan.carries}
    following: dict[Var, Value] = {carry.input: carry.output for carry in scan.carries}
    before = [*hoisted]
    slices = dict(scan.slices)
    known = scan.as_traced.constants
    for var in (var for var in known if var in read):
        first[var] = outside = Var(var.aval)
        before.append(like.made_up("constant", partial(jnp.asarray, known[var]), [], outside))
    for var, stacked in ((var, v) for var, v in scan.slices.items() if var in read):
        one, ahead, sliced = Var(var.aval), Var(stacked.aval), Var(var.aval)
        final = [end.slices[var]] if var in end.slices else []
        before.append(
            like.made_up("first slice", lambda xs: xs[-1 if reverse else 0], [stacked], one)
        )
        before.append(like.made_up("shifted", partial(_ahead, reverse), [stacked, *final], ahead))
        first[var], following[var], slices[sliced] = one, sliced, ahead
    before += renamed(head.steps, first)
    tail = renamed(head.steps, following)
    carries = {var: Carry(first[var], var, following[var], Var(var.aval)) for var in head.results}
    steps = [step for step in scan.steps if carries.keys().isdisjoint(step.outputs)]
    after = [
        like.made_up("copy", lambda x: x, [carries[v].last], y) for y, v in end.results.items()
    ]
    return scan.replace(
        steps=(*steps, *tail),
        carries=(*scan.carries, *carries.values()),
        slices=slices,
        before=tuple(before),
        after=tuple(after),
        replacing={step: [] for step in (*hoisted, *map(outer.maker, end.results))},
        early=head.results,
    )
