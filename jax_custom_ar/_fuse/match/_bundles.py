"""Chains that share one call, as attention's query, key and value may.

XLA merges the sums of one input's matmuls into one collective, so a call for each would add some.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._sums import Term, check_sum, is_sum
from jax_custom_ar._ir._graph import Graph, Miss, dtype, is_rounding, shape
from jax_custom_ar._ir._program import Program, Step, Value

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, eq=False)
class Bundle:
    """The chains of one call, each some of its rows. The first has a norm, if any has."""

    chains: tuple[Chain, ...]

    @property
    def first(self) -> Chain:
        return self.chains[0]

    @property
    def sums(self) -> list[Step]:
        return [step for chain in self.chains for step in chain.sums]

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(value for chain in self.chains for value in chain.values)

    @property
    def results(self) -> tuple[Var, ...]:
        return tuple(var for chain in self.chains for var in chain.results)

    @property
    def shown(self) -> tuple[Var, ...]:
        return tuple(var for chain in self.chains for var in chain.shown)

    @property
    def may_gather(self) -> list[int]:
        """The places of the results that the call can gather, and at no more cost than XLA."""
        chain = self.first
        if self.chains[1:] or chain.written or not chain.has_epilogue:
            return []
        sent = jnp.dtype((chain.options or {}).get("norm_dtype", chain.dtype)).itemsize
        places = sorted(place for group in chain.gathered_together for place in group)
        return [
            i for i in places if chain.rows or chain.fp8 or dtype(chain.results[i]).itemsize >= sent
        ]

    def by_chain(self, items: Sequence[_T], of: str = "values") -> list[tuple[Chain, list[_T]]]:
        """Something for each of `values` or of `shown`, as a list for each chain."""
        rest = iter(items)
        return [(chain, [next(rest) for _ in getattr(chain, of)]) for chain in self.chains]

    def anchor(self, graph: Graph) -> Step:
        """The step in whose place the call goes."""
        return min((chain.anchor(graph) for chain in self.chains), key=graph.position.__getitem__)

    def original(self, graph: Graph) -> Program:
        return graph.between((*self.values, *self.first.recomputed), self.results)


def _input(graph: Graph, term: Term) -> object:
    """Equal for matmuls that sum over the same dimensions of one array."""
    side = 1 - _split.weight_side(term.mix)
    summed = term.step.params["dimension_numbers"][0][side]
    return graph.behind(term.inputs[side], is_rounding), tuple(summed)


def _is_plain(chain: Chain) -> bool:
    """Whether nothing but its weight tells the chain's rows from another's."""
    more = chain.fp8 or chain.centred or chain.pre_norm
    return len(chain.terms) == 1 and chain.operands.keys() <= {"weight"} and not more


def _fits(graph: Graph, bundle: Bundle, given: set[Var]) -> bool:
    """Whether the last of the chains can share the others' call."""
    first, last = bundle.first, bundle.chains[-1]
    rows = {(c.dtype, shape(c.residuals[0])[-1], c.undecided) for c in (first, last)}
    eps = {c.options.get("eps") for c in (first, last) if c.options is not None}
    if not (_is_plain(first) and _is_plain(last) and len(rows) == len(eps) == 1):
        return False
    anchor = bundle.anchor(graph)
    early = graph.needed_after(anchor, bundle.values)
    return all(graph.ready_before(anchor, value) for value in bundle.values) and not any(
        given.intersection(step.outputs) for step in early
    )


def find_bundles(
    graph: Graph, chains: Sequence[Chain], check: Callable[[Chain], object]
) -> Iterator[Bundle]:
    """`chains`, with each other and with sums that have no norm, where they can share a call.

    Args:
      check: as for `find_row_chains`.
    """
    owners = {step: chain for chain in chains for step in chain.sums}
    given = {var for chain in chains for var in chain.results}
    matmuls: dict[object, list[Term]] = {}
    for step in graph.program.steps:
        if step.name == "dot_general" and is_sum(step):
            terms = owners[step].terms if step in owners else (Term.of(graph, step),)
            for term in (term for term in terms if term.step is step):
                matmuls.setdefault(_input(graph, term), []).append(term)

    def alone(term: Term) -> Chain:
        check_sum(term)
        return Chain((term,), term.dtype, {}, term.step.outputs)

    taken: set[Step] = set()
    for first in (chain for chain in chains if chain.sums[0] not in taken):
        bundle, own = Bundle((first,)), first.terms[0]
        is_matmul = own.step.name == "dot_general"
        for term in matmuls[_input(graph, own)] if is_matmul else ():
            if term.step in bundle.sums:
                continue
            try:
                other = owners.get(term.step) or alone(term)
                joined = Bundle((*bundle.chains, other))
                fits = check(other) == check(first) and _fits(graph, joined, given)
            except Miss:
                continue
            if fits and term.step not in taken:
                bundle = joined
        taken.update(bundle.sums)
        given.update(bundle.results)
        yield bundle
