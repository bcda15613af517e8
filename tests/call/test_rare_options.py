"""LayerNorm, the rarer norms, quantisers and sources, against the oracle in every way."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from tests.support import cases, oracle
from tests.support.cases import DTYPES, EXACT, EXCHANGES, RARE_QUANTS, RARE_SOURCES, Case, each, on
from tests.support.oracle import BF16, F32
from tests.support.unfused import normal
from tests.support.ways import AXIS

LAYER_NORM = {"subtract_mean": True, "norm_bias": "T"}
# On four multiprocessors, these reach every shape in which options have kernels of their own.
OWN_KERNELS = (
    *(("local", 1, rows) for rows in (1, 9)),
    *(("one_shot", 2, rows) for rows in (1, 4, 13)),
    *(("one_shot", 4, rows) for rows in (1, 9)),
    ("one_shot", 8, 1),
    ("two_shot", 4, 9),
)


@each(
    cases.pairwise(
        Case(),
        via=("local", "one_shot", "two_shot", "xla"),
        world=(2, 3),
        shard_residual=(False, True),
        dtype=tuple(DTYPES),
        shape=((1, 64), (5, 1440), (2, 3, 160), (3, 1027)),
        source=("plain", *RARE_SOURCES),
        quant=(None, *RARE_QUANTS),
        keep_norm=(False, True),
        residual=(None, "T", "f32"),
        weight=(None, "T", "f32"),
        norm_bias=(None, "T", "f32"),
        subtract_mean=(False, True),
        pre_norm=(False, True),
        norm_before_rounding=(False, True),
        round_before_weight=(False, True),
    ),
    everywhere=5,
    sanitized=5,
)
def test_options_pairwise(ranks, case):
    local = case.via == "local"
    cases.check(dataclasses.replace(case, world=1) if local else case, ranks)


@each(
    [
        *(
            on(via, shape=(9, 512), quant="packed", source="biased_sum", **LAYER_NORM)
            for via in EXCHANGES
        ),
        *(
            on(via, world=world, shape=(rows, 2888), multiprocessors=4, **LAYER_NORM | options)
            for via, world, rows in OWN_KERNELS
            for options in ({"quant": "fp8"}, {"bias": "T", "weight": "f32", "norm_bias": "f32"})
        ),
        # Narrow; a cluster; over 32 segments; shared memory; scratch.
        *(on("local", shape=(37, h), **LAYER_NORM) for h in (24, 128)),
        *(on("one_shot", shape=(2, h), **LAYER_NORM) for h in (8192, 16384, 16387, 24579)),
    ],
    everywhere=6,
    sanitized=4,
)
def test_layer_norm(ranks, case):
    cases.check(case, ranks)


@each(
    [
        on(via, world=world, shape=(rows, 2880), multiprocessors=4, quant=quant, weight=weight)
        for via, world, rows in OWN_KERNELS
        for quant, weight in (
            ("mxfp4_swizzled", "T"),
            ("powers", "f32"),
            ("packed", "T"),
            ("int8", "T"),
            ("int8_columns", "f32"),
        )
    ],
    everywhere=5,
    sanitized=9,
)
def test_rare_scales(ranks, case):
    cases.check(case, ranks)


@each(
    (
        on(
            "two_shot",
            shape=(133, 4096),
            quant=quant,
            shard_residual=sharded,
            workspace_bytes=2 << 20,
        )
        for quant, sharded in (("packed", True), ("powers", True), ("nvfp4_8x4", False))
    ),
    everywhere=3,
)
def test_tiles_of_a_message_in_pieces(ranks, case):
    cases.check(case, ranks, launches=2)


@pytest.mark.parametrize(("dtype", "columns"), [(F32, 96), (F32, 1027), (BF16, 4096), (BF16, 128)])
@pytest.mark.parametrize("world", [2])
def test_layer_norm_of_rows_far_from_zero_is_accurate_and_the_same_in_any_kernel(
    ranks, world, dtype, columns
):
    """The mean square less the squared mean would leave no bits of the last rows' variance."""
    group = ranks(world)
    means = np.float32([0, 0.3, 0.7, 1, 30, 3000 if dtype == F32 else 100])[:, None]
    x = (normal(0, world, 6, columns) + means).astype(dtype)

    def fn(x, bias):
        options = {"bias": bias, "norm_dtype": jnp.float32}
        outs = [car.all_reduce_layer_norm(x, AXIS, strategy=name, **options) for name in EXACT]
        z = outs[0].residual
        by_row = jnp.concatenate([car.layer_norm(z[i : i + 1], **options).norm for i in (0, 1, 5)])
        return z, [out.norm for out in outs] + [car.layer_norm(z, **options).norm], by_row

    bias = normal(1, columns)
    with group.kernels_ran(len(EXACT)):
        z, norms, by_row = group.agreed(group.run(fn, [x], [bias]))
    oracle.check_norm(norms[0], z, None, F32, bias, subtract_mean=True)
    for y in norms[1:]:
        oracle.assert_equal("norm", y, norms[0])
    oracle.assert_equal("norm", by_row, norms[0][[0, 1, 5]])


