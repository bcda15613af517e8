"""Steps whose result the partitioner must sum, and each device's part of them.

They are a product, a sum along a dimension and a look-up in a table.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar._base._axes import Axes, entry_axes
from jax_custom_ar._call._arguments import FLOATS, Shape
from jax_custom_ar._fuse.ir._graph import PLACEMENTS, Graph, Miss, dtype, shape
from jax_custom_ar._fuse.ir._program import SPLITTABLE, Step, Value, free_axes
from jax_custom_ar._rules._sharding import Layout

Sizes = Mapping[Any, int]


class NoSum(Miss):
    """Each device computes its block of every term alone."""


def _is_look_up(step: Step) -> bool:
    table, indices = map(shape, step.inputs)
    rows = lax.GatherDimensionNumbers((len(indices) - 1,), (0,), (0,))
    return step.params["dimension_numbers"] == rows and step.params["slice_sizes"] == (1, table[-1])


def may_be_split(step: Step) -> bool:
    if step.name not in SPLITTABLE or not any(free_axes(step.outputs[0].aval)):
        return False
    if dtype(step.outputs[0]) not in FLOATS or not shape(step.outputs[0]):
        return False
    if step.name == "gather":
        return _is_look_up(step)
    if step.name == "reduce_sum":
        return len(shape(step.inputs[0])) - 1 not in step.params["axes"]
    (summed, _), (batch, _) = step.params["dimension_numbers"]
    return bool(summed) and len(shape(step.outputs[0])) > len(batch)


def inputs(graph: Graph, step: Step) -> tuple[Value, ...]:
    if step.name != "gather":
        return step.inputs
    # JAX gathers a split table first, and XLA turns that back into a look-up in each part.
    return graph.behind(step.inputs[0], lambda s: s.name in PLACEMENTS), step.inputs[1]


def typed(value: Value) -> Layout:
    """The explicit axes of more than one device that split each dimension of `value`."""
    sharding = value.aval.sharding  # type: ignore[attr-defined]
    entries = map(entry_axes, sharding.spec)
    return tuple(tuple(axis for axis in e if sharding.mesh.shape[axis] > 1) for e in entries)


def count(axes: Axes, sizes: Sizes) -> int:
    return math.prod(sizes[axis] for axis in axes)


def reshaped(layout: Layout, before: Shape, after: Shape, sizes: Sizes) -> Layout:
    """The layout in which each device holds the same elements once they are reshaped."""
    result: list[Axes] = [()] * len(after)
    for dim, axes in enumerate(layout):
        starts = (
            d
            for d, n in enumerate(after)
            if math.prod(after[:d]) == math.prod(before[:dim]) and n > 1
        )
        if axes:
            to = next(starts, None)
            if to is None or after[to] % count(axes, sizes):
                raise Miss("a reshape between the sum and the norm moves rows between devices")
            result[to] = axes
    return tuple(result)


def _dot(step: Step, found: Sequence[Layout], result: Layout) -> tuple[list[Layout], Axes]:
    summed, batch = step.params["dimension_numbers"]
    wanted: list[dict[int, Axes]] = [dict(zip(dims, result, strict=False)) for dims in batch]
    rest = iter(result[len(batch[0]) :])
    weight = 0  # the side that the result's columns come from
    for side, layout in enumerate(found):
        for dim in range(len(layout)):
            if dim not in (*summed[side], *batch[side]):
                wanted[side][dim], weight = next(rest), side
    by_row = {axis for axes in result for axis in axes}
    split: list[Axes] = []
    # A weight that a jitted function closes over is whole on each device, and XLA slices it.
    sliced = not any(found[weight]) and not free_axes(step.outputs[0].aval)[0]
    leader = 1 - weight if sliced else weight
    for pair in zip(*summed, strict=True):
        # Weights that are stored over the axes of the rows, as in FSDP, are gathered first.
        axes = tuple(axis for axis in found[leader][pair[leader]] if axis not in by_row)
        wanted[0][pair[0]] = wanted[1][pair[1]] = axes
        split.append(axes)
    layouts = [tuple(side[dim] for dim in sorted(side)) for side in wanted]
    if not any(split):
        if any(found[0][a] and found[0][a] == found[1][b] for a, b in zip(*summed, strict=True)):
            raise Miss(_SEQUENCE_PARALLEL)
        return layouts, ()
    stored = tuple(tuple(a for a in axes if a not in by_row) for axes in found[weight])
    _check_in_place(found[1 - weight], layouts[1 - weight])
    _check_in_place(stored, layouts[weight])
    return layouts, sum(split, ())


_SEQUENCE_PARALLEL = "the axis that it sums over also splits its result's rows"


def _check_in_place(found: Layout, wanted: Layout) -> None:
    if any(axes != to[: len(axes)] for axes, to in zip(found, wanted, strict=True)):
        raise Miss("its operands are split in a way that would need another collective first")


def place(step: Step, found: Sequence[Layout], result: Layout) -> tuple[list[Layout], Axes]:
    """The operands' layouts that give each device a part of `result`, and the axes of the sum.

    With no such axes, each device computes the whole of its block.
    """
    if step.name == "dot_general":
        return _dot(step, found, result)
    if step.name == "gather":
        axes = found[0][0]
        wanted = [(axes, ()), result]
    else:
        rest, dims = iter(result), step.params["axes"]
        axes = sum((found[0][dim] for dim in dims), ())
        wanted = [tuple(own if d in dims else next(rest) for d, own in enumerate(found[0]))]
    if not set(axes).isdisjoint(sum(result, ())):
        raise Miss(_SEQUENCE_PARALLEL)
    for pair in zip(found, wanted, strict=True):
        _check_in_place(*pair)
    return wanted, axes


def part(step: Step, blocks: Sequence[jax.Array], axes: Axes) -> jax.Array:
    """This device's part of the step's result, to be summed over `axes`."""
    if step.name == "dot_general":
        names = ("dimension_numbers", "precision", "preferred_element_type")
        return lax.dot_general(blocks[0], blocks[1], **{name: step.params[name] for name in names})
    if step.name == "reduce_sum":
        return lax.reduce_sum(blocks[0], step.params["axes"])
    table, indices = blocks[0], blocks[1].astype(jnp.int32)
    rows, rank = shape(step.inputs[0])[0], lax.axis_index(axes) if axes else 0
    clipped = jnp.clip(indices, 0, rows - 1)
    own = clipped - rank * len(table)
    found = jnp.take(table, own[..., 0], axis=0, mode="clip")
    if step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = jnp.nan if step.params["fill_value"] is None else step.params["fill_value"]
        found = jnp.where(indices == clipped, found, jnp.asarray(fill, found.dtype))
    return jnp.where((own >= 0) & (own < len(table)), found, 0)


def described(step: Step) -> str:
    """All that `part` and `place` read of the step."""
    names = (
        "dimension_numbers",
        "precision",
        "preferred_element_type",
        "axes",
        "mode",
        "fill_value",
    )
    return f"{step.name}{shape(step.outputs[0])}{[step.params.get(name) for name in names]}"
