"""Sums that no norm follows, and that `all_reduce` can take over without adding a collective.

XLA merges independent sums into one collective, as it does a model's weight gradients. So a sum is
taken only if it has no such partner.
"""

from collections.abc import Callable, Collection

from jax.extend.core import Var

from jax_custom_ar._fuse.ir._graph import Graph, Miss, shape
from jax_custom_ar._fuse.ir._program import PSUMS, Step, equations, variables
from jax_custom_ar._fuse.match._chain import Chain, check_derivative
from jax_custom_ar._fuse.match._split import NoSum
from jax_custom_ar._fuse.match._sums import check_sum, is_sum, total


def _is_candidate(step: Step) -> bool:
    if step.name in PSUMS:
        manual = step.inputs[0].aval.sharding.mesh.manual_axes  # type: ignore[attr-defined]
        return set(step.params["axes"]) <= set(manual)  # Under `vmap`, `psum` exchanges nothing.
    if not is_sum(step) or step.name != "dot_general":
        return False
    # A weight's gradient is a product over the rows of both operands.
    summed, (batch, _) = step.params["dimension_numbers"]
    lasts = (len(shape(value)) - 1 in dims for value, dims in zip(step.inputs, summed, strict=True))
    return not batch and any(lasts)


def _feeding(graph: Graph, carries: Collection[tuple[Var, Var]]) -> set[Var]:
    """The values that a later product waits for."""
    found: set[Var] = set()
    for _ in range(2 if carries else 1):
        found.update(made for carried, made in carries if carried in found)
        for step in reversed(graph.program.steps):
            multiplies = any(e.primitive.name == "dot_general" for e in equations(step.eqn))
            if multiplies or not found.isdisjoint(step.outputs):
                found.update(variables(step.inputs))
    return found


def _with_partners(graph: Graph, chains: dict[Chain, object], feeding: set[Var]) -> set[Chain]:
    """Those that could share a collective with another. `chains` gives their axes, if known."""
    bits = {chain.residuals[0]: 1 << index for index, chain in enumerate(chains)}
    after: dict[Var, int] = {}  # the sums that each value depends on
    for step in graph.program.steps:
        mask = 0
        for var in variables(step.inputs):
            mask |= after.get(var, 0)
        after.update({var: mask | bits.get(var, 0) for var in step.outputs})

    def reads(chain: Chain) -> set[Var]:
        return {*variables(graph.origin(v) for term in chain.terms for v in term.inputs)}

    read = {chain: reads(chain) for chain in chains}

    def are_partners(one: Chain, other: Chain) -> bool:
        a, b = one.residuals[0], other.residuals[0]
        if after[a] & bits[b] or after[b] & bits[a]:
            return False
        if one.undecided:
            return not read[one].isdisjoint(read[other])
        return chains[one] == chains[other] and (b in feeding or a not in feeding)

    return {one for one in chains if any(are_partners(one, other) for other in chains)}


def find_lone_sums(
    graph: Graph,
    taken: Collection[Step],
    training: bool,
    check: Callable[[Chain], object],
    carries: Collection[tuple[Var, Var]] = (),
) -> tuple[list[Chain], dict[Step, str]]:
    """The sums, other than `taken`, to give to `all_reduce`, and why each other one stays.

    Args:
      check: gives a chain's axes, or None if only XLA will know. Raises `Miss` if it has no call.
      carries: in a loop's body, each input that is carried, and the output that it comes from.
    """
    chains: dict[Chain, object] = {}
    reasons: dict[Step, str] = {}
    seen = set(taken)
    for step in reversed(graph.program.steps):
        if step in seen or not _is_candidate(step):
            continue
        value, found = total(graph, step)
        added = {f"added {i}": other for i, (other, _) in enumerate(found.others)}
        chain = Chain(found.terms, found.dtype, added, (value,))
        if not seen.isdisjoint(chain.sums):
            continue
        seen.update(chain.sums)
        try:
            for term in chain.terms:
                check_sum(term)
            if training:
                check_derivative(graph, chain)
            chains[chain] = check(chain)
        except NoSum:
            continue
        except Miss as miss:
            reasons |= dict.fromkeys(chain.sums, str(miss))
    for chain in _with_partners(graph, chains, _feeding(graph, carries)) if chains else ():
        reasons |= dict.fromkeys(
            chain.sums, "XLA can merge it with another sum into one collective"
        )
        del chains[chain]
    return list(reversed(chains)), reasons
