"""Whether a step treats rows independently, and the instructions that compute it.

A value that is made from the sum keeps the order of the sum's elements, whatever its shape. So one
number places it: its *span*, which is how many consecutive columns each of its elements stands for.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._call._row_program import (
    FLOAT_TYPES,
    INTEGER_TYPES,
    MAX_GROUP_BYTES,
    TYPES,
    Instruction,
)
from jax_custom_ar._ir._graph import CAST, PLACEMENTS, Miss, dtype, holds, is_reshape, shape
from jax_custom_ar._ir._program import Step, Value

REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_NUMBERS, _BITS = (*FLOAT_TYPES, *INTEGER_TYPES), (*INTEGER_TYPES, "bool")
_OF_FLOATS = (
    "neg abs sign floor ceil round div pow integer_pow square sqrt rsqrt exp exp2 expm1 log log1p "
    "tanh logistic erf erfc is_finite"
)
# The dtypes that each elementwise primitive may read.
_ELEMENTWISE: dict[str, Sequence[str]] = {
    **dict.fromkeys(_OF_FLOATS.split(), FLOAT_TYPES),
    **dict.fromkeys(("add", "add_any", "sub", "mul", "max", "min", "clamp"), _NUMBERS),
    **dict.fromkeys(("and", "or", "xor", "not"), _BITS),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "select_n", CAST), TYPES),
}
_COPIES = ("copy", "name", "pvary", "stop_gradient", *PLACEMENTS)
_HIGHEST_POWER = 16
TOTAL = 0  # in the place of a span: the value has each column's sum over the rows

Emit = Callable[[Instruction], int]


def size(value: Value) -> int:
    return math.prod(shape(value))


def is_view(step: Step) -> bool:
    """Whether its result has the elements of its first input, in their order."""
    if step.name in _COPIES or is_reshape(step):
        return True
    if step.name == "transpose":
        moved = [dim for dim in step.params["permutation"] if shape(step.inputs[0])[dim] > 1]
        return moved == sorted(moved)
    whole = step.name in ("slice", "dynamic_slice", "concatenate", *REDUCTIONS)
    return whole and size(step.inputs[0]) == size(step.outputs[0])


def is_free_to_read(step: Step) -> bool:
    """Whether a reader of its result does as well with its input: a view, broadcast or widening."""
    if step.name == CAST:
        return holds(dtype(step.outputs[0]), dtype(step.inputs[0]))
    return step.name == "broadcast_in_dim" or is_view(step)


def is_elementwise(step: Step) -> bool:
    return step.name in _ELEMENTWISE


def aligned(step: Step, value: Value) -> Shape:
    """The shape of an input, with 1 for each dimension of the result that it lacks."""
    rank, own = len(shape(step.outputs[0])), shape(value)
    if step.name != "broadcast_in_dim":
        return (1,) * (rank - len(own)) + own
    sizes = dict(zip(step.params["broadcast_dimensions"], own, strict=True))
    return tuple(sizes.get(dim, 1) for dim in range(rank))


def reduced(step: Step) -> int:
    """How many consecutive elements a reduction joins. Raises unless they are consecutive."""
    sizes, axes = shape(step.inputs[0]), step.params["axes"]
    if any(n > 1 and dim not in axes for dim, n in enumerate(sizes) if dim > min(axes)):
        raise Miss(f"it reduces the axes {tuple(axes)} of {sizes}, which are not the last")
    return size(step.inputs[0]) // size(step.outputs[0])


def is_total(step: Step, start: Value) -> bool:
    """Whether it adds up all the rows of a value that has the elements of `start`."""
    if step.name != "reduce_sum" or is_view(step) or size(step.inputs[0]) != size(start):
        return False
    sizes = shape(step.inputs[0])
    by_column = sizes[-1] == shape(start)[-1] == size(step.outputs[0])
    return by_column and len(sizes) - 1 not in step.params["axes"]


def check_operation(step: Step) -> None:
    """Raises unless a kernel has the step's arithmetic, in its dtypes."""
    if len(step.outputs) != 1 or not step.pure or step.placed:
        raise Miss("a kernel has no such operation")
    regroups = step.name in (*REDUCTIONS, "broadcast_in_dim")
    if not (regroups or is_elementwise(step) or is_view(step)):
        raise Miss("it is not row-wise, or a kernel lacks it")
    if not all(isinstance(size(value), int) for value in (*step.inputs, *step.outputs)):
        raise Miss("a shape is symbolic")
    read = step.inputs[:1] if is_view(step) else step.inputs
    allowed = FLOAT_TYPES if step.name in REDUCTIONS else _ELEMENTWISE.get(step.name, TYPES)
    names = [str(dtype(value)) for value in read]
    result = str(dtype(step.outputs[0]))
    unknown = [name for name in names if name not in allowed] + [result] * (result not in TYPES)
    if unknown:
        raise Miss(f"a kernel does not have it for {unknown[0]}")
    if step.name == "select_n":
        if names[0] != "bool" or len(names) != 3:
            raise Miss("a kernel selects between two values, by a boolean")
    elif step.name != CAST and (len({*names}) > 1 or result not in (names[0], "bool")):
        raise Miss("it mixes dtypes")
    if step.params.get("accuracy") is not None or abs(step.params.get("y", 0)) > _HIGHEST_POWER:
        raise Miss("a kernel does not have it with these parameters")
    order = [*step.params.get("broadcast_dimensions", ())]
    if order != sorted(order):
        raise Miss("it transposes")


