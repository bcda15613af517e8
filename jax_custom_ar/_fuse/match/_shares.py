"""Finds the activations that a matmul reads whole, though the model may keep them in shares.

The shares are of rows, as in sequence parallelism, or of columns. The all-gather before the matmul
is then the partitioner's own.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jax.extend.core import Var

from jax_custom_ar._call._arguments import FLOATS, Shape
from jax_custom_ar._call._row_program import FLOAT_TYPES
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._mixes import Mix
from jax_custom_ar._fuse.match._rows import suits_a_program
from jax_custom_ar._ir import _row_steps
from jax_custom_ar._ir._graph import CAST, Graph, Miss, dtype, is_reshape, is_rounding, shape
from jax_custom_ar._ir._program import Step, equations, free_axes, variables
from jax_custom_ar._ir._row_growth import grow
from jax_custom_ar._ir._row_steps import size
from jax_custom_ar._ir._row_writer import Rows, Start, write
from jax_custom_ar._rules._sharding import Layout

# The shapes of the activations that a model shares out over automatic axes, and their mesh.
Shared = Mapping[Shape, Any]


def shared_shapes(jaxpr: Any) -> Shared:
    """Types do not show automatic axes, so this goes by the constraints anywhere in a program.

    The first axis of the first dimension is for the batch, unless the mesh has no other. Split
    columns count if a norm takes such rows, as it does not those between two matmuls.
    """
    by_rows, by_columns, normed = dict[Shape, Any](), dict[Shape, Any](), set[Shape]()
    for eqn in (inner for outer in jaxpr.eqns for inner in equations(outer)):
        if eqn.primitive.name not in ("reduce_sum", "sharding_constraint"):
            continue
        sizes = shape(eqn.invars[0])
        if eqn.primitive.name == "reduce_sum":
            normed |= {sizes} if [*eqn.params["axes"]] == [len(sizes) - 1] else set()
        elif len(sizes) in (2, 3) and any(layout := _split.constrained(eqn.params, len(sizes))):
            mesh = eqn.params["sharding"].mesh
            batch = sum(n > 1 for n in mesh.shape.values()) > 1
            by_rows |= {sizes: mesh} if layout[0][batch:] or any(layout[1:-1]) else {}
            by_columns |= {sizes: mesh} if layout[-1] else {}
    return by_rows | {sizes: mesh for sizes, mesh in by_columns.items() if sizes in normed}


@dataclasses.dataclass(frozen=True)
class Reading:
    """One side of a matmul, which is `value` up to a reshape of its rows and a wider dtype.

    Attributes:
      as_called: whether the matmul already reads that as a call leaves it.
    """

    matmul: Step
    side: int
    value: Var
    as_called: bool = False

    def wanted(self, operands: Collection[Layout], result: Layout, sizes: _split.Sizes) -> Layout:
        """The layout of `value` that the matmul needs. Raises unless it has to gather, at most.

        Args:
          operands, result: the matmul's layouts.
        """
        step, (own, other) = self.matmul, [*operands][:: -1 if self.side else 1]
        summed = step.params["dimension_numbers"][0]
        by_dim = {
            dim: other[to] for dim, to in zip(summed[self.side], summed[1 - self.side], strict=True)
        }
        origins = zip(_split.origins(step), result, strict=True)
        by_dim |= {origin[self.side]: axes for origin, axes in origins if self.side in origin}
        wanted = (*(by_dim[dim] for dim in range(len(own) - 1)), ())
        cut = _split.cut_between(own, wanted)
        # XLA could keep the shares unless their axes split something else in the matmul.
        elsewhere = {*sum((*other, *result), ())} - {*by_dim[len(own) - 1]}
        if not ({*cut.axes} <= elsewhere if cut else own == wanted and not self.as_called):
            raise Miss("the matmul needs no gather")
        return _split.reshaped(wanted, shape(step.inputs[self.side]), shape(self.value), sizes)


def _keeps_rows(step: Step) -> bool:
    if step.name == CAST:
        return str(dtype(step.inputs[0])) in FLOAT_TYPES
    same_columns = is_reshape(step) and shape(step.inputs[0])[-1:] == shape(step.outputs[0])[-1:]
    return is_rounding(step) or same_columns


def _sides_with_rows(graph: Graph, step: Step) -> Iterator[int]:
    """The activation that a weight multiplies, or both operands of a weight's gradient."""
    summed, (batch, _) = step.params["dimension_numbers"]
    if batch or not summed[0] or not shape(step.outputs[0]):
        return
    if not _split.gives_rows(graph, step):
        yield from (side for side in (0, 1) if _split.sums_rows(step, side))
        return
    streams = (side for side in (0, 1) if graph.is_stream(step.inputs[side]))
    side = next(streams, 1 - _split.weight_side(Mix.none(step)))
    *rows, columns = range(len(shape(step.inputs[side])))
    yield from [side] * bool(rows and [*summed[side]] == [columns])


def forms_of(graph: Graph, value: Var) -> list[Var]:
    """`value`, and the earlier arrays that it is up to rounding and a reshape of its rows."""
    forms = [value]
    while (step := graph.maker(forms[-1])) and _keeps_rows(step) and variables(step.inputs):
        forms += variables(step.inputs)
    return forms


def find_readings(graph: Graph, shared: Shared) -> Iterator[Reading]:
    """Matmuls that read equal rows get one `value`, which is the first of the narrowest forms."""
    values: dict[tuple[Var, Any], Var] = {}
    for step in (s for s in graph.program.steps if s.name == "dot_general" and not s.placed):
        explicit, automatic = free_axes(step.outputs[0].aval)
        for side in _sides_with_rows(graph, step) if explicit != automatic else ():
            forms = [y for x in variables([step.inputs[side]]) for y in forms_of(graph, x)]
            kind = min(map(dtype, forms), key=lambda kind: kind.itemsize, default=None)
            known = (y for y in reversed(forms) if explicit or shape(y) in shared)
            value = next((y for y in known if dtype(y) == kind), None)
            if value and str(kind) in FLOAT_TYPES and isinstance(size(value), int):
                yield Reading(step, side, values.setdefault((forms[-1], kind), value))


def _first_source(graph: Graph, value: Var, given: Collection[Var]) -> Var:
    """The earliest array that `value` is made of, row by row, with no other of its size."""

    @functools.cache
    def sources(var: Var) -> frozenset[Var]:
        """The whole float arrays that it is made of, each as far back as has only one."""
        step, is_whole = graph.maker(var), size(var) == size(value) and dtype(var) in FLOATS
        itself = frozenset([var] * is_whole)
        if step is None or var in given or not _row_steps.has_operation(step):
            return itself
        found = frozenset().union(*map(sources, variables(step.inputs)))
        return found if len(found) <= 1 else itself

    return next(iter(sources(value)), value)


def program_for(graph: Graph, value: Var, given: Collection[Var]) -> tuple[Var, Rows] | None:
    """What makes `value` inside an all-gather, and from which array.

    Args:
      given: what other calls make.
    """
    start = _first_source(graph, value, given)
    if shape(start) != shape(value) or not suits_a_program(start, dtype(start)):
        return None
    own = {*graph.upstream([value], lambda var: var is start)}
    growth = grow(graph, start, own.__contains__)
    if value not in growth.spans or not growth.computes:
        return None
    rows = write(graph, Start(start, dtype(start)), growth.needed_for([value]), [value])
    return None if rows.program.why_too_large() else (start, rows)
