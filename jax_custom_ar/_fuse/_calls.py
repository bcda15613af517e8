"""The calls that stand in for a chain."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_custom_ar._api._all_reduce import all_reduce
from jax_custom_ar._api._all_reduce_rms_norm import all_reduce_rms_norm
from jax_custom_ar._api._fan_out import fan_out
from jax_custom_ar._api._rms_norm import rms_norm
from jax_custom_ar._call._quant import FP8, NormOutput
from jax_custom_ar._fuse._chains import Chain
from jax_custom_ar._fuse._fp8 import LIMIT
from jax_custom_ar._fuse._graph import dtype, shape
from jax_custom_ar._fuse._program import Step
from jax_custom_ar._fuse._sums import stacked_dimension
from jax_custom_ar._rules._transposes import retype


def _on_ranks(psum: Step, call: Callable[[jax.Array, Any], Any], x: jax.Array) -> Any:
    """`call(x, axis_name)` over the ranks of `psum`."""
    dimension = stacked_dimension(psum)
    if dimension is None:
        return call(x, psum.params["axes"])
    axis = object()
    copies = jax.vmap(lambda own: call(own, axis), dimension, axis_name=axis)(x)
    return jax.tree.map(lambda copy: copy[0], copies)


def sum_alone(psum: Step, strategy: str, x: Any) -> list[jax.Array]:
    total = _on_ranks(psum, functools.partial(all_reduce, strategy=strategy), jnp.asarray(x))
    return [retype(total, psum.outputs[0].aval)]


def fan_out_as(pvary: Step, psum: Step, strategy: str, x: jax.Array) -> list[jax.Array]:
    return [retype(fan_out(x, psum.params["axes"], strategy=strategy), pvary.outputs[0].aval)]


def _options(chain: Chain, args: dict[str, jax.Array]) -> dict[str, Any]:
    own, z = dtype(chain.psum.inputs[0]), chain.residuals[-1]
    options: dict[str, Any] = {"eps": chain.eps}
    for name, array in args.items():
        # A float32 addition makes a float32 stream, even from a narrow residual.
        wide = array.dtype != own or (name == "residual" and dtype(z) != own)
        array = array.astype(jnp.float32 if wide else own)
        options[name] = jnp.broadcast_to(array, shape(z)) if name == "residual" else array.ravel()
    if chain.weight:
        options["weight_offset"] = chain.weight.offset
        options["round_before_weight"] = chain.weight.rounded_before
    return options


def _quantised(
    call: Callable[..., NormOutput], keep_norm: bool, scale: jax.Array, *args: Any
) -> NormOutput:
    """The call with its quantiser, and with the derivative of the cast that it replaces."""

    @jax.custom_jvp
    def fused(scale: jax.Array, *args: Any) -> NormOutput:
        return call(*args, quant=FP8(scale), keep_norm=keep_norm)

    def cast_after(scale: jax.Array, *args: Any) -> NormOutput:
        out = call(*args)
        assert out.norm is not None
        scaled = jnp.clip(out.norm.astype(jnp.float32) * (1 / scale), -LIMIT, LIMIT)
        codes = scaled.astype(jnp.float8_e4m3fn)
        return NormOutput(out.norm if keep_norm else None, out.residual, codes)

    fused.defjvp(functools.partial(jax.jvp, cast_after))
    return fused(scale, *args)


def whole_chain(
    chain: Chain, strategy: str, summed: bool, keep_norm: bool, x: Any, *operands: Any
) -> list[jax.Array | None]:
    """The values of `chain.results`. If `summed`, `x` is the sum and not a rank's part of it."""
    args = {name: jnp.asarray(a) for name, a in zip(chain.operands, operands, strict=True)}
    scale = args.pop("scale", jnp.ones(())).astype(jnp.float32).reshape(())
    options, rows = _options(chain, args), shape(chain.residuals[-1])
    arrays = {name: options.pop(name) for name in args}

    def call(x: jax.Array, arrays: dict[str, Any], **quant: Any) -> NormOutput:
        every = options | arrays | quant
        if summed:
            return rms_norm(x.reshape(rows), **every)
        return _on_ranks(
            chain.psum,
            lambda own, axes: all_reduce_rms_norm(
                own.reshape(rows), axes, strategy=strategy, **every
            ),
            x,
        )

    if chain.fp8:
        out = _quantised(call, keep_norm, 1 / scale if chain.fp8.inverse else scale, x, arrays)
    else:
        out = call(jnp.asarray(x), arrays)
    values = [out.residual] * len(chain.residuals) + [out.norm] * len(chain.norms) + [out.quant]
    return [
        None if value is None else retype(value, var.aval)
        for value, var in zip(values, chain.results, strict=False)
    ]
