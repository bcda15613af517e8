"""Which dimensions of a step's arrays go together, so that it can run on pieces of them."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._ir._graph import is_reshape, shape
from jax_custom_ar._ir._program import Step

# A name for each dimension of an array. None is one that the step needs whole.
Names = Sequence[Hashable]

_ELEMENTWISE = (
    *("abs", "add", "add_any", "and", "atan2", "cbrt", "ceil", "clamp", "convert_element_type"),
    *("copy", "cos", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt"),
    *("integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul"),
    *("name", "ne", "neg", "not", "or", "pow", "pvary", "reduce_precision", "rem", "round"),
    *("rsqrt", "select_n", "sign", "sin", "sqrt", "square", "stop_gradient", "sub", "tanh", "xor"),
)
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")


class Ties(NamedTuple):
    """A name that no result has is summed over."""

    operands: Sequence[Names]
    results: Sequence[Names]


def _matmul(step: Step) -> Ties:
    summed, batch = step.params["dimension_numbers"]
    sides: list[Names] = []
    for side, value in enumerate(step.inputs):
        names: dict[int, Hashable] = {d: ("sum", i) for i, d in enumerate(summed[side])}
        names |= {d: ("batch", i) for i, d in enumerate(batch[side])}
        sides.append([names.get(d, (side, d)) for d in range(len(shape(value)))])
    own = (name for side, names in enumerate(sides) for name in names if name[0] == side)  # type: ignore[index]
    return Ties(sides, [[*(("batch", i) for i in range(len(batch[0]))), *own]])


def ties_of(step: Step) -> Ties | None:
    """None for a reshape, and for any step that is not known to work on pieces."""
    name, params = step.name, step.params
    if not step.inputs or not step.outputs or step.placed or is_reshape(step):
        return None
    if name == "dot_general":
        return _matmul(step)
    dims: Sequence[Any] = range(len(shape(step.inputs[0])))
    if name in _REDUCTIONS:
        kept = [d for d in dims if d not in params["axes"]]
        return Ties([[d if d in kept else None for d in dims]], [kept])
    if name == "transpose":
        return Ties([dims], [params["permutation"]])
    if name not in (*_ELEMENTWISE, "broadcast_in_dim", "slice", "split", "concatenate"):
        return None
    sizes = shape(step.outputs[0])
    if name in _ELEMENTWISE or name == "broadcast_in_dim":

        def names(own: Shape) -> Names:
            places = params.get("broadcast_dimensions", range(len(own)))
            return [d if sizes[d] == size else None for d, size in zip(places, own, strict=True)]

        return Ties([names(shape(value)) for value in step.inputs], [range(len(sizes))])
    along = params.get("axis", params.get("dimension"))
    whole = [d if sizes[d] == shape(step.inputs[0])[d] and d != along else None for d in dims]
    return Ties([whole] * len(step.inputs), [whole] * len(step.outputs))


def after_reshape(
    before: Shape, after: Shape, dim: int, outer: int, pieces: int
) -> tuple[int, int] | None:
    """Where a cut lies after a reshape, if that is within one dimension.

    It takes `dim` as `outer` runs, and cuts each of them into `pieces`.
    """
    runs = math.prod(before[:dim]) * outer
    for to in range(len(after)):
        earlier = math.prod(after[:to])
        if earlier and runs % earlier == 0 and after[to] % (runs // earlier * pieces) == 0:
            return to, runs // earlier
    return None


def params_for(step: Step, results: Sequence[Shape]) -> dict[str, Any]:
    """The step's parameters for pieces of its arrays that give results of these shapes."""
    params = dict(step.params)
    if step.name == "broadcast_in_dim":
        params["shape"] = results[0]
    elif step.name == "reshape":
        params["new_sizes"] = results[0]
    elif step.name == "slice":
        ends = zip(params["limit_indices"], shape(step.outputs[0]), results[0], strict=True)
        params["limit_indices"] = tuple(end if old == new else new for end, old, new in ends)
    return params
