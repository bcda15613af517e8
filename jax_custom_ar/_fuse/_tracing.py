"""Traces one call of a function, whatever its arguments and results hold besides arrays."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr


def trace(fn: Callable[[], Any]) -> tuple[Any, list[Any], Callable[[list[Any]], Any]]:
    """The jaxpr of `fn`, its constants, and a function that makes `fn`'s result of its outputs.

    The jaxpr holds None for each constant, so that a rule which keeps it keeps no tracer alive.
    """
    found: list[Any] = []

    def traced() -> list[Any]:
        leaves, tree = jax.tree.flatten(fn())
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        found.extend(({i: leaf for i, leaf in enumerate(leaves) if i not in arrays}, tree))
        return list(arrays.values())

    def rebuild(values: list[Any]) -> Any:
        # A jaxpr holds a constant result as a Python or NumPy value.
        arrays = (v if isinstance(v, jax.Array) else jnp.asarray(v) for v in values)
        others, tree = found
        return tree.unflatten(
            others[i] if i in others else next(arrays) for i in range(tree.num_leaves)
        )

    closed = jax.make_jaxpr(traced)()
    return ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)), [*closed.consts], rebuild


class Stateful:
    """A call whose Flax NNX objects may be updated, which Flax refuses inside another's trace.

    So `run` works on copies and returns their changes, and `update` applies those afterwards.
    """

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")
        self._method = getattr(fn, "__func__", None)
        whole = (fn.__self__ if self._method else fn, args, kwargs)  # type: ignore[attr-defined]
        self._fn, self._whole = fn, whole
        leaves = jax.tree.leaves(whole, is_leaf=self._is_node) if self._nnx else []
        self._nodes = [leaf for leaf in leaves if self._is_node(leaf)]

    def _is_node(self, value: Any) -> bool:
        return isinstance(value, self._nnx.Pytree | self._nnx.Variable)

    def run(self) -> tuple[Any, dict[Any, Any]]:
        """The call's result, and the new state of each part that it changed, by its path."""
        try:
            return self._run()
        except Exception as error:
            if type(error).__name__ == "TraceContextError":
                error.add_note("Under fuse, pass an NNX object that is updated as an argument.")
            raise

    def _run(self) -> tuple[Any, dict[Any, Any]]:
        if not self._nodes:
            return self._fn(*self._whole[1], **self._whole[2]), {}
        nnx = self._nnx
        structure, state = nnx.split(self._nodes)
        before = {path: jax.tree.leaves(part) for path, part in nnx.to_flat_state(state)}
        copies = nnx.merge(structure, state, copy=True)
        each = iter(copies)
        owner, args, kwargs = jax.tree.map(
            lambda leaf: next(each) if self._is_node(leaf) else leaf,
            self._whole,
            is_leaf=self._is_node,
        )
        result = self._method(owner, *args, **kwargs) if self._method else owner(*args, **kwargs)
        after = dict(nnx.to_flat_state(nnx.state(copies)))
        if after.keys() != before.keys():
            path = "/".join(map(str, min(after.keys() ^ before.keys(), key=str)[1:]))
            raise ValueError(
                f"the function adds or removes {path} of an NNX object, and fuse can only update "
                "its values; create it beforehand"
            )

        def changed(path: Any) -> bool:
            return [*map(id, jax.tree.leaves(after[path]))] != [*map(id, before[path])]

        self._paths = [path for path in after if changed(path)]
        return result, {index: after[path] for index, path in enumerate(self._paths)}

    def update(self, changes: dict[Any, Any]) -> None:
        if changes:
            flat = {self._paths[index]: part for index, part in changes.items()}
            self._nnx.update(self._nodes, self._nnx.from_flat_state(flat))
