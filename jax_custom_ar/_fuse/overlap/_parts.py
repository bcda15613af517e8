"""Cuts the rows into parts, from the matmuls before an exchange to wherever all rows are needed."""

import dataclasses
import functools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Var

from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._row_call import RowCall
from jax_custom_ar._call._source import PLAIN
from jax_custom_ar._ir._graph import Graph, dtype, is_reshape, shape
from jax_custom_ar._ir._program import Step, Value, variables
from jax_custom_ar._ir._ties import Ties, after_reshape, params_for, ties_of
from jax_custom_ar._rules._products import is_matmul

# The steps that take a part, and that put parts together. Their parameter `firsts` has the index of
# each part's first element, if parts are contiguous.
PART, WHOLE = "part", "whole"


class Cut(NamedTuple):
    """A dimension, taken as `runs` equal runs. A part has its share of each."""

    dim: int
    runs: int


_Cuts = list[Cut | None]  # of a step's inputs, and then of its outputs


def _call_ties(step: Step, call: Call) -> Ties | None:
    """A row goes with a row, whether an array has all ranks' rows or one's share."""
    plain = call.source == PLAIN and not call.ranks.shard_residual and call.ranks.stacked is None
    if type(call) not in (Call, RowCall) or not plain or (call.quant and call.quant.tiled):
        return None
    if isinstance(call, RowCall) and call.totals:
        return None
    rank = len(shape(step.inputs[0]))

    def names(value: Value) -> list[int | None]:
        sizes = shape(value)
        return [d if len(sizes) >= rank > d + 1 and n > 1 else None for d, n in enumerate(sizes)]

    return Ties([*map(names, step.inputs)], [*map(names, step.outputs)])


