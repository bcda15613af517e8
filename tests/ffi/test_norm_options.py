"""The results of a norm left in float32, and of eps as an operand, in calls built by hand."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import routes
from tests.support.by_hand import E2M1, E4M3, assert_same_bits, call, random
from tests.support.oracle import BF16, F16, F32

pytestmark = pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")

LOCAL = routes.Route("none")
# A float32 norm is a few roundings from the exact one. One rounded to float16 is 200 times as far.
FLOAT32_ERROR = 2e-6


def run_norm(ranks, route, operands, results, **changes):
    """A version 2 call on four ranks, or on one. Every result has a leading axis of ranks."""
    world, rows, columns = operands["x"].shape
    attributes = {"version": 2, "elements": rows * columns, "columns": columns} | changes
    kept = -(-rows // world) if route.sharded else rows
    results = {"residual": ((kept, columns), operands["x"].dtype)} | results
    if columns > 24576:
        results["scratch"] = ((1, -(-columns // 8) * 8), F32)
    results = {role: ((world, *shape), dtype) for role, (shape, dtype) in results.items()}
    if route == LOCAL:
        return call(operands, results, attributes, {})
    group = routes.connect(ranks)
    route = routes.usable(group, route)
    plan = {"exchange": route.exchange, "shard_residual": int(route.sharded), "stacked": "x"}
    plan |= {"group": "vmap/4", "world": 4, "ranks": 4}
    plan |= {"second_island": 0b1010 if route.exchange == "fp8_wire_islands" else 0}
    with group.kernels_ran():
        return call(operands, results, attributes, plan)


def x_for(route, rows, columns, dtype=BF16):
    return random((1 if route == LOCAL else 4, rows, columns), dtype)


def whole_residual(route, got, rows):
    """What the last norm read, which leaves a lossy exchange's error out of a comparison."""
    residual = got["residual"].astype(np.float64)
    return np.concatenate(residual)[None, :rows] if route.sharded else residual


def exact_norm(z, eps=1e-6):
    z = np.asarray(z, np.float64)
    return z / np.sqrt(np.mean(z * z, axis=-1, keepdims=True) + eps)


def assert_float32_close(got, want):
    np.testing.assert_allclose(got, np.broadcast_to(want, got.shape), rtol=FLOAT32_ERROR)


def assert_rounded_from(got, exact, dtype, then=lambda value: value):
    """`got` is `then` of `exact` rounded to `dtype`: either way, where float32 could not tell."""
    ends = [then((exact * (1 + sign * FLOAT32_ERROR)).astype(dtype)) for sign in (-1, 1)]
    assert ((got == ends[0]) | (got == ends[1])).all()


# A ragged width takes the general kernels, which keep the last of these in scratch.
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"), [(BF16, 7, 1024), (F16, 7, 1024), (BF16, 5, 203), (F16, 2, 24589)]
)
@pytest.mark.parametrize("route", [LOCAL, *routes.ROUTES], ids=str)
def test_a_wide_norm_is_not_rounded(ranks, route, dtype, rows, columns):
    operands = {"x": x_for(route, rows, columns, dtype), "weight": random(columns, dtype, seed=1)}
    got = run_norm(ranks, route, operands, {"norm": ((rows, columns), F32)}, wide_norm=1)
    want = exact_norm(whole_residual(route, got, rows)) * operands["weight"].astype(np.float64)
    assert_float32_close(got["norm"], want)
    narrow = run_norm(ranks, route, operands, {"norm": ((rows, columns), dtype)})
    assert_same_bits(got | {"norm": got["norm"].astype(dtype)}, narrow)


def test_a_wide_norm_changes_nothing_in_float32(ranks):
    operands, results = {"x": x_for(LOCAL, 3, 256, F32)}, {"norm": ((3, 256), F32)}
    assert_same_bits(*(run_norm(ranks, LOCAL, operands, results, wide_norm=w) for w in (0, 1)))


def test_a_wide_norm_still_rounds_before_the_weight(ranks):
    x, weight = x_for(LOCAL, 3, 256), random(256, F32, seed=1)
    options = {"wide_norm": 1, "round_before_weight": 1}
    got = run_norm(ranks, LOCAL, {"x": x, "weight": weight}, {"norm": ((3, 256), F32)}, **options)
    assert_rounded_from(got["norm"], exact_norm(x), BF16, lambda y: y.astype(F32) * weight)


