"""Gives each sum that no named call takes a row program, or else a plain all-reduce."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jax.extend.core import Var

from jax_custom_ar._call._row_program import MAX_INSTRUCTIONS, MAX_TOTALLED_ROW_BYTES, MAX_TOTALS
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._matmuls import stored
from jax_custom_ar._fuse.match._split import NoSum, gives_rows
from jax_custom_ar._fuse.match._sums import Addition, check_sum, is_sum, total
from jax_custom_ar._ir._graph import Graph, Miss, is_rounding, shape
from jax_custom_ar._ir._program import MATMULS, PSUMS, SCATTER, Step, free_axes, variables
from jax_custom_ar._ir._row_growth import Growth, grow
from jax_custom_ar._ir._row_steps import is_free_to_read
from jax_custom_ar._ir._row_writer import Rows, Start, write

# A program's kernel gives each row a team of threads, which holds it in registers. A plain sum is
# cut wherever suits it, so it is the better call for rows that are ragged, long, or many and short.
_WORD_BYTES, _SHORTEST_ROW_BYTES, _LONGEST_ROW_BYTES = 16, 512, 32 << 10
_MOST_SHORT_ROWS = 64
# Each result is written and read again, where XLA might have kept it in registers.
_MOST_WHOLE_RESULTS = 3


def _gains_alone(graph: Graph, step: Step) -> bool:
    """Whether the sum is worth a call even if nothing else runs in that."""
    if step.name in PSUMS:
        manual = step.inputs[0].aval.sharding.mesh.manual_axes  # type: ignore[attr-defined]
        return set(step.params["axes"]) <= set(manual)  # Under `vmap`, `psum` exchanges nothing.
    if step.name == "gather":
        table = stored(graph, _split.inputs(graph, step)[0])
        return table is not None and len(shape(step.outputs[0])) > 1  # an embedding
    batched = step.name == "dot_general" and step.params["dimension_numbers"][1][0]
    return gives_rows(graph, step) and not batched


def _may_start(graph: Graph, step: Step) -> bool:
    """A matmul over rows, or a sum along a dimension, is rarely one over ranks."""
    if step.name in MATMULS:
        return is_sum(step) and gives_rows(graph, step)
    return is_sum(step) and (step.name != "reduce_sum" or "psum" in step.params)


def suits_a_program(value: Var, kind: Any) -> bool:
    """Whether a kernel takes its rows, if they travel in that dtype."""
    if not shape(value):
        return False
    *rows, columns = shape(value)
    nbytes = columns * kind.itemsize
    long_enough = nbytes >= _SHORTEST_ROW_BYTES or math.prod(rows) <= _MOST_SHORT_ROWS
    return nbytes % _WORD_BYTES == 0 and nbytes <= _LONGEST_ROW_BYTES and long_enough


def _most_totals(value: Var, found: Addition) -> int:
    """After a `psum`, other axes may still split the rows, and nothing would add their totals."""
    fits = shape(value)[-1] * found.dtype.itemsize <= MAX_TOTALLED_ROW_BYTES
    return MAX_TOTALS * (fits and not (found.terms[0].written and any(free_axes(value.aval))))


class _Finder:
    """No two calls share a step, and none comes before what it reads.

    Attributes:
      claimed: the steps that a call computes, or has moved in front of itself, and its position.
      given: the calls' results, and the same.
      replaced, read: as in `Growth`.
    """

    def __init__(self, graph: Graph, others: Sequence[Bundle]) -> None:
        self.graph, self.claimed, self.given = graph, dict[Step, int](), dict[Var, int]()
        self.replaced, self.read = set[Step](), set[Var]()
        for bundle in others:
            self.claim(bundle)

    def claim(self, call: Bundle | Chain) -> None:
        if isinstance(call, Chain) and call.rows:
            self.replaced |= call.rows.steps - call.rows.shared
        self.read.update(variables(call.values))
        anchor = call.anchor(self.graph)
        at, early = self.graph.position[anchor], self.graph.needed_after(anchor, call.values)
        for step in (*call.original(self.graph).steps, *early):
            self.claimed[step] = min(at, self.claimed.get(step, at))
        self.given |= dict.fromkeys(call.results, at)

    def is_free(self, step: Step) -> bool:
        return step not in self.claimed

    def _may_read_behind(self, step: Step) -> bool:
        """Also behind a widening of what another call gives."""
        of_a_result = is_free_to_read(step) and any(
            var in self.given for var in variables(step.inputs[:1])
        )
        return self.is_free(step) or of_a_result

    def _anchor(self, made: Collection[Var]) -> Var:
        """The last value that is made before anything else needs one.

        A call in its place can read the most, such as the next block's modulation.
        """
        position = self.graph.position
        own = {step: var for var in made if (step := self.graph.maker(var))}
        others = (step for var in made for step in self.graph.users[var] if step not in own)
        needed = (min(position[step], self.claimed.get(step, position[step])) for step in others)
        limit = min(needed, default=len(position))
        return own[max((step for step in own if position[step] < limit), key=position.__getitem__)]

    def _late(self, growth: Growth, anchor: Step) -> list[Step]:
        """The steps that read what cannot be had where the call would go."""
        at = self.graph.position[anchor]

        def is_ready(value: Var) -> bool:
            early = self.graph.needed_after(anchor, [value])
            read = variables([value, *(v for step in early for v in step.inputs)])
            moves_a_call = any(var in self.given for step in early for var in step.outputs)
            waits = any(self.given.get(var, -1) >= at for var in read)
            return not (moves_a_call or waits) and self.graph.ready_before(anchor, value)

        return [s for s in growth.steps if not all(map(is_ready, variables(growth.operands(s))))]

    def _rows(self, growth: Growth, start: Start) -> tuple[Rows, Var] | None:
        """The program for as much of `growth` as one call can take and gains by, and its place."""
        growth.drop(growth.steps[MAX_INSTRUCTIONS:], "it has too many operations")
        while growth.computes:
            results = growth.stored
            spans = growth.needed_for(results)
            place = self._anchor(spans)
            anchor = self.graph.maker(place)
            assert anchor is not None
            if late := self._late(growth, anchor):
                growth.drop(late, "its other operand is computed after a later sum")
                continue
            rows = write(self.graph, start, spans, results, self._may_read_behind, merges=True)
            stored = rows.program.results.values()
            whole = sum(i.number == 1 and i.operation == "result" for i in stored)
            reason = rows.program.why_too_large()
            if not reason and whole <= _MOST_WHOLE_RESULTS:
                return rows, place
            growth.drop(growth.steps[-1:], reason or "the call would store too many arrays")
        return None

    def _has_split_columns(self, growth: Growth, found: Addition) -> bool:
        """Whether a constraint says so of the sum, or of any array as large that goes with it."""
        graph, whole = self.graph, shape(next(iter(growth.spans)))
        read = (value for step in growth.steps for value in step.inputs)
        sums = (term.mix.result for term in found.terms)
        own = (v for v in (*sums, *growth.spans, *read) if shape(v) == whole)
        firsts = {*variables(graph.behind(value, is_rounding) for value in own)}
        readers = (step for var in firsts for y in graph.copies(var) for step in graph.users[y])
        return any(map(_split.splits_columns, readers))

    def with_program(self, value: Var, found: Addition) -> Chain | None:
        if not suits_a_program(value, found.dtype):
            return None
        growth = grow(self.graph, value, self.is_free, _most_totals(value, found))
        growth.replaced, growth.read = self.replaced, self.read
        if self._has_split_columns(growth, found):  # A plain reduce-scatter can leave them so.
            return None
        program = self._rows(growth, Start(value, found.dtype, tuple(v for v, _ in found.others)))
        if program is None:
            return None
        rows, place = program
        frame = shape(value) if found.terms[0].scatters else growth.finest_frame
        operands = dict(zip(rows.program.inputs, (o.value for o in rows.operands), strict=True))
        ends = (
            f"the call ends at {step.eqn.primitive.name}: {reason}"
            for step, reason in growth.refused.items()
            if _looks_row_wise(step) and self.is_free(step)
        )
        # There is nothing to explain once it has reached the next matmul.
        notes = () if any(s.name in MATMULS for s in growth.refused) else tuple(ends)[:1]
        return Chain(
            found.terms,
            found.dtype,
            operands,
            rows.results,
            rows=rows,
            rows_shape=frame,
            total=value,
            place=place,
            notes=notes,
        )


def _looks_row_wise(step: Step) -> bool:
    """Whether a reader might expect it in the call, as they would not a matmul or a loop."""
    simple = len(step.outputs) == 1 and not any(name.endswith("jaxpr") for name in step.params)
    return simple and step.call is None and step.name not in (*MATMULS, *PSUMS, SCATTER)


def find_row_chains(
    graph: Graph,
    others: Sequence[Bundle],
    taken: Collection[Step],
    check: Callable[[Chain], object],
) -> tuple[list[Chain], dict[Step, str]]:
    """A chain for each sum that is not `taken`, and why the rest are left to XLA.

    Args:
      others: the calls that there are already.
      check: gives a chain's axes, or None if only XLA will know. Raises `Miss` if it has no call.
    """
    finder, chains, seen = _Finder(graph, others), list[Chain](), set(taken)
    reasons: dict[Step, str] = {}
    # Of two sums that meet, the later can read the other's result, and so takes what follows.
    for step in reversed(graph.program.steps):
        if step in seen or not _may_start(graph, step):
            continue
        value, found = total(graph, step, finder.is_free)
        added = {f"added {i}": other for i, (other, _) in enumerate(found.others)}
        plain = Chain(found.terms, found.dtype, added, (value,))
        if not seen.isdisjoint(plain.sums) or not all(map(finder.is_free, plain.sums)):
            continue
        seen.update(plain.sums)
        alone = any(_gains_alone(graph, term.step) for term in found.terms)
        try:
            for term in found.terms:
                check_sum(term)
        except Miss as miss:
            reasons |= dict.fromkeys(plain.sums if alone else (), str(miss))
            continue
        program = finder.with_program(value, found)
        for chain in filter(None, (program, plain if alone else None)):
            try:
                check(chain)
            except NoSum:
                break
            except Miss as miss:
                reasons |= dict.fromkeys(plain.sums, str(miss))
                continue
            chains.append(chain)
            finder.claim(chain)
            break
    return chains[::-1], reasons
