"""Linear steps that a `Mix` cannot say: they move a sum's rows, mask them, or widen them.

A rank takes them on its own part, as they are written. Experts' rows are then put back in order and
combined before they travel, and a low-rank adapter's small sum joins that of its base.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._mixes import Mix
from jax_custom_ar._ir._graph import CAST, Graph, Miss, dtype, is_rounding, shape
from jax_custom_ar._ir._program import MATMULS, Step
from jax_custom_ar._ir._row_steps import aligned, is_view, size
from jax_custom_ar._rules._sharding import Layout

_INDEXED = ("gather", "scatter-add")
_SCALES = ("mul", "div", "select_n")
# A matmul is an adapter's if it makes rows at least this many times as wide.
_LEAST_WIDENING = 4


def _widens(step: Step) -> bool:
    """Whether it is the second matmul of a low-rank pair."""
    if step.name not in MATMULS:
        return False
    rows = shape(step.inputs[0])
    if step.name == "dot_general":
        plain = step.params["dimension_numbers"] == (((len(rows) - 1,), (0,)), ((), ()))
        plain &= len(shape(step.inputs[1])) == 2
    else:
        plain = _split.is_plainly_ragged(step)
    return plain and _LEAST_WIDENING * rows[-1] <= shape(step.outputs[0])[-1]


def _is_linear(graph: Graph, step: Step, side: int) -> bool:
    """Whether the step on a sum is the sum of the step on each part."""
    if len(step.outputs) != 1 or dtype(step.outputs[0]) not in FLOATS or step.placed:
        return False
    others = [value for index, value in enumerate(step.inputs) if index != side]
    if any(value is step.inputs[side] for value in others):
        return False
    if step.name in _SCALES and shape(step.inputs[side]) != shape(step.outputs[0]):
        return False
    if step.name == "select_n":
        return side > 0 and all(graph.constant(value) == 0 for value in others[1:])
    if step.name == "gather":
        fill = step.params["fill_value"]
        return side == 0 and (not fill or math.isnan(fill))
    if step.name == "scatter-add":
        return side == 2 and graph.constant(step.inputs[0]) == 0
    if step.name == "dot_general" and not _widens(step):
        summed, batch = step.params["dimension_numbers"]
        return len(summed[0]) + len(batch[0]) == len(shape(others[0]))  # It only weights.
    plain = step.name in ("div", "reduce_sum", "transpose") or is_rounding(step) or is_view(step)
    return step.name == "mul" or (side == 0 and (plain or _widens(step)))


def _taken(step: Step, args: Sequence[jax.Array]) -> jax.Array:
    params, x = step.params, args[0]
    if step.name in MATMULS:
        return _split.part(step, args, ())
    if step.name in _INDEXED:
        options = {name: params[name] for name in ("dimension_numbers", "mode")}
        if step.name == "scatter-add":
            return lax.scatter_add(x, args[1], args[2], **options)
        fill = params["fill_value"]
        return lax.gather(x, args[1], slice_sizes=params["slice_sizes"], fill_value=fill, **options)
    if step.name in _SCALES:
        functions: dict[str, Any] = {"mul": jnp.multiply, "div": jnp.divide}
        return functions.get(step.name, lax.select_n)(*args)
    if step.name == CAST or (shape(step.inputs[0]) == shape(step.outputs[0]) and is_view(step)):
        return x.astype(dtype(step.outputs[0]))
    if is_view(step):
        return x.reshape(shape(step.outputs[0]))
    return (
        x.sum(params["axes"]) if step.name == "reduce_sum" else x.transpose(params["permutation"])
    )


@dataclasses.dataclass(frozen=True)
class Path(Mix):
    """Each of `steps` reads the sum so far on its side. Their other inputs are the `weights`."""

    sides: tuple[int, ...] = ()

    @property
    def widens(self) -> bool:
        return size(self.result) > size(self.start.outputs[0])

    @property
    def keeps_rows(self) -> bool:
        """Whether a device could take it on some of the rows."""
        rows = {shape(step.outputs[0])[:-1] for step in (self.start, *self.steps)}
        dense = (s.name in _SCALES or is_rounding(s) or _widens(s) for s in self.steps)
        return len(rows) == 1 and all(dense) and all(s.name != MATMULS[1] for s in self.steps)

    def then(self, step: Step, side: int) -> "Path":
        others = (value for index, value in enumerate(step.inputs) if index != side)
        return dataclasses.replace(
            self,
            weights=(*self.weights, *others),
            steps=(*self.steps, step),
            sides=(*self.sides, side),
        )

    def of_part(self, part: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
        rest = iter(weights)
        for step, side in zip(self.steps, self.sides, strict=True):
            part = _taken(
                step, [part if i == side else next(rest) for i in range(len(step.inputs))]
            )
        return part

    def place(self, found: Sequence[Layout], result: Layout) -> tuple[list[Layout], Axes]:
        """As `_split.place`."""
        count, rank = len(self.start.inputs), len(shape(self.start.outputs[0]))
        own = (*result[:-1], ()) if self.keeps_rows else ((),) * rank
        wanted, axes = _split.place(Mix.none(self.start), found[:count], own)
        for step, side in zip(self.steps, self.sides, strict=True):
            for weight in (value for index, value in enumerate(step.inputs) if index != side):
                layout: Layout = ((),) * len(shape(weight))
                if self.keeps_rows and step.name in _SCALES and layout:
                    layout = tuple(
                        a * (n > 1) for a, n in zip(own, aligned(step, weight), strict=True)
                    )
                wanted.append(layout[len(layout) - len(shape(weight)) :])
        # As for a matmul, a weight that is stored over the axes of the rows is gathered first.
        by_row = {axis for entry in own for axis in entry}
        split = {axis for layout in found[count:] for entry in layout for axis in entry} - by_row
        if split or (any(result) and not self.keeps_rows):
            raise (Miss if axes else _split.NoSum)("the steps after it need arrays that are split")
        return wanted, axes


def _from_a_sum(graph: Graph, step: Step, is_sum: Callable[[Step], bool]) -> Path | None:
    for side, value in enumerate(step.inputs):
        maker = graph.maker(value)
        if maker is None or not graph.has_one_use(value) or not _is_linear(graph, step, side):
            continue
        before = _from_a_sum(graph, maker, is_sum)
        if before is None and is_sum(maker):
            before = Path(maker, Mix.none(maker).kept)
        if before:
            return before.then(step, side)
    return None


def find_path(graph: Graph, step: Step, is_sum: Callable[[Step], bool]) -> Path | None:
    """The result of `step` as a path from the earliest sum that nothing else uses."""
    path = None if is_rounding(step) or is_view(step) else _from_a_sum(graph, step, is_sum)
    needed = path and any(s.name in _INDEXED or _widens(s) for s in path.steps)
    return path if needed else None
