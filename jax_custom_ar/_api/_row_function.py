"""Runs a caller's function of rows inside a collective's kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Var

from jax_custom_ar._base import _compat
from jax_custom_ar._call._arguments import Arrays, Shape
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._row_call import RowCall
from jax_custom_ar._call._row_program import FLOAT_TYPES
from jax_custom_ar._call._source import PLAIN
from jax_custom_ar._ir._graph import Graph, dtype, shape
from jax_custom_ar._ir._program import Program, Step, from_jaxpr
from jax_custom_ar._ir._row_growth import grow
from jax_custom_ar._ir._row_writer import Rows, Start, write
from jax_custom_ar._ir._run import run
from jax_custom_ar._ir._tracing import trace
from jax_custom_ar._rules import _row_call
from jax_custom_ar._rules._dispatch import dispatch
from jax_custom_ar._rules._stand_in import stand_in
from jax_custom_ar._rules._transposes import retype

RowFunction = Callable[[jax.Array], Any]


def _refusal(name: str, step: Step, reason: str) -> ValueError:
    line = source_info_util.summarize(step.eqn.source_info) or "an unknown line"
    return ValueError(
        f"{name} uses {step.eqn.primitive.name} at {line}, which cannot run in the kernel: "
        f"{reason}. Move it out of the function"
    )


def _trace(name: str, function: Any, aval: Any) -> tuple[Any, list[Any], Callable[..., Any]]:
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}; pass a function of the rows")
    if not aval.shape:
        raise ValueError(f"{name} needs rows, but its argument would be a scalar")
    return trace(function, (), aval)


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function of rows. Its jaxpr's constants are the arrays that it closes over.

    It holds none of those, since a derivative's rule keeps it beyond their trace.

    Attributes:
      rows: what of it runs in the kernel, if anything does.
      rest: gives the operands of that, and then the function's results that ignore the rows.
      places: for each of the function's results, its index among those of `rows`, or else None.
      frame: the shape in which the call should take the rows, if the function has a finer one.
    """

    jaxpr: Any
    rows: Rows | None = None
    rest: Program | None = None
    places: tuple[int | None, ...] = ()
    frame: Shape | None = None

    @classmethod
    def of(cls, name: str, jaxpr: Any) -> "Traced":
        """Raises, naming the argument and the line, if a kernel cannot run the function."""
        traced, (aval,) = cls(jaxpr), jaxpr.in_avals
        if not all(isinstance(n, int) and n for n in aval.shape):
            return traced
        # As a closed jaxpr's constants, they would be taken for values that are known now.
        opened = traced.jaxpr.jaxpr
        opened = opened.replace(constvars=[], invars=[*opened.constvars, *opened.invars])
        program = from_jaxpr(opened)
        graph, start = Graph(program), program.inputs[-1]
        for step in (step for step in program.steps if not step.pure):
            raise _refusal(name, step, "it has a side effect")
        growth = grow(graph, start)
        for step, reason in growth.refused.items():
            raise _refusal(name, step, reason)
        if not growth.steps:
            return traced
        rows = write(graph, Start(start, aval.dtype), growth.spans, growth.results)
        if reason := rows.program.why_too_large():
            raise ValueError(f"{name} is too large for one kernel: {reason}")
        index: dict[Any, int] = {var: place for place, var in enumerate(rows.results)}
        places = tuple(index.get(v) if isinstance(v, Var) else None for v in program.outputs)
        others = (v for v, place in zip(program.outputs, places, strict=True) if place is None)
        outputs = (*(operand.value for operand in rows.operands), *others)
        rest = program.replace(inputs=program.inputs[:-1], outputs=outputs).pruned()
        frame = growth.finest_frame
        keeps_shape = frame == aval.shape or any(aval.sharding.spec)
        return cls(jaxpr, rows, rest, places, None if keeps_shape else frame)

    def plainly(self, consts: Sequence[Any], rows: jax.Array) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, consts, rows)

    def in_call(
        self, call: RowCall, operands: Arrays, consts: Sequence[Any], shapes: Sequence[Shape]
    ) -> list[Any]:
        """The function's results, in these shapes."""
        assert self.rows and self.rest
        found, count = run(self.rest, *consts), len(self.rows.operands)
        if self.frame and call.source == PLAIN and not (call.collective and call.ranks.dimension):
            operands = {"x": operands["x"].reshape(-1, *self.frame[1:])}
        inputs = self.rows.inputs(found[:count], call.frame(operands))
        made, others = [*_row_call.bind(call, operands | inputs).values()], iter(found[count:])
        pairs = zip(self.places, shapes, strict=True)
        return [next(others) if at is None else made[at].reshape(sizes) for at, sizes in pairs]


