"""Builds and runs a custom call without the library's own lowering."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_custom_ar._base import _native
from tests.support.oracle import BF16

E4M3, E2M1 = jnp.float8_e4m3fn, jnp.float4_e2m1fn
USUAL = {
    "version": 1,
    "call": "a call built by hand",
    "stacked": "x",
    "ranks": 4,
    "elements": 6 * 64,
    "columns": 64,
    "source": "plain",
    "exchange": "two_shot",
    "group": "vmap/4",
    "world": 4,
    "second_island": 0,
    "eps": 0.0,
    "weight_offset": 0.0,
    "round_before_weight": 0,
    "shard_residual": 0,
    "quant": "none",
    "quant_block": 0,
    "swizzled": 0,
}


def call(operands, results, changes, usual=USUAL):
    """Runs the call. An operand given as (shape, dtype) is all ones; a None attribute is absent."""
    attributes = usual | {"operands": " ".join(operands), "results": " ".join(results)} | changes
    types = {int: np.int64, float: np.float32}
    attributes = {k: types.get(type(v), type(v))(v) for k, v in attributes.items() if v is not None}
    arrays = [np.ones(*o) if type(o) is tuple else o for o in operands.values()]
    target = jax.ffi.ffi_call(_native.TARGET, [jax.ShapeDtypeStruct(*r) for r in results.values()])
    values = jax.jit(lambda *a: target(*a, **attributes))(*arrays)
    return {r: np.asarray(v) for r, v in zip(results, values, strict=True) if r != "scratch"}


def random(shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    for role in got:
        assert got[role].tobytes() == want[role].tobytes(), role
