"""`all_reduce_start`, and the two ways to finish it."""

import weakref
from collections.abc import Mapping
from typing import Any, Unpack

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._arguments import Arrays, array
from jax_custom_ar._call._call import Call, norm_output
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._epilogue import Options
from jax_custom_ar._call._quant import NormOutput
from jax_custom_ar._rules._dispatch import dispatch
from jax_custom_ar._rules._start import Progress, start

source_info_util.register_exclusion(__file__)  # so that errors name the caller's line


class Pending:
    """A sum that has been started. The function that started it must finish it, once."""

    def __init__(self, call: Call, x: jax.Array) -> None:
        self._call, self._x, self._trace = call, x, get_opaque_trace_state()
        self._progress = Progress(source_info_util.summarize(source_info_util.current()))
        for other in _unfinished:
            if other._trace == self._trace and other._call.axes == call.axes:
                raise ValueError(
                    f"the all_reduce_start at {other._progress.source} is not finished, and an "
                    "axis has one message under way at a time; finish that first, or use all_reduce"
                )
        self._ticket = start(call, x, self._progress)
        self._progress.bound = True
        _unfinished.add(self)

    def __repr__(self) -> str:
        return f"<Pending of all_reduce_start at {self._progress.source}>"


_unfinished: weakref.WeakSet[Pending] = weakref.WeakSet()


def _arrays(name: str, tree: Any) -> tuple[list[jax.Array], Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [array(name, leaf) for leaf in leaves], structure


def _after(value: jax.Array, earlier: jax.Array) -> jax.Array:
    """`value`, which XLA then cannot use until it has `earlier`."""
    return lax.optimization_barrier((value, earlier))[0]


def all_reduce_start(
    x: ArrayLike, axis_name: AxisName, *, before: Any = None, strategy: str = "auto"
) -> tuple[Pending, Any]:
    """Sends this rank's `x`, so that other work can run while it crosses the link.

    Returns the pending sum, and `before`.

    Args:
      x: this rank's `[..., h]` in bfloat16, float16 or float32.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      before: the inputs of that work, as a pytree. Whatever reads the returned copy runs after the
        send. XLA is otherwise free to run it first.
      strategy: how the ranks exchange their data. Only one-shot sends ahead of the finish.
    """
    axes, world = resolve_axes(axis_name)
    if not axes:
        raise ValueError("axis_name is empty; name an axis")
    call, operands = Call.read(array("x", x), Collective.read(axes, world, strategy), None)
    call.result_types(operands)
    inputs, structure = _arrays("before", before)
    pending = Pending(call, operands["x"])
    return pending, structure.unflatten(_after(leaf, pending._ticket) for leaf in inputs)


def _finish(pending: Pending, after: Any, options: Mapping[str, Any] | None) -> Arrays:
    if not isinstance(pending, Pending):
        raise TypeError(
            f"pending is a {type(pending).__name__}; pass what all_reduce_start gave first"
        )
    started = f"the all_reduce_start at {pending._progress.source}"
    if pending._progress.finished:
        raise ValueError(f"{started} is finished already; use that result")
    if pending._trace != get_opaque_trace_state():
        raise ValueError(
            f"{started} is on the other side of a jit, loop, cond or other transformation; finish "
            "it where it was started"
        )
    call, operands = Call.read(pending._x, pending._call.collective, options)
    ticket = pending._ticket
    for leaf in _arrays("after", after)[0]:
        ticket = _after(ticket, leaf)
    results = dispatch(call, operands | {"ticket": ticket})
    pending._progress.finished = True
    _unfinished.discard(pending)
    return results


def all_reduce_finish(pending: Pending, *, after: Any = None) -> jax.Array:
    """Waits for the ranks' messages, and returns what `all_reduce` would.

    Args:
      pending: from `all_reduce_start`.
      after: the results of the work that is to run before the wait, as a pytree.
    """
    return _finish(pending, after, None)["sum"]


def all_reduce_rms_norm_finish(
    pending: Pending, *, after: Any = None, **options: Unpack[Options]
) -> NormOutput:
    """`all_reduce_finish`, with the results and the options of `all_reduce_rms_norm`."""
    return norm_output(_finish(pending, after, options))