def test_a_wide_norm_still_rounds_the_first_of_two_norms(ranks):
    x, weight = x_for(LOCAL, 3, 256), random(256, F32, seed=1)
    # A float32 residual of zeros shows the first norm as it is.
    operands = {"x": x, "pre_weight": weight, "residual": np.zeros((3, 256), F32)}
    results = dict.fromkeys(("residual", "norm"), ((3, 256), F32))
    got = run_norm(ranks, LOCAL, operands, results, wide_norm=1)
    assert_rounded_from(got["residual"], exact_norm(x) * weight, BF16)
    assert_float32_close(got["norm"], exact_norm(got["residual"]))


# The codes' dtype, the scales' dtype and the block. Dynamic scales span lanes, a row, or neither.
QUANTISERS = [
    ("fp8", E4M3, None, 1024),
    ("mxfp8", E4M3, jnp.float8_e8m0fnu, 32),
    ("nvfp4", E2M1, E4M3, 16),
    *(("dynamic_fp8", E4M3, F32, block) for block in (128, 1024, 100)),
]


@pytest.mark.parametrize(
    ("quant", "codes", "scales", "block"), QUANTISERS, ids=[f"{q[0]}-{q[3]}" for q in QUANTISERS]
)
@pytest.mark.parametrize("route", [LOCAL, routes.Route("two_shot", sharded=True)], ids=str)
def test_a_quantiser_reads_the_wide_norm(ranks, route, quant, codes, scales, block):
    operands, wide = {"x": x_for(route, 7, 1024)}, {"norm": ((7, 1024), F32)}
    results = {"quant": ((7, 1024), codes)}
    if quant in ("fp8", "nvfp4"):
        operands["scale"] = np.full(1, 0.125, F32)
    if scales:
        results["scales"] = ((7, -(-1024 // block)), scales)
    options = {"quant": quant, "quant_block": block}
    got = run_norm(ranks, route, operands, results | wide, wide_norm=1, **options)

    y = got.pop("norm")
    assert_float32_close(y, exact_norm(whole_residual(route, got, 7)))
    divisor = operands.get("scale", 1)
    if scales:
        amax = np.maximum.reduceat(np.abs(y), np.arange(0, 1024, block), axis=-1)
        wanted = amax / divisor / np.float32(jnp.finfo(codes).max)
        wanted = np.exp2(np.ceil(np.log2(wanted))) if quant == "mxfp8" else wanted
        assert got["scales"].tobytes() == wanted.astype(scales).tobytes()
        divisor = divisor * np.repeat(got["scales"].astype(F32), block, axis=-1)[..., :1024]
    assert_rounded_from(got["quant"], y.astype(np.float64) / divisor, codes)
    # The norm need not be stored for that.
    assert_same_bits(got, run_norm(ranks, route, operands, results, wide_norm=1, **options))
    narrow = run_norm(ranks, route, operands, results, **options)
    assert got["quant"].tobytes() != narrow["quant"].tobytes(), "these inputs show no difference"


@pytest.mark.parametrize(("dtype", "columns"), [(BF16, 1024), (F16, 203), (F32, 256)])
@pytest.mark.parametrize("route", [LOCAL, *routes.ROUTES], ids=str)
def test_the_operand_eps_replaces_the_attribute(ranks, route, dtype, columns):
    x, results = x_for(route, 7, columns, dtype), {"norm": ((7, columns), dtype)}
    got = run_norm(ranks, route, {"x": x, "eps": np.array(0.75, F32)}, results, eps=100.0)
    want = exact_norm(whole_residual(route, got, 7), 0.75)
    if dtype == F32:
        assert_float32_close(got["norm"], want)
    else:
        assert_rounded_from(got["norm"], want, dtype)
    assert_same_bits(got, run_norm(ranks, route, {"x": x}, results, eps=0.75))


def test_each_rank_has_its_own_eps_in_both_norms(ranks):
    x, eps = x_for(routes.ONE_SHOT, 3, 256, F32), np.array([0, 0.5, 2, 8], F32)
    operands = {"x": x, "pre_weight": np.ones(256, F32), "eps": eps}
    got = run_norm(ranks, routes.ONE_SHOT, operands, {"norm": ((3, 256), F32)}, stacked="x eps")
    each = eps[:, None, None]
    assert_float32_close(got["residual"], exact_norm(x[0] + x[1] + x[2] + x[3], each))
    assert_float32_close(got["norm"], exact_norm(got["residual"], each))
