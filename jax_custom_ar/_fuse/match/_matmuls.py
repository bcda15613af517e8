"""The matmul that makes a call's input, and those that read its norm."""

import dataclasses
import math
from collections.abc import Iterator

import jax
from jax.extend.core import Var

from jax_custom_ar._fuse.match import _split
from jax_custom_ar._ir._graph import Graph, dtype, is_exact, is_reshape, is_rounding, shape
from jax_custom_ar._ir._program import Step, Value


def _only_relabels(step: Step) -> bool:
    same_type = dtype(step.inputs[0]) == dtype(step.outputs[0]) if step.inputs else False
    return same_type and (is_reshape(step) or is_exact(step))


def stored(graph: Graph, value: Value) -> Var | None:
    """The program's input that `value` is, if it is one.

    XLA's own matmul can read through a slice or a cast. For ours it would copy the whole weight.
    """
    base = graph.behind(value, _only_relabels)
    is_input = isinstance(base, Var) and not graph.maker(base)
    return base if isinstance(base, Var) and is_input and base not in graph.program.made else None


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A `dot_general` that is rows times a stored matrix.

    Attributes:
      side: of the weight.
      source: the program's input that the weight is.
      transposed: whether the weight's last dimensions are the summed ones, and not its first.
    """

    step: Step
    side: int
    source: Var
    transposed: bool

    @classmethod
    def of(cls, graph: Graph, step: Step, side: int) -> "Matmul | None":
        if step.name != "dot_general" or not (source := stored(graph, step.inputs[side])):
            return None
        summed, batch = step.params["dimension_numbers"]
        own, rank = sorted(summed[side]), len(shape(step.inputs[side]))
        last = own == [*range(rank - len(own), rank)]
        plain = not batch[0] and isinstance(step.params["precision"], tuple | None)
        plain &= dtype(step.inputs[0]) == dtype(step.inputs[1]) and 0 < len(own) < rank
        return cls(step, side, source, last) if plain and (last or own[-1] < len(own)) else None

    @property
    def rows(self) -> Value:
        return self.step.inputs[1 - self.side]

    @property
    def weight(self) -> Value:
        return self.step.inputs[self.side]

    @property
    def result(self) -> Var:
        return self.step.outputs[0]

    @property
    def _summed(self) -> list[int]:
        """The dimensions of `rows` that are summed, in the weight's order."""
        summed = self.step.params["dimension_numbers"][0]
        return [
            dim for _, dim in sorted(zip(summed[self.side], summed[1 - self.side], strict=True))
        ]

    @property
    def depth(self) -> int:
        return math.prod(shape(self.rows)[dim] for dim in self._summed)

    def as_rows(self, rows: jax.Array) -> jax.Array:
        free = [dim for dim in range(rows.ndim) if dim not in self._summed]
        return rows.transpose(*free, *self._summed).reshape(-1, self.depth)

    def as_matrix(self, weight: jax.Array) -> jax.Array:
        return weight.reshape((-1, self.depth) if self.transposed else (self.depth, -1))

    def as_result(self, out: jax.Array) -> jax.Array:
        out = out.reshape(-1, out.shape[-1])
        return (out if self.side else out.T).reshape(shape(self.result))

    def of_blocks(self, rows: jax.Array, weight: jax.Array) -> jax.Array:
        return _split.part(self.step, (rows, weight) if self.side else (weight, rows), ())


def matmul_before(graph: Graph, x: Value) -> Matmul | None:
    """The matmul whose result `x` is, up to rounding, if nothing else reads that."""

    def passes(step: Step) -> bool:
        return graph.has_one_use(step.outputs[0]) and (is_rounding(step) or is_reshape(step))

    result = graph.behind(x, passes)
    step = graph.maker(result)
    found = Matmul.of(graph, step, 1) if step and graph.has_one_use(result) else None
    if not found or dtype(found.weight) != dtype(x):
        return None
    whole = shape(result)[-1] == shape(x)[-1] == math.prod(shape(found.weight)) // found.depth
    return found if whole else None


def matmuls_after(graph: Graph, norm: Var) -> Iterator[Matmul]:
    """Those that sum over the columns of `norm`, and keep its dtype."""
    copies = [norm]
    for copy in copies:
        for step in graph.users[copy]:
            keeps = is_exact(step) or is_reshape(step) or dtype(step.outputs[0]) == dtype(norm)
            if (is_rounding(step) or is_reshape(step)) and keeps:
                copies += [step.outputs[0]] * (shape(step.outputs[0])[-1:] == shape(norm)[-1:])
            elif found := Matmul.of(graph, step, int(step.inputs[0] is copy)):
                summed = step.params["dimension_numbers"][0][1 - found.side]
                same = dtype(copy) == dtype(found.result) == dtype(norm)
                if same and tuple(summed) == (len(shape(copy)) - 1,):
                    yield found
