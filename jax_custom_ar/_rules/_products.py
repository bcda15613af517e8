"""The matmuls that can run beside an exchange, and each as a product of two matrices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_custom_ar._ir._graph import CAST, Graph, dtype, is_layout, shape
from jax_custom_ar._ir._program import Step, Value
from jax_custom_ar._planner._waves import Matmul
from jax_custom_ar._rules import _aside
from jax_custom_ar._rules._windows import Window

_TRANSPOSE = "transpose"
_DTYPES = (jnp.bfloat16, jnp.float16)


def _is_widened(graph: Graph, value: Value) -> bool:
    """Whether it is made of a quantised array, which XLA's matmul would read as it is."""
    step = graph.maker(value)
    if dtype(value).itemsize == 1:
        return dtype(value).kind != "b"
    if not step or not (is_layout(step) or step.name in (CAST, _TRANSPOSE, "mul", "pvary")):
        return False
    operands = (v for v in step.inputs if step.name != "mul" or not graph.maker(v, "mul"))
    return any(_is_widened(graph, operand) for operand in operands)


def is_matmul(graph: Graph, step: Step) -> bool:
    """Whether cuBLAS can take it as it is. Those of attention have a batch."""
    if step.name != "dot_general" or step.placed or step.params["dimension_numbers"][1][0]:
        return False
    (left, right), (out,) = map(dtype, step.inputs), map(dtype, step.outputs)
    usual = left == right in _DTYPES and out in (left, jnp.float32)
    plain = not isinstance(step.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
    sized = all(0 < math.prod(shape(v)) < 1 << 31 for v in (*step.inputs, *step.outputs))
    return usual and plain and sized and not any(_is_widened(graph, v) for v in step.inputs)


def sizes_of(step: Step) -> Matmul:
    (summed, _), _ = step.params["dimension_numbers"]
    depth = math.prod(shape(step.inputs[0])[dim] for dim in summed)
    left, right = (math.prod(shape(side)) // depth for side in step.inputs)
    return Matmul(left, right, depth)


def _first_stored(graph: Graph, value: Value) -> int:
    """The dimension that was the first before any transposition."""
    step = graph.maker(value, _TRANSPOSE)
    return step.params["permutation"].index(_first_stored(graph, step.inputs[0])) if step else 0


@dataclasses.dataclass(frozen=True)
class Product:
    """A matmul's matrices, in the order that lets XLA cancel the transpositions around it.

    Attributes:
      depth_first: for each side, whether its summed dimensions are stored before the others.
      flipped: whether the result is wanted with the right side's dimensions first.
    """

    step: Step
    depth_first: Sequence[bool]
    flipped: bool

    @classmethod
    def of(cls, graph: Graph, step: Step) -> "Product":
        summed, (result,) = step.params["dimension_numbers"][0], step.outputs
        pairs = zip(step.inputs, summed, strict=True)
        depth_first = [_first_stored(graph, value) in dims for value, dims in pairs]
        users = graph.users[result]
        moved = graph.has_one_use(result) and users[0].name == _TRANSPOSE
        rows = len(shape(step.inputs[0])) - len(summed[0])
        return cls(step, depth_first, moved and users[0].params["permutation"][0] >= rows)

    def _order(self, side: int) -> list[int]:
        """That of a side's dimensions in its matrix."""
        summed = self.step.params["dimension_numbers"][0][side]
        others = [d for d in range(len(shape(self.step.inputs[side]))) if d not in summed]
        return [*summed, *others] if self.depth_first[side] else [*others, *summed]

    def takes_as_stored(self, value: Value) -> bool:
        orders = (self._order(side) for side in (0, 1) if self.step.inputs[side] is value)
        return all(order == sorted(order) for order in orders)

    def __call__(self, spare: int, windows: Sequence[Window | None], *args: Any) -> list[Any]:
        """Leaves `spare` multiprocessors. `args` are the sides or their wholes, and a ticket."""
        (summed, _), (result,) = self.step.params["dimension_numbers"][0], self.step.outputs
        sizes, sides = shape(result), (1, 0) if self.flipped else (0, 1)
        depth = math.prod(shape(self.step.inputs[0])[dim] for dim in summed)
        rows, columns = (math.prod(shape(self.step.inputs[side])) // depth for side in sides)
        numbers = {"rows": rows, "columns": columns, "depth": depth, "spare": spare}
        numbers["left_transposed"] = self.depth_first[sides[0]]
        numbers["right_transposed"] = not self.depth_first[sides[1]]
        arrays = (args[s] if windows[s] else jnp.transpose(args[s], self._order(s)) for s in sides)
        taken = {place: window for place, side in enumerate(sides) if (window := windows[side])}
        of_left = len(shape(self.step.inputs[0])) - len(summed)
        order = np.roll(np.arange(len(sizes)), -of_left * self.flipped)
        like = result.aval.update(shape=tuple(sizes[dim] for dim in order))
        product, ticket = _aside.multiply(numbers, taken, like, *arrays, args[2])
        return [product.transpose(np.argsort(order)), ticket]