def _in_place_of(original: Callable[..., Any], fused: Callable[..., Any], *args: Any) -> list[Any]:
    """`fused`, with the types and the derivative of `original`."""
    avals = jax.make_jaxpr(original)(*args).out_avals

    def typed(*own: Any) -> list[Any]:
        pairs = zip(fused(*own), avals, strict=True)
        return [
            _compat.with_weak_type(retype(jax.numpy.asarray(x, t.dtype), t), t.weak_type)
            for x, t in pairs
        ]

    return [*stand_in(typed, original, original)(*args)]


def after(call: Call, operands: Arrays, then: RowFunction, squeezed: int | None = None) -> Any:
    """`then` of the result of a call that has no epilogue, less its dimension `squeezed`."""

    def exchange(own: Arrays) -> jax.Array:
        total = dispatch(call, own)["sum"]
        return total if squeezed is None else total.squeeze(squeezed)

    jaxpr, consts, rebuild = _trace("then", then, *jax.make_jaxpr(exchange)(operands).out_avals)
    traced, names, count = Traced.of("then", jaxpr), [*operands], len(operands)

    def original(*args: Any) -> list[Any]:
        return traced.plainly(args[count:], exchange(dict(zip(names, args, strict=False))))

    def fused(*args: Any) -> list[Any]:
        assert traced.rows is not None
        own, shapes = dict(zip(names, args, strict=False)), traced.jaxpr.out_avals
        joined = RowCall.after(call, traced.rows.program)
        return traced.in_call(joined, own, args[count:], [aval.shape for aval in shapes])

    args = (*operands.values(), *consts)
    in_kernel = traced.rows and call.axes
    return rebuild(_in_place_of(original, fused, *args) if in_kernel else original(*args))


def before(
    call: Call, x: jax.Array, first: RowFunction, has_aux: bool, gather: Callable[[Any], Any]
) -> Any:
    """`gather` of each result of `first(x)`, of which `call` is the plain form."""
    counts: list[int] = []

    def as_pair(rows: jax.Array) -> Any:
        results = first(rows)
        if has_aux and not (isinstance(results, tuple | list) and len(results) == 2):
            raise TypeError("has_aux is True, so first must return a pair: (gathered, kept)")
        sent, kept = results if has_aux else (results, None)
        sent = jax.tree.map(jax.numpy.array, sent)  # A copy is a result of its own.
        counts.append(len(jax.tree.leaves(sent)))
        return sent, kept

    jaxpr, consts, rebuild = _trace("first", as_pair if callable(first) else first, jax.typeof(x))
    traced, (count,), at = Traced.of("first", jaxpr), counts, call.ranks.dimension

    def original(x: jax.Array, *consts: Any) -> list[Any]:
        results = traced.plainly(consts, x)
        return [*map(gather, results[:count]), *results[count:]]

    def fused(x: jax.Array, *consts: Any) -> list[Any]:
        assert traced.rows is not None
        # The wire has no word for an integer of all ones, and another shape has other rows.
        inside = {
            index: f"out{place}"
            for index, place in enumerate(traced.places[:count])
            if place is not None
            and str(dtype(var := traced.rows.results[place])) in FLOAT_TYPES
            and shape(var)[: at + 1] == x.shape[: at + 1]
            and traced.places.count(place) == 1
        }
        joined = RowCall.after(call, traced.rows.program.gathering(frozenset(inside.values())))
        shapes = [aval.shape for aval in traced.jaxpr.out_avals]
        for index in inside:
            sizes = shapes[index]
            shapes[index] = (*sizes[:at], sizes[at] * call.ranks.world, *sizes[at + 1 :])
        joined = joined if inside else joined.replace(collective=None)
        results = traced.in_call(joined, {"x": x}, consts, shapes)
        return [gather(y) if i < count and i not in inside else y for i, y in enumerate(results)]

    args = x, *consts
    found = rebuild(_in_place_of(original, fused, *args) if traced.rows else original(*args))
    return found if has_aux else found[0]
