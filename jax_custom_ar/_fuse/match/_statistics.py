"""Recognises what a norm divides by: each row's mean square, or its variance."""

import dataclasses
import math

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._ir._graph import (
    Graph,
    Miss,
    dtype,
    is_layout,
    is_reshape,
    is_rounding,
    mesh,
    shape,
)
from jax_custom_ar._ir._program import PSUMS, Step, Value


def exponent(graph: Graph, step: Step) -> float | None:
    if step.name == "pow":
        return graph.constant(step.inputs[1])
    if step.name == "integer_pow":
        return step.params["y"]
    return {"rsqrt": -0.5, "sqrt": 0.5, "square": 2}.get(step.name)


def keeps_rows(step: Step) -> bool:
    """Whether the step only adds dimensions after its input's, or changes its type."""
    if not is_layout(step):
        return is_rounding(step)
    before, after = shape(step.inputs[0]), shape(step.outputs[0])
    if is_reshape(step):
        return after in (before, (*before, 1))
    in_place = tuple(step.params["broadcast_dimensions"]) == tuple(range(len(before)))
    return in_place and after[:-1] in (before, before[:-1])


def _squared(graph: Graph, value: Value) -> Value | None:
    step = graph.maker(graph.behind(value, is_rounding))
    if step is None:
        return None
    if step.name == "mul" and graph.origin(step.inputs[0]) is graph.origin(step.inputs[1]):
        return graph.origin(step.inputs[0])
    if exponent(graph, step) != 2:
        return None
    base = graph.origin(step.inputs[0])
    return graph.origin(magnitude.inputs[0]) if (magnitude := graph.maker(base, "abs")) else base


def _mean_of(graph: Graph, value: Value) -> Value | None:
    """The rows whose means `value` holds."""
    factor = 1.0
    while step := graph.maker(graph.behind(value, keeps_rows), "mul", "div", "reduce_sum"):
        value = step.inputs[0]
        if step.name == "reduce_sum":
            rows = shape(value)
            whole = tuple(step.params["axes"]) == (len(rows) - 1,) and isinstance(rows[-1], int)
            is_mean = whole and math.isclose(factor * rows[-1], 1, rel_tol=1e-6)
            return graph.origin(value) if is_mean else None
        if not (number := graph.constant(step.inputs[1])) or shape(value) != shape(step.outputs[0]):
            return None
        factor *= number if step.name == "mul" else 1 / number
    return None


def less_its_mean(graph: Graph, value: Value) -> Value | None:
    """`z`, if `value` is `z` less the mean of each of its rows."""
    step = graph.maker(graph.behind(value, is_rounding), "sub")
    if step is None:
        return None
    z, mean = graph.origin(step.inputs[0]), step.inputs[1]
    by_row = shape(mean) in ((*shape(z)[:-1], 1), shape(z))
    return z if by_row and _mean_of(graph, mean) is z else None


@dataclasses.dataclass(frozen=True)
class Statistic:
    """`factor * sum(z ** 2, axes) + eps`, where None is a factor that is not a constant.

    Attributes:
      centred: whether each row's mean is taken off `z` first.
      psum: the step that also sums it over ranks.
    """

    z: Var
    squares: Var
    axes: tuple[int, ...]
    factor: float | None
    eps: float | Value
    by_row: bool = True  # each row's figure has stayed in that row
    centred: bool = False
    psum: Step | None = None


def statistic(graph: Graph, value: Value) -> Statistic | None:
    made = graph.behind(value, lambda step: is_rounding(step) or is_layout(step))
    step = graph.maker(made, "add", "mul", "div", "reduce_sum", "sub", "max", *PSUMS)
    found = _statistic_made_by(graph, step) if step else None
    if found and graph.behind(value, keeps_rows) is not made:
        return dataclasses.replace(found, by_row=False)
    return found


def _over_ranks(graph: Graph, psum: Step) -> Statistic | None:
    found, sizes = statistic(graph, psum.inputs[0]), mesh(psum.inputs[0]).shape
    if not found or found.eps != 0 or found.centred or found.psum or not found.factor:
        return None
    axes = psum.params["axes"]
    if psum.params.get("axis_index_groups") or not all(axis in sizes for axis in axes):
        return None
    ranks = math.prod(sizes[axis] for axis in axes)
    return dataclasses.replace(found, factor=found.factor * ranks, psum=psum)


def _from_moments(graph: Graph, step: Step) -> Statistic | None:
    """The mean square less the squared mean, as Flax has it, perhaps kept from being negative."""
    if step.name == "max":
        inner, least = graph.split_constant(step) or (None, None)
        found = statistic(graph, inner) if inner and least == 0 else None
        same = inner and shape(inner) == shape(step.outputs[0])
        return found if found and found.centred and same else None
    square, squared_mean = step.inputs
    found, mean = statistic(graph, square), _squared(graph, squared_mean)
    if not found or not mean or shape(square) != shape(squared_mean) or not found.factor:
        return None
    columns = shape(found.z)[-1]
    is_mean = isinstance(columns, int) and math.isclose(found.factor * columns, 1, rel_tol=1e-6)
    plain = is_mean and found.eps == 0 and not found.centred and not found.psum
    is_variance = plain and _mean_of(graph, mean) is found.z
    return dataclasses.replace(found, centred=True) if is_variance else None


def _statistic_made_by(graph: Graph, step: Step) -> Statistic | None:
    if step.name == "reduce_sum":
        z = _squared(graph, step.inputs[0])
        whole = z and less_its_mean(graph, z)
        if not isinstance(z := whole or z, Var):
            return None
        return Statistic(
            z, step.outputs[0], tuple(step.params["axes"]), 1, 0.0, centred=bool(whole)
        )
    if step.name in PSUMS:
        return _over_ranks(graph, step)
    if step.name in ("sub", "max"):
        return _from_moments(graph, step)
    orders = [step.inputs] if step.name == "div" else [step.inputs, step.inputs[::-1]]
    for inner, other in orders:
        if (scalar := graph.scalar(other)) is None or shape(inner) != shape(step.outputs[0]):
            continue
        if (found := statistic(graph, inner)) is None or found.eps != 0 or not found.factor:
            continue
        number = graph.constant(other)
        if step.name == "add":
            return dataclasses.replace(found, eps=scalar if number is None else number)
        factor = number and found.factor * (number if step.name == "mul" else 1 / number)
        return dataclasses.replace(found, factor=factor)
    return None


def eps_of(found: Statistic, root: Var) -> float | Value:
    """Proves that `root` is of each row's mean square, and returns what is added to that."""
    rows = shape(found.z)
    if dtype(found.z) not in FLOATS:
        raise Miss(f"the norm is computed in {dtype(found.z)}, and the call's in float32")
    if found.axes != (len(rows) - 1,):
        raise Miss(f"the norm is over axes {found.axes} of {rows}, not over the last alone")
    if not all(isinstance(size, int) for size in rows):
        raise Miss(f"the shape {rows} is symbolic")
    if found.factor is None or not math.isclose(found.factor * rows[-1], 1, rel_tol=1e-6):
        raise Miss(f"the sum of squares is not divided by the {rows[-1]} columns")
    if isinstance(found.eps, float) and not 0 <= found.eps <= jnp.finfo(jnp.float32).max:
        raise Miss(f"eps is {found.eps}, and the call takes a finite number of at least 0")
    if not found.by_row or shape(root) not in (rows[:-1], (*rows[:-1], 1), rows):
        raise Miss(f"the mean square is spread to the shape {shape(root)}, not along its rows")
    return found.eps