def _cuts(step: Step, value: Value, cut: Cut, pieces: int) -> _Cuts | None:
    """The cuts of all of the step's arrays that go with this one, if it then works on each part."""
    values = [*step.inputs, *step.outputs]
    if any(shape(own) and not isinstance(own, Var) for own in values):
        return None
    if is_reshape(step):
        moved = [after_reshape(shape(value), shape(other), *cut, pieces) for other in values]
        return [Cut(*own) for own in moved if own] if all(moved) else None
    call = step.params.get("call")
    ties = _call_ties(step, call) if isinstance(call, Call) else ties_of(step)
    if ties is None:
        return None
    every = [*ties.operands, *ties.results]
    name, *others = {names[cut.dim] for v, names in zip(values, every, strict=True) if v is value}
    if name is None or others or not all(name in names for names in ties.results):
        return None
    run = shape(value)[cut.dim] // cut.runs
    dims = [names.index(name) if name in names else None for names in every]
    if any(d is not None and shape(v)[d] % run for v, d in zip(values, dims, strict=True)):
        return None
    return [
        None if d is None else Cut(d, shape(v)[d] // run) for v, d in zip(values, dims, strict=True)
    ]


def _first_cut(step: Step, pieces: int) -> Cut | None:
    """The outermost, whose parts are most likely to be contiguous."""
    ranks, sizes = step.params["call"].ranks, shape(step.inputs[0])
    for dim, size in enumerate(sizes[:-1]):
        shared = ranks.divides and ranks.halves != "gather" and dim == ranks.dimension
        if size % ((runs := ranks.world if shared else 1) * pieces) == 0:
            return Cut(dim, runs)
    return None


def _shape_of_part(sizes: Shape, cut: Cut | None, share: int, pieces: int) -> Shape:
    return tuple(n // pieces * share if cut and d == cut.dim else n for d, n in enumerate(sizes))


def is_view(step: Step) -> bool:
    return is_reshape(step) or step.name == "pvary"


def _is_contiguous(value: Value, cut: Cut) -> bool:
    return math.prod(shape(value)[: cut.dim]) * cut.runs == 1


def _in_runs(x: jax.Array, cut: Cut) -> jax.Array:
    return x.reshape(*x.shape[: cut.dim], cut.runs, -1, *x.shape[cut.dim + 1 :])


def _take(cut: Cut, first: int, share: int, pieces: int, x: jax.Array) -> jax.Array:
    unit = x.shape[cut.dim] // cut.runs // pieces
    part = lax.slice_in_dim(_in_runs(x, cut), first * unit, (first + share) * unit, 1, cut.dim + 1)
    return part.reshape(_shape_of_part(x.shape, cut, share, pieces))


def _join(cut: Cut, sizes: Shape, *parts: jax.Array) -> jax.Array:
    return lax.concatenate([_in_runs(part, cut) for part in parts], cut.dim + 1).reshape(sizes)


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Steps that can each run on parts of the rows, in order."""

    steps: dict[Step, _Cuts]
    pieces: int

    def _each(self, step: Step) -> list[Any]:
        return [*zip((*step.inputs, *step.outputs), self.steps[step], strict=True)]

    def copied_bytes(self, graph: Graph) -> float:
        """Those of the arrays that are put together again."""

        def share(var: Var) -> float:
            """XLA joins parts inside an elementwise reader, which slows that down."""
            users = [
                s for own in graph.copies(var) for s in graph.users[own] if s not in self.steps
            ]
            stored = var in graph.outputs or any(
                is_matmul(graph, s) or "call" in s.params for s in users
            )
            return 1 if stored else bool(users) / 2

        def is_in_place(step: Step, var: Var, cut: Cut) -> bool:
            call = step.params.get("call")
            return bool(
                call
                and call.has_epilogue
                and not call.ranks.has_owners
                and _is_contiguous(var, cut)
            )

        makers = (step for step in self.steps if not is_view(step))
        made = ((s, var, cut) for s in makers for var, cut in self._each(s)[len(s.inputs) :])
        copied = (var for step, var, cut in made if not is_in_place(step, var, cut))
        return sum(share(var) * math.prod(shape(var)) * dtype(var).itemsize for var in copied)

    def in_parts(self, shares: Sequence[int], exchanges: Container[Step]) -> dict[Step, Step]:
        """New steps that make the same values, each with the one that it comes from.

        All parts come to one exchange before any goes on to the next.
        """
        total, parts = sum(shares), dict[tuple[Value, Cut | None], list[Var]]()
        before = [sum(shares[:at]) for at in range(len(shares))]
        stages: dict[Value, int] = {}
        made: list[tuple[tuple[int, int], Step, Step]] = []

        def new_parts(value: Value, cut: Cut) -> list[Var]:
            sizes = (_shape_of_part(shape(value), cut, share, total) for share in shares)
            return parts.setdefault((value, cut), [Var(value.aval.update(shape=s)) for s in sizes])

        def firsts(value: Value, cut: Cut) -> list[int]:
            unit = math.prod(shape(value)) // total
            return [unit * earlier for earlier in before] if _is_contiguous(value, cut) else []

        for step in self.steps:
            stage = max(stages.get(value, 0) for value in variables(step.inputs))
            stages |= dict.fromkeys(step.outputs, stage + (step in exchanges))
            inputs, outputs = (
                self._each(step)[own]
                for own in (slice(len(step.inputs)), slice(len(step.inputs), None))
            )
            for value, cut in inputs:
                if not cut or (value, cut) in parts:
                    continue
                for at, var in enumerate(new_parts(value, cut)):
                    take = functools.partial(_take, cut, before[at], shares[at], total)
                    part = step.made_up(
                        PART, take, [value], var, firsts=firsts(value, cut)[at : at + 1]
                    )
                    made.append(((-1, at), part, step))
            for at, results in enumerate(zip(*(new_parts(*own) for own in outputs), strict=True)):
                eqn = step.eqn.replace(params=params_for(step, [*map(shape, results)]))
                own = tuple(parts[value, cut][at] if cut else value for value, cut in inputs)
                made.append(((stage, at), Step(eqn, own, results), step))
            for var, cut in outputs:
                join = functools.partial(_join, cut, shape(var))
                whole = step.made_up(WHOLE, join, parts[var, cut], var, firsts=firsts(var, cut))
                made.append(((len(self.steps), 0), step if is_view(step) else whole, step))
        return {new: old for _, new, old in sorted(made, key=lambda each: each[0])}


def _leading_to(
    graph: Graph, value: Value, cut: Cut, pieces: int, taken: Container[Step]
) -> dict[Step, _Cuts]:
    """The steps from the matmuls that make `value` on."""
    step = graph.maker(value)
    if not step or step in taken or "call" in step.params:
        return {}
    if not (cuts := _cuts(step, value, cut, pieces)):
        return {}
    found: dict[Step, _Cuts] = {}
    for operand, own in zip(step.inputs, cuts, strict=False) if not is_matmul(graph, step) else ():
        if own and isinstance(operand, Var) and graph.has_one_use(operand):
            found |= _leading_to(graph, operand, own, pieces, taken)
    return found | {step: cuts} if found or is_matmul(graph, step) else {}


def stretch_around(
    graph: Graph, exchange: Step, pieces: int, exchanges: Container[Step], taken: Container[Step]
) -> Stretch | None:
    """The longest that holds `exchange` and none of `taken`, and ends in matmuls or exchanges."""
    x, cut = exchange.inputs[0], _first_cut(exchange, pieces)
    if not (cut and (cuts := _cuts(exchange, x, cut, pieces))):
        return None
    first = _leading_to(graph, x, cut, pieces, taken) | {exchange: cuts}
    steps: dict[Step, _Cuts] = {}
    known: dict[Var, Cut | None] = {}
    late: set[Var] = set()  # made of all the rows of a value of the stretch
    for step in graph.program.steps[min(map(graph.position.__getitem__, first)) :]:
        inputs = variables(step.inputs)
        read = [var for var in inputs if var in known]
        found = first.get(step)
        if not found and read and late.isdisjoint(inputs) and step not in taken:
            found = _cuts(step, read[0], known[read[0]], pieces)  # type: ignore[arg-type]
        pairs = zip(step.inputs, found or (), strict=False)
        if found and all(known.get(v, own) == own for v, own in pairs if isinstance(v, Var)):
            steps[step] = found
            known.update(zip(step.outputs, found[len(step.inputs) :], strict=True))
        elif read or not late.isdisjoint(inputs):
            late.update(step.outputs)
    needed: set[Value] = set()
    for step in [*reversed(steps)]:
        if is_matmul(graph, step) or step in exchanges or not needed.isdisjoint(step.outputs):
            needed.update(variables(step.inputs))
        else:
            del steps[step]
    return Stretch(steps, pieces) if exchange in steps else None