@pytest.mark.parametrize("name", RARE_QUANTS)
@pytest.mark.parametrize("world", [2])
def test_zeros_and_nans_survive_each_quantiser_and_the_wire(ranks, world, name):
    """The second row's exponents are all ones, as are the third's int8 codes."""
    group, spec = ranks(world), RARE_QUANTS[name]
    x = np.zeros((world, 4, 512), BF16)
    x[0, 1, 7], x[0, 2], x[0, 2, ::32], x[0, 3] = np.nan, -1, 127, normal(0, 512)

    def fn(x):
        out = car.all_reduce_rms_norm(x, AXIS, quant=spec, keep_norm=True, shard_residual=True)
        return spec.dequantize(out), out.norm

    with group.kernels_ran():
        values, norm = group.agreed(group.run(fn, [x]))
    assert not values[0].any() and np.isnan(values[1]).all()
    limit = getattr(spec, "max_abs", None) or np.inf
    assert oracle.relative_error(values[2:], np.clip(oracle.f32(norm[2:]), -limit, limit)) < 0.15


def test_the_bias_of_a_layer_norm_is_the_norms_own():
    x, inner, outer = normal(0, 3, 16), normal(1, 16), normal(2, 16)
    out = car.layer_norm(x, bias=outer, input_bias=inner, eps=0.0)
    np.testing.assert_array_equal(out.residual, x + inner)
    wanted = jax.nn.standardize(x + inner, epsilon=0.0) + outer
    np.testing.assert_allclose(out.norm, wanted, atol=2e-6)


ROWS, IDS = np.ones((2, 64), F32), np.zeros((2, 1), np.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: car.layer_norm(ROWS, norm_bias=ROWS[0]), TypeError, "takes bias="),
        (lambda: car.layer_norm(ROWS, bias=ROWS), ValueError, r"bias has shape \(2, 64\)"),
        (lambda: car.rms_norm(ROWS, pre_norm=1), TypeError, "pre_norm is 1"),
        (lambda: car.rms_norm(ROWS[:, :48], quant=car.MXFP4()), ValueError, "multiple of 32"),
        (lambda: car.MXFP4("packed"), ValueError, "layout is 'packed'"),
        (lambda: car.DynamicFP8(128, "swizzled"), ValueError, "layout is 'swizzled'"),
        (lambda: car.DynamicInt8(min_scale=2), ValueError, "min_scale is 2.0"),
        (lambda: car.DynamicFP8(max_abs=0), ValueError, "max_abs is 0"),
        (lambda: car.rms_norm(car.ExpertGather(ROWS, IDS, bias=ROWS)), TypeError, "go together"),
        (
            lambda: car.rms_norm(car.ExpertSum(ROWS[None], ROWS[:1, :2], bias=ROWS)),
            ValueError,
            "ExpertSum.bias has shape",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
