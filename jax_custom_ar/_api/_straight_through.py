"""`straight_through`."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar._call._quant import NormOutput, Quant
from jax_custom_ar._rules._transposes import undefined


@jax.custom_jvp
def _not_learned(scale: jax.Array) -> jax.Array:
    return scale


_not_learned.defjvps(lambda tangent, *_: undefined(tangent, "quant.scale"))


def straight_through(quant: Quant, out: NormOutput) -> jax.Array:
    """The float32 values of `quant.dequantize(out)`, with the derivative of `out.norm`.

    Args:
      quant: the spec that was passed to the call.
      out: the results of a call with `keep_norm=True`.
    """
    if not isinstance(quant, Quant):
        raise TypeError(f"quant is {quant!r}; pass the spec that was given to the call")
    if out.norm is None:
        raise ValueError("out.norm is None, but it carries the gradient; pass keep_norm=True")
    fixed = jax.tree.map(lambda scale: _not_learned(jnp.asarray(scale, jnp.float32)), quant)
    norm = out.norm.astype(jnp.float32)
    zero = jnp.where(jnp.isinf(norm), 0, norm - lax.stop_gradient(norm))
    return fixed.dequantize(lax.stop_gradient(out)) + zero
