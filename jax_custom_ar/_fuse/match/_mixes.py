"""Linear steps that reorder a sum's dimensions or add some up, as when experts are weighted.

A rank can take those steps on its own part, and then exchange only the rows that are left.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._ir._graph import Graph, dtype, is_rounding, shape
from jax_custom_ar._ir._program import Step, Value

ENDS = ("transpose", "reduce_sum", "dot_general", "slice")
Dims = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Mix:
    """The result of `start` times each weight, summed over the dimensions that are not `kept`.

    Attributes:
      kept: for each dimension of the mix, the one of `start`'s result that it is.
      dims: the same for each of `weights`, which may have size 1 in any.
      steps: all that follow `start`.
      cuts: the dimensions of which only a range is read, with its ends.
    """

    start: Step
    kept: Dims
    weights: tuple[Value, ...] = ()
    dims: tuple[Dims, ...] = ()
    steps: tuple[Step, ...] = ()
    cuts: tuple[tuple[int, int, int], ...] = ()

    @classmethod
    def none(cls, start: Step) -> "Mix":
        return cls(start, tuple(range(len(shape(start.outputs[0])))))

    @property
    def result(self) -> Value:
        return (self.start, *self.steps)[-1].outputs[0]

    def keeping(self, dims: Sequence[int]) -> "Mix":
        return dataclasses.replace(self, kept=tuple(self.kept[dim] for dim in dims))

    def times(self, weight: Value, dims: Sequence[int]) -> "Mix":
        own = tuple(self.kept[dim] for dim in dims)
        return dataclasses.replace(self, weights=(*self.weights, weight), dims=(*self.dims, own))

    def of_part(self, part: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
        if not self.steps:
            return part
        for dim, first, end in self.cuts:
            part = jax.lax.slice_in_dim(part, first, end, axis=dim)
        part = part.astype(jnp.float32)
        for weight, dims in zip(weights, self.dims, strict=True):
            absent = [dim for dim in range(part.ndim) if dim not in dims]
            part *= jnp.expand_dims(weight.astype(jnp.float32).transpose(_order(dims)), absent)
        total = part.sum([dim for dim in range(part.ndim) if dim not in self.kept])
        return total.transpose([sorted(self.kept).index(dim) for dim in self.kept])


def _order(dims: Sequence[int]) -> list[int]:
    return sorted(range(len(dims)), key=dims.__getitem__)


def _through(step: Step, side: int, mix: Mix) -> Mix | None:
    """`mix` after `step`, whose input on that side it is."""
    rank = len(mix.kept)
    if is_rounding(step):
        return mix
    if step.name == "transpose":
        return mix.keeping(step.params["permutation"])
    if step.name == "reduce_sum":
        return mix.keeping([dim for dim in range(rank) if dim not in step.params["axes"]])
    if step.name == "slice":
        ends = step.params["start_indices"], step.params["limit_indices"]
        ranges = zip(mix.kept, *ends, shape(step.inputs[0]), strict=True)
        cuts = tuple((dim, first, end) for dim, first, end, n in ranges if end - first < n)
        plain = not (mix.weights or step.params["strides"])
        keeps_columns = shape(step.inputs[0])[-1] == shape(step.outputs[0])[-1]
        return dataclasses.replace(mix, cuts=mix.cuts + cuts) if plain and keeps_columns else None
    weight = step.inputs[1 - side]
    if dtype(weight) not in FLOATS or weight is step.inputs[side]:
        return None
    if step.name == "mul":
        spreads = shape(step.inputs[side]) != shape(step.outputs[0])
        return None if spreads else mix.times(weight, range(rank - len(shape(weight)), rank))
    summed, batch = step.params["dimension_numbers"]
    own, other = ((*summed[s], *batch[s]) for s in (side, 1 - side))
    if len(other) != len(shape(weight)):
        return None  # A matrix makes new columns, which is more than weighting.
    weighted = mix.times(weight, [own[index] for index in _order(other)])
    return weighted.keeping([*batch[side], *(dim for dim in range(rank) if dim not in own)])


def find_mix(graph: Graph, step: Step, is_sum: Callable[[Step], bool]) -> Mix | None:
    """The result of `step` as a mix of the earliest sum that nothing else uses."""
    linear = step.name in (*ENDS, "mul") or is_rounding(step)
    if not linear or dtype(step.outputs[0]) not in FLOATS:
        return None
    for side, value in enumerate(step.inputs):
        maker = graph.maker(value)
        if maker is None or not graph.has_one_use(value):
            continue
        before = find_mix(graph, maker, is_sum) or (Mix.none(maker) if is_sum(maker) else None)
        if before and (mix := _through(step, side, before)):
            return dataclasses.replace(mix, steps=(*mix.steps, step))
    return None