def has_operation(step: Step) -> bool:
    try:
        check_operation(step)
    except Miss:
        return False
    return True


def span_after(step: Step, spans: dict[int, int], start: Value) -> int:
    """The span of the step's result, from those of the inputs that are made from `start`.

    Raises if the step mixes rows, or a kernel cannot group the columns as it does.
    """
    check_operation(step)
    columns, result = shape(start)[-1], shape(step.outputs[0])
    if is_view(step):
        if [*spans] != [0]:
            raise Miss("the rows say where it slices")
        return spans[0]
    if step.name in REDUCTIONS:
        count = reduced(step)
        if spans[0] * count > columns or columns % count:
            raise Miss("it reduces over rows")
        if spans[0] > 1:
            raise Miss("it reduces over groups of columns that were reduced already")
        if count < columns and count * dtype(start).itemsize > MAX_GROUP_BYTES:
            raise Miss(f"it reduces groups of over {MAX_GROUP_BYTES} bytes of columns")
    else:
        for index in spans:
            sizes = aligned(step, step.inputs[index])
            spread = [dim for dim, n in enumerate(sizes) if n != result[dim]]
            if spread and math.prod(sizes[spread[0] :]) > 1:
                raise Miss(f"it repeats the rows, from {shape(step.inputs[index])} to {result}")
    span, rest = divmod(size(start), math.prod(result) or 2 * size(start))
    if rest or columns % span:
        raise Miss(f"it makes {result} of rows of {columns} columns")
    if span < columns and span & (span - 1):
        raise Miss(f"it groups {span} columns, which is not a power of two")
    return span


def constant(number: float, kind: str) -> Instruction:
    held = np.asarray(number).astype(kind).astype(np.float32 if kind in FLOAT_TYPES else np.int32)
    return Instruction("constant", kind, (), int(held.view(np.uint32)))


def _power(emit: Emit, kind: str, base: int, exponent: int) -> int:
    if exponent <= 0:
        one = emit(constant(1, kind))
        inverse = exponent and _power(emit, kind, base, -exponent)
        return emit(Instruction("div", kind, (one, inverse))) if exponent else one
    if exponent == 1:
        return base
    half = _power(emit, kind, base, exponent // 2)
    square = emit(Instruction("mul", kind, (half, half)))
    return emit(Instruction("mul", kind, (square, base))) if exponent % 2 else square


def elementwise(emit: Emit, step: Step, values: tuple[int, ...]) -> int:
    """Emits the step, whose inputs are those instructions."""
    name, kind, read = step.name, str(dtype(step.outputs[0])), str(dtype(step.inputs[-1]))

    def made(operation: str, *own: int, kind: str = kind) -> int:
        return emit(Instruction(operation, kind, own))

    if name == CAST:
        return values[0] if kind == read else made("convert", *values)
    if name in ("square", "integer_pow"):
        return _power(emit, kind, values[0], step.params.get("y", 2))
    if name in ("gt", "ge"):
        return made(name.replace("g", "l"), *reversed(values))
    if name == "clamp":
        return made("min", made("max", values[1], values[0]), values[2])
    if name == "is_finite":
        wide = values[0] if read == "float32" else made("convert", *values, kind="float32")
        return made("lt", made("abs", wide, kind="float32"), emit(constant(math.inf, "float32")))
    if name == "not":
        return made("bit_xor", *values, emit(constant(-1, kind)))
    if name == "round":
        return made("round_to_even" if step.params["rounding_method"] else "round_away", *values)
    if name in ("and", "or", "xor"):
        return made(f"bit_{name}", *values)
    return made({"add_any": "add", "select_n": "select"}.get(name, name), *values)
