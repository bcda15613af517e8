"""A row program in plain JAX. As in a kernel, a row's bits do not depend on the other rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_custom_ar._call._arguments import Arrays
from jax_custom_ar._call._rounding import quotient, rounded, settled, tree_sum
from jax_custom_ar._call._row_program import FLOAT_TYPES, Instruction, RowProgram

_F32 = jnp.float32
_OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    "round_to_even": lambda v: lax.round(v, lax.RoundingMethod.TO_NEAREST_EVEN),
    "round_away": lax.round,
    "div": quotient,
    # XLA's CPU rsqrt is an approximation that differs between vector and scalar code.
    "rsqrt": lambda v: 1 / lax.optimization_barrier(jnp.sqrt(v)),
    "bit_and": lax.bitwise_and,
    "bit_or": lax.bitwise_or,
    "bit_xor": lax.bitwise_xor,
    "select": lax.select_n,
    "convert": lambda v: v,
    "reduce_sum": lambda v: tree_sum(v)[..., 0],
    "reduce_max": lambda v: v.max(-1),
    "reduce_min": lambda v: v.min(-1),
}


def _held(value: jax.Array) -> jax.Array:
    return value.astype(_F32) if value.dtype.name in FLOAT_TYPES else value


def _constant(i: Instruction) -> jax.Array:
    bits = np.uint32(i.number or 0)
    is_float = i.dtype in FLOAT_TYPES
    return jnp.asarray(bits.view(np.float32) if is_float else bits.view(np.int32).astype(i.dtype))


def _computed(i: Instruction, read: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    function = _OPERATIONS.get(i.operation) or getattr(lax, i.operation)
    if i.operation.startswith("reduce_"):
        size = i.number or shape[-1]
        value = function(jnp.broadcast_to(read[0], shape).reshape(*shape[:-1], -1, size))
        value = jnp.repeat(value, i.number, -1) if i.number else value
    else:
        value = function(*jnp.broadcast_arrays(*read))
    if i.dtype not in FLOAT_TYPES:
        return value.astype(i.dtype)
    # Each result is final before the next operation reads it, whatever XLA would fuse.
    return settled(_held(rounded(value.astype(_F32), i.dtype)))


def evaluate(program: RowProgram, total: jax.Array, inputs: Arrays) -> Arrays:
    """The results for the rounded sum `total`. Each input has its rank, and broadcasts to it."""
    values, names = [_held(total)], iter(program.inputs)
    for i in program.instructions[1:]:
        read = [values[value] for value in i.values]
        if i.operation == "input":
            values.append(_held(inputs[next(names)]))
        elif i.operation == "constant":
            values.append(_constant(i))
        elif i.operation == "total":
            values.append(jnp.broadcast_to(read[0], total.shape).sum(range(total.ndim - 1)))
        elif i.is_result:
            whole = jnp.broadcast_to(read[0], total.shape).astype(i.dtype)
            values.append(whole[..., :: i.number or total.shape[-1]])
        else:
            values.append(_computed(i, read, total.shape))
    results = (value for i, value in zip(program.instructions, values, strict=True) if i.is_result)
    return dict(zip(program.results, results, strict=True))
