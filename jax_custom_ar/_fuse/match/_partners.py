"""Finds the calls that would add an exchange to a program.

XLA merges sums over the same ranks into one collective unless one needs the other's result. A call
for one of them then spares no collective, and is one more.
"""

import collections
import functools
import math
from collections.abc import Collection, Hashable, Sequence

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._ir._graph import Graph, dtype, mesh, shape
from jax_custom_ar._ir._program import MATMULS, PSUMS, SCATTER, Step, Value, variables


def _typed_axes(step: Step) -> frozenset[Hashable]:
    """The manual or explicit axes over which the step is a sum."""
    if step.name in (*PSUMS, SCATTER):
        axes = step.params["axis_name" if step.name == SCATTER else "axes"]
        return frozenset(axes) & {*mesh(step.inputs[0]).manual_axes}  # `vmap` exchanges nothing.
    if step.name in MATMULS:
        sides = zip(step.inputs, _split.summed_dimensions(step), strict=False)
    elif step.name == "reduce_sum":
        sides = zip(step.inputs, [step.params["axes"]], strict=True)
    elif step.name == "gather":
        sides = zip(step.inputs, [step.params["dimension_numbers"].start_index_map], strict=False)
    else:
        return frozenset()
    split = (frozenset(a for d in dims for a in _split.typed(value)[d]) for value, dims in sides)
    return functools.reduce(frozenset.intersection, split)


def _in_a_row(steps: Sequence[Step], sums: Collection[Step], back: bool = False) -> dict[Step, int]:
    """For each of `sums`, the longest run of others that leads to it, or follows from it."""
    counts: dict[Var, int] = collections.defaultdict(int)
    found = {}
    for step in reversed(steps) if back else steps:
        ends = variables(step.inputs), step.outputs
        count = max((counts[var] for var in ends[back]), default=0)
        if step in sums:
            found[step] = count
        for var in ends[not back]:
            counts[var] = max(counts[var], count + (step in sums))
    return found


def _collectives(steps: Sequence[Step], sums: Collection[Step]) -> int:
    """How many XLA makes of `sums`."""
    return 1 + max(_in_a_row(steps, sums).values(), default=-1)


def _sparing(steps: Sequence[Step], sums: set[Step], owners: dict[Step, Bundle]) -> set[Bundle]:
    """The calls that each spare one of the collectives that XLA makes of `sums`."""
    before, after = _in_a_row(steps, sums), _in_a_row(steps, sums, back=True)
    total = 1 + max(before.values())

    def alone_in_their_turn(among: Collection[Step]) -> set[Bundle]:
        turns = collections.defaultdict(set)
        for step in among:
            for turn in range(before[step], total - after[step]):
                turns[turn].add(owners.get(step))
        return {owner for own in turns.values() if len(own) == 1 for owner in own if owner}

    calls = alone_in_their_turn([s for s in sums if before[s] + after[s] + 1 == total])
    # A sum that is on no longest path needs one beside it left to XLA, so that they can merge.
    doubtful = calls - alone_in_their_turn(sums)
    in_order = dict.fromkeys(owners[s] for s in steps if owners.get(s) in doubtful)
    for bundle in sorted(in_order, key=lambda bundle: bundle.first.reduces):
        left = {step for step in sums if owners.get(step) not in calls}
        if len(calls) + _collectives(steps, left) <= total:
            break
        calls.remove(bundle)
    return calls


def _by_types(graph: Graph, bundles: Sequence[Bundle]) -> set[Bundle]:
    owners = {step: bundle for bundle in bundles for step in bundle.original(graph).steps}
    kinds = collections.defaultdict(set)
    for step in graph.program.steps:
        if axes := _typed_axes(step):
            kinds[axes, dtype(step.outputs[0]), step.name == SCATTER].add(step)
    exchanging = {owners[step] for sums in kinds.values() for step in sums if step in owners}
    return exchanging.difference(
        *(_sparing(graph.program.steps, s, owners) for s in kinds.values())
    )


def _sources(graph: Graph, step: Step, side: int) -> set[Var]:
    """The arrays that one of the step's operands is made of, by element or by moving rows."""
    found = variables([step.inputs[side]])
    for value in found:
        if (maker := graph.maker(value)) and maker.name not in MATMULS:
            found += [v for v in variables(maker.inputs) if _like(v, value) and v not in found]
    return {*found}


def _like(source: Value, value: Value) -> bool:
    sized = hasattr(source.aval, "shape") and math.prod(shape(source)) == math.prod(shape(value))
    return sized and dtype(source) != jnp.bool_


def _on_automatic_axes(graph: Graph, bundles: Sequence[Bundle]) -> set[Bundle]:
    """Only XLA will know which steps are sums, so this goes by what they read and give."""
    steps = [s for s in graph.program.steps if s.name == "gather" or _split.gives_rows(graph, s)]
    bits = {step: 1 << index for index, step in enumerate(steps)}
    needs: dict[Var, int] = {}
    for step in graph.program.steps:
        mask = bits.get(step, 0)
        for var in variables(step.inputs):
            mask |= needs.get(var, 0)
        needs |= dict.fromkeys(step.outputs, mask)
    owners = {step: bundle for bundle in bundles for step in bundle.sums}
    terms = (term for bundle in bundles for chain in bundle.chains for term in chain.terms)
    weight_sides = {t.step: _split.weight_side(t.mix) for t in terms if t.step.name in MATMULS}
    sources = functools.cache(functools.partial(_sources, graph))

    def are_partners(own: Step, other: Step) -> bool:
        ours, theirs, (a,), (b,) = owners[own], owners.get(other), own.outputs, other.outputs
        if ours is theirs or needs[a] & bits[other] or needs[b] & bits[own]:
            return False
        if "gather" in (own.name, other.name):  # as an adapter's table is looked in beside its base
            feeds = any(needs.get(v, 0) & bits[other] for v in variables(ours.values))
            alike_tables = own.name == other.name and len(shape(other.inputs[0])) > 1
            return alike_tables and feeds and other.inputs[0] in graph.program.inputs
        alike = theirs is not None and theirs.first.reduces >= ours.first.reduces
        twins = alike and shape(a)[-1] == shape(b)[-1]
        rows = sources(own, 1 - weight_sides.get(own, 1))
        return twins or any(not rows.isdisjoint(sources(other, side)) for side in (0, 1))

    # What follows a sum on each rank is no sum of its own.
    starts = {term.step for bundle in bundles for chain in bundle.chains for term in chain.terms}
    summed = (step for step in steps if step in starts)
    return {owners[own] for own in summed if any(are_partners(own, other) for other in steps)}


def with_partners(graph: Graph, bundles: Sequence[Bundle]) -> set[Bundle]:
    """Those of `bundles` whose sums XLA would merge with others."""
    undecided = [bundle for bundle in bundles if bundle.first.undecided]
    known = [bundle for bundle in bundles if not bundle.first.undecided]
    by_types = _by_types(graph, known) if known else set()
    return by_types | (_on_automatic_axes(graph, undecided) if undecided else set())
