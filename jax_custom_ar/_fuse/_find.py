"""The first passes: find a program's sums, and what can run with each. They change nothing."""

import dataclasses
from collections.abc import Callable, Collection

from jax.extend.core import Var

from jax_custom_ar._fuse import _shard_maps
from jax_custom_ar._fuse.match._bundles import Bundle, find_bundles
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._chains import Why, find_chains
from jax_custom_ar._fuse.match._rows import find_row_chains
from jax_custom_ar._fuse.match._sums import is_sum
from jax_custom_ar._ir._graph import Graph, is_rounding
from jax_custom_ar._ir._program import Program, Step
from jax_custom_ar._ir._row_growth import grow
from jax_custom_ar._ir._row_steps import is_free_to_read

# Gives a chain's axes, or None if only XLA will know. Raises `Miss` if it has no call.
Check = Callable[[Chain], object]


@dataclasses.dataclass(frozen=True)
class Body:
    """What the passes know of a program, beyond its steps.

    Attributes:
      edge: names what it is the body of.
      carries: in a loop, each input that is carried, and the output that it comes from.
      early: those inputs that the iteration before now computes.
      twins: the values that also come with whole columns.
    """

    edge: str = ""
    carries: Collection[tuple[Var, Var]] = ()
    early: Collection[Var] = ()
    twins: Collection[Var] = ()


@dataclasses.dataclass(frozen=True)
class Found:
    """The calls that a program could have.

    Attributes:
      why_no_norm: says why a sum has no named call.
      why_no_call: for the sums that have none at all, where that is for another reason.
    """

    graph: Graph
    body: Body
    bundles: list[Bundle]
    why_no_norm: Callable[[Step], Why]
    why_no_call: dict[Step, str]

    @property
    def chains(self) -> list[Chain]:
        """Those in which something follows the sum."""
        return [chain for bundle in self.bundles for chain in bundle.chains if chain.has_epilogue]

    def notes(self, bundle: Bundle, chain: Chain, step: Step) -> Why:
        """What there is to say about one of a call's sums."""
        shared = [f"one call for {len(bundle.chains)} matmuls of the same input"]
        shared *= len(bundle.chains) > 1
        shared += ["an adapter shares its exchange"] * any(t.is_adapter for t in chain.terms)
        if not chain.has_epilogue:
            return Why(shared[0], near=False) if shared else self.why_no_norm(step)
        late = {made for carried, made in self.body.carries if carried in self.body.early}
        across = ["joined across the scan's carry"] * (not late.isdisjoint(chain.results))
        near = chain.has_norm or self.why_no_norm(step).near
        return Why("; ".join([*chain.notes, *shared, *across]), near)

    def others(self) -> dict[Step, Why]:
        """The sums that have no call."""
        taken = {step for bundle in self.bundles for step in bundle.sums}
        found = {}
        for step in (s for s in self.graph.program.steps if s not in taken and is_sum(s)):
            reason, near = self.why_no_norm(step)
            reasons = dict.fromkeys(filter(None, (reason, self.why_no_call.get(step))))
            found[step] = Why("; ".join(reasons), near)
        return found


def _tail(graph: Graph, bundle: Bundle) -> set[Step]:
    """What a row program could do after a named call's norm, unless a matmul reads that."""
    chain = bundle.first
    if bundle.chains[1:] or chain.multiplied or chain.fp8:
        return set()
    steps = (step for y in chain.norms for step in grow(graph, y).steps)
    return {step for step in steps if not (is_free_to_read(step) or is_rounding(step))}


def _in_graph(graph: Graph, body: Body, check: Check) -> Found:
    """A named call comes first, unless a row program goes further."""
    named, why_not = find_chains(graph, check, body.edge, body.carries)
    every = [*find_bundles(graph, named, check)]
    tails = {bundle: tail for bundle in every if (tail := _tail(graph, bundle))}
    while True:
        bundles = [bundle for bundle in every if bundle not in tails]
        called = [chain for bundle in bundles for chain in bundle.chains]
        taken = {step for bundle in bundles for step in bundle.sums}
        # A matmul that reads a call's norm keeps its place, so that it can read the twin.
        normed = {*body.twins, *(y for chain in called if chain.undecided for y in chain.norms)}
        taken |= {step for y in normed for copy in graph.copies(y) for step in graph.users[copy]}
        rest, why_left = find_row_chains(graph, bundles, taken, check)
        reached = {step for chain in rest if chain.rows for step in chain.rows.steps}
        further = {b: tail for b, tail in tails.items() if not reached.isdisjoint(tail)}
        if len(further) == len(tails):
            return Found(graph, body, [*bundles, *(Bundle((c,)) for c in rest)], why_not, why_left)
        tails = further


def find(program: Program, body: Body, check: Check) -> Found:
    """Opens just those edges of `shard_map`s that a chain then crosses."""
    every, keys = _shard_maps.opened(program, lambda _: True)
    found = _in_graph(Graph(every), body, check)
    crossed = {var for c in found.chains for var in (*c.results, *(s.outputs[0] for s in c.sums))}
    if keys.keys() <= crossed:
        return found
    wanted = {key for var, key in keys.items() if var in crossed}
    opened, _ = _shard_maps.opened(program, wanted.__contains__)
    return _in_graph(Graph(opened), body, check)
