"""Quantised outputs as their consumers read them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from tests.support import cases, oracle
from tests.support.oracle import BF16, f64

QUANTS = cases.QUANTS | cases.RARE_QUANTS


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(BF16)


def values(spec, out):
    """What the codes stand for, by the documented formula."""
    result, columns = f64(out.quant), out.quant.shape[-1]
    if out.scales is not None:
        block = oracle.block_of(spec, columns)
        scales = oracle.linear_scales(spec, np.asarray(out.scales), result.shape)
        result = result * oracle.per_column(scales, block, columns).reshape(result.shape)
    return result * f64(getattr(spec, "scale", 1))


@pytest.mark.parametrize(("name", "error"), [("mxfp8", 0.05), ("nvfp4", 0.16), ("mxfp4", 0.2)])
def test_linear_outputs_feed_scaled_dot(name, error):
    spec = QUANTS[name]
    a, b = (car.rms_norm(normal(rows, 256), quant=spec, keep_norm=True) for rows in (8, 24))
    got = jax.lax.scaled_dot(
        a.quant,
        b.quant,
        lhs_scale=a.scales,
        rhs_scale=b.scales,
        dimension_numbers=(((1,), (1,)), ((), ())),
        preferred_element_type=jnp.float32,
    )
    got = f64(got) * f64(getattr(spec, "scale", 1)) ** 2
    assert oracle.relative_error(got, values(spec, a) @ values(spec, b).T) < 1e-6
    assert oracle.relative_error(got, f64(a.norm) @ f64(b.norm).T) < error


@pytest.mark.parametrize("name", [name for name in QUANTS if name])
def test_dequantize_follows_the_documented_formula(name):
    spec = QUANTS[name]
    out = car.rms_norm(normal(3, 45, 160), quant=spec, keep_norm=True)
    got = np.asarray(jax.jit(lambda spec, out: spec.dequantize(out))(spec, out))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, values(spec, out), rtol=2.0**-23)
    limit = getattr(spec, "max_abs", None) or np.inf
    error = oracle.relative_error(got, np.clip(f64(out.norm), -limit, limit))
    assert error < {"nvfp4": 0.11, "mxfp4": 0.14}.get(name[:5], 0.04)


@pytest.mark.needs(ranks="vmap")
def test_the_even_nvfp4_element_is_in_the_low_nibble():
    weight = np.float32([0.5, 6, -1, 2] + [0] * 12)

    @jax.jit
    def packed(x):
        codes = car.rms_norm(x, weight=weight, quant=car.NVFP4(1)).quant
        return jax.lax.bitcast_convert_type(codes.reshape(8, 2), jnp.uint8)

    assert packed(np.ones(16, BF16)).tolist() == [0x71, 0x4A] + [0] * 6
