"""Steps whose result the partitioner must sum, and each device's part of them.

They are a matmul, a sum along a dimension and a look-up in a table.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_custom_ar._base._axes import Axes, entry_axes
from jax_custom_ar._call._arguments import FLOATS, Shape
from jax_custom_ar._fuse.match._mixes import Mix
from jax_custom_ar._ir._graph import PLACEMENTS, Graph, Miss, dtype, shape
from jax_custom_ar._ir._program import MATMULS, Step, Value, free_axes
from jax_custom_ar._rules._sharding import Layout

Sizes = Mapping[Any, int]
# A partitioner sums the result of one of these if it has split what the step adds up or looks in.
_SPLITTABLE = (*MATMULS, "gather", "reduce_sum")


class NoSum(Miss):
    """Each device computes its block of every term alone."""


class Scattered(Miss):
    """Each rank along `axes` is to have only some rows of the sum, as after a reduce-scatter."""

    def __init__(self, axes: Axes) -> None:
        super().__init__("the axis that it sums over also splits its result's rows")
        self.axes = axes


def _is_look_up(step: Step) -> bool:
    """Whether it takes whole rows of a table, by an index for each other dimension."""
    table, indices = map(shape, step.inputs)
    keys = tuple(range(len(table) - 1))
    rows = lax.GatherDimensionNumbers((len(indices) - 1,), keys, keys)
    whole = step.params["slice_sizes"] == (*[1] * len(keys), *table[-1:])
    return bool(keys) and step.params["dimension_numbers"] == rows and whole


def is_plainly_ragged(step: Step) -> bool:
    """Whether it is `lax.ragged_dot`, in which runs of rows each have their own matrix."""
    numbers = step.params["ragged_dot_dimension_numbers"]
    ragged = (*numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions) == (0, 0)
    ranks = [len(shape(value)) for value in step.inputs]
    plain = ranks == [2, 3, 1] and step.params["group_offset"] is None
    return plain and ragged and [*map(tuple, summed_dimensions(step))] == [(1,), (1,)]


def may_be_split(step: Step) -> bool:
    if step.name not in _SPLITTABLE or not any(free_axes(step.outputs[0].aval)):
        return False
    if dtype(step.outputs[0]) not in FLOATS or not shape(step.outputs[0]):
        return False
    if step.name == "gather":
        return _is_look_up(step)
    if step.name == "ragged_dot_general":
        return is_plainly_ragged(step)
    if step.name == "reduce_sum":
        return len(shape(step.inputs[0])) - 1 not in step.params["axes"]
    (summed, _), (batch, _) = step.params["dimension_numbers"]
    return bool(summed) and len(shape(step.outputs[0])) > len(batch)


def summed_dimensions(matmul: Step) -> Sequence[Sequence[int]]:
    """Those of each operand."""
    if ragged := matmul.params.get("ragged_dot_dimension_numbers"):
        return ragged.dot_dimension_numbers[0]
    return matmul.params["dimension_numbers"][0]


def sums_rows(step: Step, side: int) -> bool:
    """Whether a matmul adds up all the rows of that operand."""
    return sorted(summed_dimensions(step)[side]) == [*range(len(shape(step.inputs[side])) - 1)]


def gives_rows(graph: Graph, step: Step) -> bool:
    """Whether it is a matmul whose result is an activation, and not a weight's gradient.

    Unless shapes tell, that is one over an operand's columns.
    """
    if step.name not in MATMULS:
        return False
    if any(graph.is_stream(step.inputs[side]) and sums_rows(step, side) for side in (0, 1)):
        return False
    sides = zip(step.inputs, summed_dimensions(step), strict=False)
    return graph.is_stream(step.outputs[0]) or any(len(shape(v)) - 1 in dims for v, dims in sides)


def inputs(graph: Graph, step: Step) -> tuple[Value, ...]:
    if step.name != "gather":
        return step.inputs
    # JAX gathers a split table first, and XLA turns that back into a look-up in each part.
    return graph.behind(step.inputs[0], lambda s: s.name in PLACEMENTS), step.inputs[1]


def typed(value: Value) -> Layout:
    """The explicit axes of more than one device that split each dimension of `value`."""
    sharding = value.aval.sharding  # type: ignore[attr-defined]
    entries = map(entry_axes, sharding.spec.partitions)
    return tuple(tuple(axis for axis in e if sharding.mesh.shape[axis] > 1) for e in entries)


def constrained(params: Mapping[str, Any], rank: int) -> Layout:
    """The axes of more than one device that a `sharding_constraint` gives each dimension."""
    sharding = params["sharding"]
    entries = getattr(getattr(sharding, "spec", None), "partitions", ())
    known = (entry_axes(None if e is PartitionSpec.UNCONSTRAINED else e) for e in entries)
    found = (tuple(axis for axis in axes if sharding.mesh.shape[axis] > 1) for axes in known)
    return (*found, *[()] * rank)[:rank]


def splits_columns(step: Step) -> bool:
    """Whether it is a constraint that does."""
    rank = len(shape(step.outputs[0])) if step.name == "sharding_constraint" else 0
    return bool(rank and constrained(step.params, rank)[-1])


def count(axes: Axes, sizes: Sizes) -> int:
    return math.prod(sizes[axis] for axis in axes)


def where_it_varies(layout: Layout, sizes: Shape) -> Layout:
    """That of an array of this shape, which broadcasts to one with `layout`."""
    return tuple(axes * (n > 1) for axes, n in zip(layout, sizes, strict=True))


class Cut(NamedTuple):
    """`axes` share out one dimension of the blocks that the layout `joined` gives."""

    dimension: int
    axes: Axes
    joined: Layout


def last_cut(layout: Layout, over: Collection[Any]) -> Cut | None:
    """How `layout` splits over these axes, if they are the last ones of one dimension."""
    for dim, axes in enumerate(layout if over else ()):
        if {*axes[-len(over) :]} == {*over}:
            return Cut(
                dim, axes[-len(over) :], (*layout[:dim], axes[: -len(over)], *layout[dim + 1 :])
            )
    return None


def cut_between(found: Layout, wanted: Layout) -> Cut | None:
    """The one all-gather that makes blocks of `wanted` from those of `found`, if there is one."""
    cut = last_cut(found, {*sum(found, ())} - {*sum(wanted, ())})
    return cut if cut and cut.joined == wanted else None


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


def origins(step: Step) -> list[dict[int, int]]:
    """For each dimension of the result, the one that it is in each operand that has it."""
    ranks = [len(shape(value)) for value in step.inputs]
    if step.name == "gather":
        return [*({1: dim} for dim in range(ranks[1] - 1)), {0: ranks[0] - 1}]
    if step.name == "ragged_dot_general":
        return [{0: 0}, {1: 2}]
    if step.name == "reduce_sum":
        return [{0: dim} for dim in range(ranks[0]) if dim not in step.params["axes"]]
    summed, batch = step.params["dimension_numbers"]
    return [dict(enumerate(pair)) for pair in zip(*batch, strict=True)] + [
        {side: dim}
        for side, rank in enumerate(ranks)
        for dim in range(rank)
        if dim not in (*summed[side], *batch[side])
    ]


def weight_side(mix: Mix) -> int:
    """The operand of a matmul that the columns come from."""
    return max(origins(mix.start)[mix.kept[-1]])


def _dot(mix: Mix, found: Sequence[Layout], result: Layout) -> tuple[list[Layout], Axes]:
    step, weight = mix.start, weight_side(mix)
    summed = step.params["dimension_numbers"][0]
    wanted: list[dict[int, Axes]] = [{}, {}]
    for origin, axes in zip(origins(step), result, strict=True):
        for side, dim in origin.items():
            wanted[side][dim] = axes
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
        alike = (found[0][a] for a, b in zip(*summed, strict=True) if found[0][a] == found[1][b])
        if scattered := sum(alike, ()):
            raise Scattered(scattered)
        return layouts, ()
    stored = tuple(tuple(a for a in axes if a not in by_row) for axes in found[weight])
    _check_in_place(found[1 - weight], layouts[1 - weight])
    _check_in_place(stored, layouts[weight])
    return layouts, sum(split, ())


_OUT_OF_PLACE = "its operands are split in a way that would need another collective first"


def is_in_place(found: Layout, wanted: Layout) -> bool:
    """Whether each device already has the block that it is to have."""
    return all(axes == to[: len(axes)] for axes, to in zip(found, wanted, strict=True))


def _check_in_place(found: Layout, wanted: Layout) -> None:
    if not is_in_place(found, wanted):
        raise Miss(_OUT_OF_PLACE)


def _unmixed(
    mix: Mix, found: Sequence[Layout], weights: Sequence[Layout], result: Layout
) -> Layout:
    """The layout of the sum before `mix`. What that adds up stays split as it is."""
    own = dict(zip(mix.kept, result, strict=True))
    in_use = {axis for layout in found for axes in layout for axis in axes}
    for dim, origin in enumerate(origins(mix.start)):
        splits = [found[side][at] for side, at in origin.items()]
        for layout, dims in zip(weights, mix.dims, strict=True):
            splits += [
                a for a, d in zip(layout, dims, strict=True) if d == dim and not in_use & {*a}
            ]
        own.setdefault(dim, max(splits, key=len))
    return tuple(own[dim] for dim in sorted(own))


def place(mix: Mix, found: Sequence[Layout], result: Layout) -> tuple[list[Layout], Axes]:
    """The layouts that give each device a part of `result`, and the axes of the sum.

    Those, like `found`, are of the sum's operands and then of the mix's weights. With no such axes,
    each device computes the whole of its block.
    """
    operands, weights = found[: len(mix.start.inputs)], found[len(mix.start.inputs) :]
    own = _unmixed(mix, operands, weights, result)
    if any(own[dim] for dim, _, _ in mix.cuts):
        raise Miss("it is sliced along a dimension that is split")
    mixed = tuple(axis for dim, axes in enumerate(own) if dim not in mix.kept for axis in axes)
    if not set(mixed).isdisjoint(sum(result, ())):
        raise Scattered(mixed)
    if len(set(mixed)) < len(mixed):
        raise Miss(_OUT_OF_PLACE)
    wanted, axes = _place_sum(mix, operands, own)
    for weight, dims, layout in zip(mix.weights, mix.dims, weights, strict=True):
        wanted.append(tuple(own[d] * (n > 1) for d, n in zip(dims, shape(weight), strict=True)))
        if axes + mixed:
            _check_in_place(layout, wanted[-1])
    return wanted, axes + mixed


def _place_sum(mix: Mix, found: Sequence[Layout], result: Layout) -> tuple[list[Layout], Axes]:
    step = mix.start
    if step.name == "dot_general":
        return _dot(mix, found, result)
    if step.name == "ragged_dot_general":
        axes = found[1][1]
        if any(result):  # The sizes of its groups count all the rows.
            raise (Miss if axes else NoSum)("the rows of its ragged_dot are split")
        wanted: list[Layout] = [((), axes), ((), axes, ()), ((),)]
        if not axes and any(map(any, found)):
            raise NoSum("its ragged_dot does not add up what is split")
    elif step.name == "gather":
        axes = sum(found[0][:-1], ())
        wanted = [(*found[0][:-1], ()), result]
    else:
        rest, dims = iter(result), step.params["axes"]
        axes = sum((found[0][dim] for dim in dims), ())
        wanted = [tuple(own if d in dims else next(rest) for d, own in enumerate(found[0]))]
    if not set(axes).isdisjoint(sum(result, ())):
        raise Scattered(axes)
    for pair in zip(found, wanted, strict=True):
        _check_in_place(*pair)
    return wanted, axes


def part(step: Step, blocks: Sequence[jax.Array], layouts: Sequence[Layout]) -> jax.Array:
    """This device's part of the step's result, from its blocks of operands with these shardings."""
    if step.name == "dot_general":
        names = ("dimension_numbers", "precision", "preferred_element_type")
        return lax.dot_general(blocks[0], blocks[1], **{name: step.params[name] for name in names})
    if step.name == "ragged_dot_general":
        options = {name: step.params[name] for name in ("precision", "preferred_element_type")}
        return lax.ragged_dot(blocks[0], blocks[1], blocks[2], **options)
    if step.name == "reduce_sum":
        return lax.reduce_sum(blocks[0], step.params["axes"])
    table, indices = blocks[0], blocks[1].astype(jnp.int32)

    def by_key(values: Sequence[Any]) -> jax.Array:
        return lax.broadcast_to_rank(jnp.array(values, jnp.int32), indices.ndim)

    clipped = jnp.clip(indices, 0, by_key(shape(step.inputs[0])[:-1]) - 1)
    sizes = by_key(table.shape[:-1])
    ranks = [lax.axis_index(axes) if axes else 0 for axes in layouts[0][:-1]]
    own = clipped - by_key(ranks) * sizes
    found = table.at[tuple(jnp.unstack(own, axis=-1))].get(mode="clip")
    if step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = jnp.nan if step.params["fill_value"] is None else step.params["fill_value"]
        inside = (indices == clipped).all(-1, keepdims=True)
        found = jnp.where(inside, found, jnp.asarray(fill, found.dtype))
    return jnp.where(((own >= 0) & (own < sizes)).all(-1, keepdims=True), found, 0)
