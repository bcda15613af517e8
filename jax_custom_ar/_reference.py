"""One rank's arithmetic in plain JAX: what the kernels compute, for devices without them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_custom_ar._quant import Format, column_scales, swizzle
from jax_custom_ar._spec import Arrays, Spec, message_shape

_F32 = jnp.float32
_WIRE = Format("dynamic_fp8", 128)


def rounded(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds once to `dtype`. Without the barrier XLA deletes a narrowing that is widened again."""
    return lax.optimization_barrier(value.astype(dtype))


def _settled(product: jax.Array) -> jax.Array:
    """Makes a float32 product round before it is added to anything.

    The CPU compiler fuses a multiplication into the next addition or not, depending on the shape
    and through any barrier. It cannot see through a selection on the product.
    """
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def _quotient(a: jax.Array, b: jax.Array | float) -> jax.Array:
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


def _tree_sum(values: jax.Array) -> jax.Array:
    """Sums each row in an order that depends on its length alone, unlike `jnp.sum`."""
    columns = values.shape[-1]
    padding = (1 << (columns - 1).bit_length()) - columns
    values = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)])
    while values.shape[-1] > 1:
        low, high = jnp.split(values, 2, axis=-1)
        values = low + high
    return values


def source(spec: Spec, operands: Arrays) -> jax.Array:
    """What this rank contributes to the sum."""
    x, weights = operands["x"], operands.get("expert_weights")
    if spec.source == "plain":
        return x
    total = jnp.zeros(message_shape(spec, operands), _F32)
    if spec.source == "expert_sum":
        for expert in range(len(x)):
            scale = operands["expert_weights"][expert, :, None].astype(_F32)
            active = expert < operands.get("expert_count", len(x))
            total = total + jnp.where(active, _settled(scale * x[expert].astype(_F32)), 0)
    elif len(x):
        for slot, index in enumerate(operands["expert_indices"].T):
            term = jnp.take(x, index, axis=0, mode="clip").astype(_F32)
            if weights is not None:
                term = _settled(weights[:, slot, None].astype(_F32) * term)
            total = total + jnp.where(((index >= 0) & (index < len(x)))[:, None], term, 0)
    if "shared" in operands:
        total = total + operands["shared"].astype(_F32)
    return rounded(total, x.dtype)


def _norm(spec: Spec, v: jax.Array, weight: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    v = v.astype(_F32)
    mean = _settled(_tree_sum(_settled(v * v)) * _F32(1 / v.shape[-1]))
    # XLA's CPU rsqrt is an approximation that differs between vector and scalar code.
    root = lax.optimization_barrier(jnp.sqrt(mean + _F32(spec.eps)))
    y = v * lax.optimization_barrier(1 / root)
    if weight is not None:
        if spec.round_before_weight:
            y = rounded(y, dtype).astype(_F32)
        y = y * (_F32(spec.weight_offset) + weight.astype(_F32))
    return rounded(y, dtype)


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return (biased_exponent << 23).view(_F32)


def _narrow(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Saturates and rounds to nearest even in a tiny format, and returns that as float32.

    XLA's own casts overflow to NaN, may round twice, and are deleted when widened again.
    """
    info = jnp.finfo(dtype)
    value = jnp.clip(value, -float(info.max), float(info.max))
    exponent = jnp.clip((value.view(jnp.int32) >> 23) & 0xFF, 127 + info.minexp, 253) - info.nmant
    return jnp.round(value * _power_of_two(254 - exponent)) * _power_of_two(exponent)


def _block_max(y: jax.Array, fmt: Format) -> jax.Array:
    """The largest magnitude in each block. On the bits, so that NaN wins on every device."""
    columns = y.shape[-1]
    block, blocks = fmt.block_columns(columns), fmt.blocks(columns)
    padding = [(0, 0)] * (y.ndim - 1) + [(0, blocks * block - columns)]
    bits = jnp.pad(y.view(jnp.int32) & 0x7FFFFFFF, padding)
    return bits.reshape(*y.shape[:-1], blocks, block).max(axis=-1).view(_F32)


def _dynamic_codes(y: jax.Array, scales: jax.Array, fmt: Format) -> jax.Array:
    divisor = column_scales(fmt, scales, y.shape)
    return _narrow(jnp.where(divisor == 0, 0, _quotient(y, divisor)), fmt.code_dtype)


def quantize(fmt: Format, y: jax.Array, scale: jax.Array | None) -> Arrays:
    """The `quant` and `scales` results for the rounded norm `y`."""
    y = y.astype(_F32)
    gain = _F32(1) if scale is None else lax.optimization_barrier(1 / scale)
    if fmt.kind == "fp8":
        return {"quant": _narrow(y * gain, fmt.code_dtype).astype(fmt.code_dtype)}

    def per_column(blocks: jax.Array) -> jax.Array:
        return jnp.repeat(blocks, y.shape[-1] // blocks.shape[-1], axis=-1)

    amax = _block_max(y, fmt)
    amax = jnp.where(jnp.isinf(amax), jnp.finfo(_F32).max, amax)
    if fmt.kind == "dynamic_fp8":
        scales = _quotient(amax, 448)
        codes = _dynamic_codes(y, scales, fmt)
    elif fmt.kind == "mxfp8":
        exponent = (_quotient(amax, 448).view(jnp.int32) + 0x7FFFFF) >> 23
        inverse = jnp.where(jnp.isnan(amax), jnp.nan, _power_of_two(254 - exponent))
        codes = _narrow(y * per_column(inverse), fmt.code_dtype)
        scales = jnp.where(jnp.isnan(amax), 0xFF, exponent).astype(jnp.uint8).view(fmt.scale_dtype)
    else:
        factor = _narrow(_quotient(gain * amax, 6), jnp.float8_e4m3fn)
        scaled = y * per_column(_quotient(jnp.broadcast_to(gain, factor.shape), factor))
        codes = _narrow(jnp.where(per_column(factor > 0), scaled, 0), fmt.code_dtype)
        scales = factor.astype(fmt.scale_dtype)
    return {
        "quant": codes.astype(fmt.code_dtype),
        "scales": swizzle(scales) if fmt.swizzled else scales,
    }


def through_fp8_wire(values: jax.Array) -> jax.Array:
    """The float32 values that arrive when rows travel as block-scaled FP8."""
    values = values.astype(_F32)
    scales = _quotient(_block_max(values, _WIRE), 448)
    codes = _dynamic_codes(values, scales, _WIRE)
    return _settled(codes * column_scales(_WIRE, scales, values.shape))


def local(spec: Spec, operands: Arrays) -> Arrays:
    """A whole call that has no exchange."""
    z = source(spec, operands)
    if not spec.norm:
        return {"sum": z}
    dtype = z.dtype
    if "bias" in operands:
        z = rounded(z.astype(_F32) + operands["bias"].astype(_F32), dtype)
    if "pre_weight" in operands:
        z = _norm(spec, z, operands["pre_weight"], dtype)
    if (residual := operands.get("residual")) is not None:
        z = rounded(_settled(z.astype(_F32)) + residual.astype(_F32), residual.dtype)
    y = _norm(spec, z, operands.get("weight"), dtype)
    results = {"norm": y, "residual": z}
    if spec.quant:
        results |= quantize(spec.quant, y, operands.get("scale"))
    return {name: results[name] for name in spec.results}
