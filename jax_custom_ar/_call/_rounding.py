"""Operations that round as the kernels do, where XLA would take liberties."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

_F32 = jnp.float32


def rounded(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds once to `dtype`. Without the barrier XLA deletes a narrowing that is widened again."""
    return lax.optimization_barrier(value.astype(dtype))


def settled(product: jax.Array) -> jax.Array:
    """Makes a float32 product round before it is added to anything.

    The CPU compiler fuses a multiplication into the next addition or not, depending on the shape
    and through any barrier. It cannot see through a selection on the product.
    """
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def quotient(a: jax.Array, b: jax.Array | float) -> jax.Array:
    """`a / b`. XLA would multiply by the reciprocal of a constant or broadcast `b`.

    The divisor depends on `a`, or `vmap` would broadcast it after the barrier.
    """
    return a / lax.optimization_barrier(jnp.where(jnp.isnan(a), a, jnp.asarray(b, _F32)))


def ordered_sum(parts: jax.Array) -> jax.Array:
    """The float32 sum over the first axis, left to right."""
    total = parts[0].astype(_F32)
    for index in range(1, len(parts)):
        total = total + parts[index].astype(_F32)
    return total


def tree_sum(values: jax.Array) -> jax.Array:
    """Sums each row in an order that depends on its length alone, unlike `jnp.sum`."""
    columns = values.shape[-1]
    padding = (1 << (columns - 1).bit_length()) - columns
    values = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)])
    while values.shape[-1] > 1:
        low, high = jnp.split(values, 2, axis=-1)
        values = low + high
    return values
