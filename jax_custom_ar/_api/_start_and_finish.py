"""A call in two steps, between which other work runs beside its exchange."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, Unpack

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from jax_custom_ar._api._all_reduce import all_reduce
from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._arguments import array
from jax_custom_ar._call._call import Call, norm_output
from jax_custom_ar._call._epilogue import Options
from jax_custom_ar._call._quant import NormOutput
from jax_custom_ar._ir._tracing import trace
from jax_custom_ar._rules import _start
from jax_custom_ar._rules._dispatch import dispatch

source_info_util.register_exclusion(__file__)  # so that errors name the caller's line

_Result = TypeVar("_Result")
_Work = TypeVar("_Work")


class Pending(Generic[_Result]):
    """A call that has been started. The function that started it must finish it, once."""

    def __init__(self, call: Callable[[], _Result]) -> None:
        self._trace = get_opaque_trace_state()
        jaxpr, operands, self._rebuild = _traced(call)
        source = source_info_util.summarize(source_info_util.current())
        self._started = _start.Started(jaxpr, source)
        *self._buffers, self._ticket = _start.start(self._started, *operands)

    def __repr__(self) -> str:
        return f"<Pending of the start at {self._started.source}>"

    def beside(self, work: Callable[..., _Work], /, *args: Any) -> _Work:
        """`work(*args)`, after the start and before the finish. `args` are pytrees of arrays.

        Its matmuls leave the exchange its multiprocessors. XLA's own would wait for those.
        """
        self._check()
        inputs, structure = _arrays("args", args)
        later = structure.unflatten(_after(leaf, self._ticket) for leaf in inputs)
        jaxpr, operands, rebuild = _traced(lambda: work(*later))
        results = _start.beside(self._started, jaxpr, *operands)
        self._ticket = functools.reduce(_after, results, self._ticket)
        return rebuild(results)

    def _check(self) -> None:
        started = f"the start at {self._started.source}"
        if self._started.finished:
            raise ValueError(f"{started} is finished already; use that result")
        if self._trace != get_opaque_trace_state():
            raise ValueError(
                f"{started} is on the other side of a jit, loop, cond or other transformation; "
                "finish it where it was started"
            )


def _traced(work: Callable[[], Any]) -> tuple[Any, list[Any], Callable[[list[Any]], Any]]:
    """As `trace`, with the constants as the jaxpr's arguments."""
    traced, operands, rebuild = trace(work)
    opened = jax.make_jaxpr(lambda *own: jax.core.eval_jaxpr(traced.jaxpr, own))
    return opened(*(var.aval for var in traced.jaxpr.constvars)), operands, rebuild


def _arrays(name: str, tree: Any) -> tuple[list[jax.Array], Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [array(name, leaf) for leaf in leaves], structure


def _after(value: jax.Array, earlier: jax.Array) -> jax.Array:
    """`value`, which XLA then cannot use until it has `earlier`."""
    return lax.optimization_barrier((value, earlier))[0]


def start(
    call: Callable[..., _Result], /, *args: Any, before: Any = None, **keywords: Any
) -> tuple[Pending[_Result], Any]:
    """Starts `call(*args, **keywords)`, so that other work can run beside its exchange.

    Returns the pending call, and `before`.

    Args:
      call: one of this library's collectives, such as `reduce_scatter_rms_norm`.
      *args: its arguments.
      before: the inputs of that work, as a pytree. Whatever reads the returned copy runs after the
        start. XLA is otherwise free to run it first.
      **keywords: its keywords.
    """
    if not callable(call):
        raise TypeError(f"call is a {type(call).__name__}; pass a collective, such as all_reduce")
    inputs, structure = _arrays("before", before)
    pending = Pending(functools.partial(call, *args, **keywords))
    return pending, structure.unflatten(_after(leaf, pending._ticket) for leaf in inputs)


def finish(pending: Pending[_Result], *, after: Any = None) -> _Result:
    """Waits for the exchange, and returns what the call would have.

    Args:
      pending: from `start`.
      after: the results of the work that is to run before the wait, as a pytree.
    """
    if not isinstance(pending, Pending):
        raise TypeError(f"pending is a {type(pending).__name__}; pass what the start gave first")
    pending._check()
    ticket = functools.reduce(_after, _arrays("after", after)[0], pending._ticket)
    return pending._rebuild(_start.finish(pending._started, *pending._buffers, ticket))


def all_reduce_start(
    x: ArrayLike, axis_name: AxisName, *, before: Any = None, strategy: str = "auto"
) -> tuple[Pending[jax.Array], Any]:
    """`start(all_reduce, x, axis_name, ...)`, for one array."""
    if not resolve_axes(axis_name)[0]:
        raise ValueError("axis_name is empty; name an axis")
    return start(all_reduce, array("x", x), axis_name, before=before, strategy=strategy)


def all_reduce_finish(pending: Pending[jax.Array], *, after: Any = None) -> jax.Array:
    """`finish`, for `all_reduce_start`."""
    return finish(pending, after=after)


def all_reduce_rms_norm_finish(
    pending: Pending[jax.Array], *, after: Any = None, **options: Unpack[Options]
) -> NormOutput:
    """`all_reduce_finish`, with the results and the options of `all_reduce_rms_norm`.

    The norm is a kernel of its own, so its operands may come from the work in between.
    """
    total = finish(pending, after=after)
    return norm_output(dispatch(*Call.read(total, None, options)), total)
