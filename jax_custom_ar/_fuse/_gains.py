"""Keeps `auto` from the calls that could make a program slower: long ones, and added ones."""

import math
from collections.abc import Sequence

import jax

from jax_custom_ar._call._collective import default_strategy
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._partners import with_partners
from jax_custom_ar._ir._graph import Graph, Miss, mesh, shape
from jax_custom_ar._planner._strategies import why_too_long

MERGES = "XLA can merge it with another sum into one collective"


def _is_auto(strategy: str) -> bool:
    return strategy == default_strategy() == "auto"


def check_length(nbytes: int, strategy: str) -> None:
    if _is_auto(strategy) and (reason := why_too_long(nbytes)):
        raise Miss(reason)


def check_written(chain: Chain, strategy: str) -> None:
    """For a chain whose sum is a `psum` or a `psum_scatter`."""
    term = chain.terms[0]
    if _is_auto(strategy) and not {*term.axes} <= {*mesh(term.inputs[0]).manual_axes}:
        raise Miss("under vmap a psum exchanges nothing, and is faster than a call")
    message = term.inputs[0] if chain.scatters else chain.residuals[0]
    check_length(math.prod(shape(message)) * chain.dtype.itemsize, strategy)


def fewest_bytes(chain: Chain) -> int:
    """The shortest that the message can be, whichever axis the partitioner sums over."""
    sizes = mesh(chain.residuals[0]).shape
    free = [n for axis, n in sizes.items() if axis not in mesh(chain.residuals[0]).manual_axes]
    groups = math.prod(free) // min(n for n in free if n > 1) if sizes else jax.device_count() // 2
    return math.prod(shape(chain.residuals[0])) * chain.dtype.itemsize // groups


def adding_no_exchange(graph: Graph, bundles: Sequence[Bundle], strategy: str) -> set[Bundle]:
    """Those that are to be calls. Naming a strategy asks for all that have a norm."""
    merged = with_partners(graph, bundles) if bundles else set()
    return {b for b in bundles if b not in merged or (b.first.has_norm and not _is_auto(strategy))}
