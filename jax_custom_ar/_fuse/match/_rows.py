"""Gives each sum that no named call takes a row program, or else a plain all-reduce."""

import math
from collections.abc import Callable, Collection, Sequence

from jax.extend.core import Var

from jax_custom_ar._call._row_program import MAX_INSTRUCTIONS
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._chain import Chain, check_derivative
from jax_custom_ar._fuse.match._matmuls import stored
from jax_custom_ar._fuse.match._split import NoSum, sums_columns
from jax_custom_ar._fuse.match._sums import Addition, check_sum, is_sum, total
from jax_custom_ar._ir._graph import Graph, Miss, shape
from jax_custom_ar._ir._program import MATMULS, PSUMS, SCATTER, Step, variables
from jax_custom_ar._ir._row_growth import Growth, grow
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
    return sums_columns(step) and not batched


def _may_start(step: Step) -> bool:
    """A matmul over rows, or a sum along a dimension, is rarely one over ranks."""
    if step.name in MATMULS:
        return is_sum(step) and sums_columns(step)
    return is_sum(step) and (step.name != "reduce_sum" or "psum" in step.params)


def _suits_a_program(value: Var, found: Addition) -> bool:
    if not shape(value):
        return False
    *rows, columns = shape(value)
    nbytes = columns * found.dtype.itemsize
    long_enough = nbytes >= _SHORTEST_ROW_BYTES or math.prod(rows) <= _MOST_SHORT_ROWS
    return nbytes % _WORD_BYTES == 0 and nbytes <= _LONGEST_ROW_BYTES and long_enough


class _Finder:
    """No two calls share a step, and none comes before what it reads.

    Attributes:
      claimed: the steps that a call computes, or has moved in front of itself.
      given: the calls' results.
    """

    def __init__(self, graph: Graph, others: Sequence[Chain]) -> None:
        self.graph, self.claimed, self.given = graph, set[Step](), set[Var]()
        for chain in others:
            self.claim(chain)

    def claim(self, chain: Chain) -> None:
        early = self.graph.needed_after(chain.anchor(self.graph), chain.values)
        self.claimed.update(chain.original(self.graph).steps, early)
        self.given.update(chain.results)

    def is_free(self, step: Step) -> bool:
        return step not in self.claimed

    def _late(self, growth: Growth, anchor: Step) -> list[Step]:
        """The steps that read what cannot be had where the call would go."""

        def is_ready(value: Var) -> bool:
            early = self.graph.needed_after(anchor, [value])
            moves_a_call = any(not self.given.isdisjoint(step.outputs) for step in early)
            return not moves_a_call and self.graph.ready_before(anchor, value)

        return [s for s in growth.steps if not all(map(is_ready, variables(growth.operands(s))))]

    def _rows(self, growth: Growth, start: Start) -> Rows | None:
        """The program for as much of `growth` as one call can take, and gains by."""
        growth.drop(growth.steps[MAX_INSTRUCTIONS:], "it has too many operations")
        while growth.computes:
            results = growth.stored
            anchor = self.graph.maker(results[0])
            assert anchor is not None
            if late := self._late(growth, anchor):
                growth.drop(late, "its other operand is computed after a later sum")
                continue
            spans = growth.needed_for(results)
            rows = write(self.graph, start, spans, results, self.is_free, merges=True)
            whole = sum(result.number == 1 for result in rows.program.results.values())
            reason = rows.program.why_too_large()
            if not reason and whole <= _MOST_WHOLE_RESULTS:
                return rows
            growth.drop(growth.steps[-1:], reason or "the call would store too many arrays")
        return None

    def with_program(self, value: Var, found: Addition) -> Chain | None:
        if not _suits_a_program(value, found):
            return None
        growth = grow(self.graph, value, self.is_free)
        rows = self._rows(growth, Start(value, found.dtype, tuple(v for v, _ in found.others)))
        if rows is None:
            return None
        # The shape with the most dimensions lets the most operands stay as small as they are.
        whole = (shape(var) for var, span in growth.spans.items() if span == 1)
        frames = [sizes for sizes in whole if sizes[-1:] == shape(value)[-1:]]
        frame = frames[0] if found.terms[0].scatters else max(frames, key=_long_dimensions)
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
            notes=notes,
        )


def _long_dimensions(sizes: Sequence[int]) -> int:
    return sum(n > 1 for n in sizes)


def _looks_row_wise(step: Step) -> bool:
    """Whether a reader might expect it in the call, as they would not a matmul or a loop."""
    simple = len(step.outputs) == 1 and not any(name.endswith("jaxpr") for name in step.params)
    return simple and step.call is None and step.name not in (*MATMULS, *PSUMS, SCATTER)


def find_row_chains(
    graph: Graph,
    others: Sequence[Chain],
    taken: Collection[Step],
    training: bool,
    check: Callable[[Chain], object],
) -> tuple[list[Chain], dict[Step, str]]:
    """A chain for each sum that is not `taken`, and why the rest are left to XLA.

    Args:
      others: the chains that have a call already.
      training: rules out programs, since the derivative would compute their values again.
      check: gives a chain's axes, or None if only XLA will know. Raises `Miss` if it has no call.
    """
    finder, chains, seen = _Finder(graph, others), list[Chain](), set(taken)
    reasons: dict[Step, str] = {}
    # Of two sums that meet, the later can read the other's result, and so takes what follows.
    for step in reversed(graph.program.steps):
        if step in seen or not _may_start(step):
            continue
        value, found = total(graph, step, not training, finder.is_free)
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
        program = None if training else finder.with_program(value, found)
        for chain in filter(None, (program, plain if alone else None)):
            try:
                if training:
                    check_derivative(graph, chain)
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
