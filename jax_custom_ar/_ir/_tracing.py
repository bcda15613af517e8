"""Traces one call of a function, whatever its arguments and results hold besides arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr


def trace(
    fn: Callable[..., Any], given: Any = (), *types: Any
) -> tuple[Any, list[Any], Callable[[list[Any]], Any]]:
    """The jaxpr of `fn`, its constants, and a function that makes `fn`'s result of its outputs.

    The jaxpr holds None for each constant, so that a rule which keeps it keeps no tracer alive.

    Args:
      given: a pytree whose leaves are no outputs, if `fn` returns them as they are.
      types: those of its arguments.
    """
    found: list[Any] = []
    known = {id(leaf) for leaf in jax.tree.leaves(given)}

    def traced(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(fn(*args))
        arrays = {
            i: leaf
            for i, leaf in enumerate(leaves)
            if isinstance(leaf, jax.core.Tracer) and id(leaf) not in known
        }
        found.extend(({i: leaf for i, leaf in enumerate(leaves) if i not in arrays}, tree))
        return list(arrays.values())

    def rebuild(values: list[Any]) -> Any:
        # A jaxpr holds a constant result as a Python or NumPy value.
        arrays = (v if isinstance(v, jax.Array) else jnp.asarray(v) for v in values)
        others, tree = found
        return tree.unflatten(
            others[i] if i in others else next(arrays) for i in range(tree.num_leaves)
        )

    closed = jax.make_jaxpr(traced)(*types)
    return ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)), [*closed.consts], rebuild
