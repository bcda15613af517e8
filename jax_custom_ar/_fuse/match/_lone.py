"""Sums that no norm follows, and that `all_reduce` can take over."""

from collections.abc import Callable, Collection

from jax_custom_ar._fuse.match._chain import Chain, check_derivative
from jax_custom_ar._fuse.match._split import NoSum, sums_columns
from jax_custom_ar._fuse.match._sums import check_sum, is_sum, total
from jax_custom_ar._ir._graph import Graph, Miss
from jax_custom_ar._ir._program import PSUMS, Step


def _is_candidate(step: Step) -> bool:
    if step.name in PSUMS:
        manual = step.inputs[0].aval.sharding.mesh.manual_axes  # type: ignore[attr-defined]
        return set(step.params["axes"]) <= set(manual)  # Under `vmap`, `psum` exchanges nothing.
    if not is_sum(step) or step.name != "dot_general":
        return False
    return sums_columns(step) and not step.params["dimension_numbers"][1][0]


def find_lone_sums(
    graph: Graph,
    taken: Collection[Step],
    training: bool,
    check: Callable[[Chain], object],
) -> tuple[list[Chain], dict[Step, str]]:
    """The sums, other than `taken`, to give to `all_reduce`, and why the rest are left to XLA.

    Args:
      check: gives a chain's axes, or None if only XLA will know. Raises `Miss` if it has no call.
    """
    chains: list[Chain] = []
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
            check(chain)
            chains.append(chain)
        except NoSum:
            continue
        except Miss as miss:
            reasons |= dict.fromkeys(chain.sums, str(miss))
    return chains[::-1], reasons
