"""Lets a traced function change the Flax NNX objects that it is given, as `nnx.jit` does.

Flax refuses changes inside another's trace. So the function works on copies, and what it did to
them is applied to the originals afterwards.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

# Traces a function and runs it. The leaves of the second argument exist already.
Runner = Callable[[Callable[[], Any], Any], Any]


def _is_node(value: Any) -> bool:
    nnx = sys.modules["flax.nnx"]
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _nodes(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_node) if _is_node(leaf)]


def _with_nodes(tree: Any, nodes: list[Any]) -> Any:
    each = iter(nodes)
    return jax.tree.map(lambda leaf: next(each) if _is_node(leaf) else leaf, tree, is_leaf=_is_node)


def _called(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            error.add_note("Under fuse, pass an NNX object that is updated as an argument.")
        raise


def call(run: Runner, fn: Any, args: Any, kwargs: Any, updates: bool) -> Any:
    """`fn(*args, **kwargs)` through `run`. Without `updates`, its objects stay as they were."""
    while type(fn) is functools.partial:
        fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
    if inspect.ismethod(fn):
        fn, args = fn.__func__, (fn.__self__, *args)
    whole = fn, args, kwargs
    if "flax.nnx" not in sys.modules or not (nodes := _nodes(whole)):
        return run(lambda: _called(*whole), ())

    nnx, tag = sys.modules["flax.nnx"], object()
    nodes = nodes if updates else nnx.clone(nodes)
    outside: dict[str, Any] = {}

    def on_copies() -> tuple[list[Any], Any]:
        with nnx.merge_context(tag, True) as context:
            copies = context.unflatten(graph, jax.tree.map(lambda leaf: leaf, state))
        before = nnx.graphdef(copies), jax.tree.structure(nnx.state(copies))
        result = _called(*_with_nodes(whole, copies))
        leaves, outside["result"] = jax.tree.flatten(result, is_leaf=_is_node)
        returned = {i: leaf for i, leaf in enumerate(leaves) if _is_node(leaf)}
        leaves = [None if _is_node(leaf) else leaf for leaf in leaves]
        after = nnx.state(copies)
        if not returned and before == (nnx.graphdef(copies), jax.tree.structure(after)):
            return leaves, after
        with nnx.split_context(tag) as context:
            outside["graph"], after = context.flatten((copies, returned))
        return leaves, after

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graph, state = context.flatten(nodes)
        leaves, after = run(on_copies, state)
        if "graph" in outside:
            with nnx.merge_context(tag, False) as context:
                returned = context.unflatten(outside["graph"], after)[1]
            leaves = [returned.get(i, leaf) for i, leaf in enumerate(leaves)]
        else:
            _update_values(nnx, nodes, nnx.state(nodes), after)
    return outside["result"].unflatten(leaves)


def _update_values(nnx: Any, nodes: list[Any], before: Any, after: Any) -> None:
    """Only those that have changed, since an object that is just read may be of an outer trace."""
    old = {path: [*map(id, jax.tree.leaves(part))] for path, part in nnx.to_flat_state(before)}
    new = {p: v for p, v in nnx.to_flat_state(after) if [*map(id, jax.tree.leaves(v))] != old[p]}
    if new:
        nnx.update(nodes, nnx.from_flat_state(new))
