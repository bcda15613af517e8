"""The pass that decides which of the calls that were found are made.

`auto` is kept from those that would add an exchange. Their plans wait for lowering.
"""

import dataclasses
import functools
import math
from typing import Any

import jax

from jax_custom_ar._call._collective import default_strategy
from jax_custom_ar._fuse import _placement
from jax_custom_ar._fuse._find import Found
from jax_custom_ar._fuse._findings import Finding, Findings
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._partners import with_partners
from jax_custom_ar._ir._graph import Miss, mesh
from jax_custom_ar._ir._program import PLACED
from jax_custom_ar._planner._long_messages import LONG_BYTES

MERGES = "XLA can merge it with another sum into one collective"


@dataclasses.dataclass(frozen=True)
class Decided:
    """The calls to make, and the sums that are left to XLA."""

    calls: dict[Bundle, Findings]
    left: list[Finding]


def _is_auto(strategy: str) -> bool:
    return strategy == default_strategy() == "auto"


def _check_marks(chain: Chain) -> None:
    """Raises if a call would lose a placement, or a mark in a type."""
    if any(step.placed for step in chain.sums):
        raise Miss(PLACED)
    for value in (*chain.values, *chain.results):
        aval: Any = value.aval
        spec, manual = aval.sharding.spec, aval.manual_axis_type
        if spec.unreduced or manual.unreduced:
            raise Miss("one of its arrays is unreduced")
        if manual.reduced or (spec.reduced and chain.undecided):
            raise Miss("one of its arrays is marked as reduced")


def _check_written(chain: Chain, strategy: str) -> None:
    """For a chain whose sum is a `psum` or a `psum_scatter`."""
    term = chain.terms[0]
    if _is_auto(strategy) and not {*term.axes} <= {*mesh(term.inputs[0]).manual_axes}:
        raise Miss("under vmap a psum exchanges nothing, and is faster than a call")


def axes_of(chain: Chain, strategy: str) -> object:
    """Those of the chain's sum, or None if only XLA will know. Raises if it has no call."""
    _check_marks(chain)
    if chain.written:
        _check_written(chain, strategy)
        return chain.terms[0].ranks
    same = chain.shown + chain.values * chain.undecided
    if len({mesh(value) for value in same if not mesh(value).empty}) > 1:
        raise Miss("its mesh axes change between automatic and explicit")
    return None if chain.undecided else _placement.one_by_types(chain).axes


def _is_long(chain: Chain) -> bool:
    """Whether its message is, however it is split. XLA then gains little by merging it."""
    ranks = math.prod(mesh(chain.residuals[0]).axis_sizes) if not chain.written else 2
    groups = max((ranks if ranks > 1 else jax.device_count()) // 2, 1)
    return math.prod(chain.frame) * chain.dtype.itemsize > groups * LONG_BYTES


def _may_have_call(bundle: Bundle, findings: Findings) -> bool:
    """On explicit axes that is known now, and `findings` are told."""
    if not (bundle.first.written or bundle.first.undecided):
        try:
            findings.hear(_placement.by_types(bundle))
        except Miss as miss:
            findings.hear(miss)
            return False
    return True


def decide(found: Found, strategy: str, salt: str) -> Decided:
    """Naming a strategy asks for every call that has a norm, even if it spares no collective."""
    findings = {
        bundle: Findings.of(bundle, f"{salt}{index}", functools.partial(found.notes, bundle))
        for index, bundle in enumerate(found.bundles)
    }
    possible = [bundle for bundle, own in findings.items() if _may_have_call(bundle, own)]
    merged = with_partners(found.graph, possible) if possible else set()
    merged = {bundle for bundle in merged if _is_auto(strategy) or not bundle.first.reduces}
    merged = {bundle for bundle in merged if not _is_long(bundle.first)}
    for bundle in (bundle for bundle in possible if bundle in merged):
        findings[bundle].hear(Miss(MERGES))
    calls = {bundle: findings[bundle] for bundle in possible if bundle not in merged}
    left = [f for bundle, own in findings.items() if bundle not in calls for f in own.each]
    return Decided(calls, left + [Finding.of(step, *why) for step, why in found.others().items()])
