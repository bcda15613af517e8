"""Which chains `fuse` recognises, and which it must leave."""

import warnings

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_custom_ar as car
from tests.support.unfused import (
    AXIS,
    BF16,
    F32,
    assert_close,
    cuda_calls,
    cuda_text,
    normal,
    on_mesh,
    on_vmap,
    rms_norm,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")

W, H = 4, 16
TOLERANCE = {F32: 2e-5, BF16: 2**-6}
CHAIN = ("psum", "residual", "norm")
PROGRAM = ("psum", "row program")


def arguments(dtype=F32, rows=(H,)):
    """Square by default, so that a broadcast along the wrong axis still has a valid shape."""
    x, residual = normal(0, W, *rows, H, dtype=dtype), normal(1, *rows, H, dtype=dtype)
    return x, residual, normal(2, H, dtype=dtype)


def psum(x):
    return lax.psum(x, AXIS)


def mean_square(z, axis=-1, keepdims=True):
    return jnp.mean(z**2, axis, keepdims=keepdims)


def check(fn, args, steps, reason="", tolerance=2e-5):
    """`fuse(fn)` gives what `fn` does, and reports its only sum as `steps` for `reason`."""
    fused = car.fuse(fn)
    report = fused.report(*args)
    (site,) = (*report.fused, *(site for site in report.missed if "pmax" not in site.reason))
    assert site.steps == steps and reason in site.reason, report
    assert bool(reason) == bool(site.reason), report
    assert_close(run(fused, *args), run(fn, *args), tolerance)


def llama(z, w):
    wide = z.astype(F32)
    return w * (wide * lax.rsqrt(mean_square(wide) + 0.25)).astype(z.dtype)


def gemma(z, w):
    variance = jnp.mean(jnp.square(z), axis=-1, keepdims=True)
    return z * lax.rsqrt(variance + 0.25) * (1 + jnp.expand_dims(w, range(z.ndim - 1)))


def hugging_face_gemma(z, w):
    wide = z.astype(F32)
    unit = wide / jnp.sqrt(jnp.power(wide, 2).mean(-1, keepdims=True) + 0.25)
    return (unit * (1.0 + w.astype(F32))).astype(z.dtype)


def flax_linen(z, w):
    return linen.RMSNorm(0.25, dtype=z.dtype).apply({"params": {"scale": w.astype(F32)}}, z)


def flax_nnx(z, w):
    layer = nnx.RMSNorm(H, epsilon=0.25, dtype=z.dtype, rngs=nnx.Rngs(0))
    layer.scale[...] = w.astype(F32)
    return layer(z)


SPELLINGS = {
    **{fn.__name__: fn for fn in (llama, gemma, hugging_face_gemma, flax_linen, flax_nnx)},
    "reciprocal": lambda z, w: z * jnp.reciprocal(jnp.sqrt(mean_square(z) + 0.25)) * w,
    "one_over": lambda z, w: w * (1 / jnp.sqrt(0.25 + (z * z).sum(-1) * (1 / H)))[..., None] * z,
    "weight_first": lambda z, w: w * z * (mean_square(z) + 0.25) ** -0.5,
    "no_weight": lambda z, w: z * lax.rsqrt(mean_square(z)),
    "einsum": lambda z, w: jnp.einsum("...k,k->...k", rms_norm(z), w),
    "weight_before_division": lambda z, w: w * z / jnp.sqrt(mean_square(z) + 0.25),
    "inner_jit": jax.jit(lambda z, w: rms_norm(checkpoint_name(z, "z"), w)),
}


@pytest.mark.parametrize(("dtype", "rows"), [(F32, (H,)), (BF16, (2, 3))])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_the_norm(spelling, dtype, rows):
    def fn(x, residual, w):
        z = residual + psum(x)
        return SPELLINGS[spelling](z, w), z

    args = arguments(dtype, rows)
    check(on_mesh(fn), args, CHAIN, tolerance=TOLERANCE[dtype])
    text = cuda_text(car.fuse(on_mesh(fn)), *args)
    assert text.count("@jax_custom_ar") == 1
    for left_over in ('all_reduce"', "sqrt", "stablehlo.multiply", "stablehlo.reduce"):
        assert left_over not in text
    if dtype == BF16 and spelling in ("llama", "flax_linen"):
        assert f"round_before_weight = {int(spelling == 'llama')}" in text


def to_fp8(y):
    return jnp.clip(y, -448, 448).astype(jnp.float8_e4m3fn)


def late_operands(x, r, w):
    z = psum(x) + jnp.sin(r)
    early_user = jnp.cos(z)
    return early_user, rms_norm(z, jnp.exp(w))


def shared_sum(x, r, w):
    s = psum(x)
    return rms_norm(r + s, w), 2 * s


def shared_root(x, r, w):
    z = r + psum(x)
    inverse = lax.rsqrt(mean_square(z) + 1e-6)
    return z * inverse * w, inverse, z * inverse, rms_norm(z, w * w)


def dropout(x, rate):
    keep = jax.random.bernoulli(jax.random.key(0), 1 - rate, x.shape)
    return jnp.where(keep, x / (1 - rate), 0)


@jax.custom_vjp
def own_sum(x):
    return psum(x)


own_sum.defvjp(lambda x: (psum(x), None), lambda _, g: (lax.pcast(2 * g, AXIS, to="varying"),))
own_norm = jax.custom_jvp(rms_norm)
own_norm.defjvps(lambda t, *_: 3 * t, None, None, None)


def unrounded(x, r, w):
    wide = psum(x.astype(BF16)).astype(F32) + r.astype(BF16).astype(F32)
    return rms_norm(wide, w).astype(BF16), wide.astype(BF16)


SCALED = ("psum", "scale", "residual", "norm")
WITH_BIAS = ("psum", "bias", "residual", "norm")
SANDWICH = ("psum", "norm", "residual", "norm")
CHAINS = {
    "no_residual": (lambda x, r, w: rms_norm(psum(x), w), ("psum", "norm"), ""),
    "bias_first": (lambda x, r, w: rms_norm(r + (psum(x) + w * w), w), WITH_BIAS, ""),
    "bias_last": (lambda x, r, w: rms_norm(r + psum(x) + w * w, w), WITH_BIAS, ""),
    "reshaped": (lambda x, r, w: rms_norm(r + psum(x.ravel()).reshape(H, H), w), CHAIN, ""),
    "broadcast_residual": (lambda x, r, w: rms_norm(r[:, :1] + psum(x), w), CHAIN, ""),
    "sandwich": (lambda x, r, w: gemma(r + gemma(psum(x), w * w), w), SANDWICH, ""),
    "unlike_norms": (lambda x, r, w: gemma(r + llama(psum(x), w), w), PROGRAM, ""),
    "late_operands": (late_operands, CHAIN, ""),
    "shared_sum": (shared_sum, PROGRAM, ""),
    "eps_array": (lambda x, r, w: rms_norm(r + psum(x), w, w[0] ** 2), CHAIN, ""),
    "mean": (lambda x, r, w: rms_norm(r + lax.pmean(x, AXIS), w), SCALED, ""),
    "column_scale": (lambda x, r, w: rms_norm(r + psum(x @ r) * w, w), SCALED, ""),
    "row_and_column_scales": (lambda x, r, w: rms_norm(r + r[:, :1] * psum(x @ r) / w), SCALED, ""),
    "scalar_on_residual": (lambda x, r, w: rms_norm(0.3 * r + psum(x), w), CHAIN, ""),
    "bias_after_norm": (lambda x, r, w: rms_norm(r + psum(x), w) + w, PROGRAM, ""),
    "whole_slice": (lambda x, r, w: rms_norm(r + lax.slice(psum(x), (0, 0), (H, H))), CHAIN, ""),
    "inactive_dropout": (lambda x, r, w: rms_norm(r + dropout(psum(x), 0.0), w), CHAIN, ""),
    "named": (lambda x, r, w: rms_norm(r + checkpoint_name(psum(x), "s"), w), CHAIN, ""),
    "custom_rules": (lambda x, r, w: own_norm(r + own_sum(x), w), CHAIN, ""),
    "shared_root": (shared_root, CHAIN, ""),
    "weight_by_row": (lambda x, r, w: rms_norm(r + psum(x), w[:, None]), PROGRAM, ""),
    "weight_from_sum": (
        lambda x, r, w: rms_norm(z := r + psum(x), z[0]),
        CHAIN,
        "the weight is not fused: the weight depends on this sum",
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_shapes_of_the_chain(name):
    fn, steps, reason = CHAINS[name]
    check(on_mesh(fn), arguments(), steps, reason)
    sums = [call for call in cuda_calls(car.fuse(on_mesh(fn)), *arguments()) if "all_" in call]
    assert sums == ["all_reduce_rows" if steps == PROGRAM else "all_reduce_rms_norm"]


@pytest.mark.parametrize("rows", [(), (1,)])
def test_one_row_is_not_taken_for_a_bias(rows):
    check(on_mesh(CHAINS["bias_first"][0]), arguments(rows=rows), WITH_BIAS)


@pytest.mark.parametrize("narrow", ["x", "residual"])
def test_a_float32_stream_stays_float32(narrow):
    def fn(x, r, w):
        z = r + psum(x)
        return rms_norm(z.astype(BF16), w), z

    x, r, w = arguments()
    # Small integers, so that the sum is exact and only the stream can round.
    x = np.round(4 * x).astype(BF16 if narrow == "x" else F32)
    args = x, r.astype(BF16 if narrow == "residual" else F32), w
    check(on_mesh(fn), args, CHAIN, tolerance=TOLERANCE[BF16])
    assert_close(*(jax.jit(f)(*args)[1] for f in (car.fuse(on_mesh(fn)), on_mesh(fn))), 0)


CASTS = {
    "divided": (lambda y, w: to_fp8(y / 0.01), ""),
    "multiplied": (lambda y, w: to_fp8(jnp.abs(w[0]) * y), ""),
    "clamped": (lambda y, w: lax.clamp(-448.0, y, 448.0).astype(jnp.float8_e4m3fn), ""),
    "kept": (lambda y, w: (to_fp8(y / 0.01), y), ""),
    "unclipped": (lambda y, w: (y / 0.5).astype(jnp.float8_e4m3fn), "does not follow a clip"),
    "other_clip": (lambda y, w: jnp.clip(y, -1, 448).astype(jnp.float8_e4m3fn), "a clip to"),
    "by_column": (lambda y, w: to_fp8(y / w), "not scaled by one scalar"),
    "inverted": (lambda y, w: to_fp8(2 / y), "not scaled by one scalar"),
    "dynamic": (lambda y, w: to_fp8(y / jnp.abs(y).max()), "scale depends on this sum"),
}


def check_other_cast(cast, args, reason):
    """It is a row program's, as far as it goes by rows. Beside a matmul it is left to XLA."""
    fn = on_mesh(lambda x, r, w: cast(rms_norm(r + psum(x), w), w))
    (site,) = car.fuse(fn).report(*args).fused
    assert site.steps == PROGRAM
    assert_close(run(car.fuse(fn), *args), run(fn, *args))
    beside = on_mesh(lambda x, r, w: (cast(y := rms_norm(r + psum(x), w), w), y @ w))
    (site,) = car.fuse(beside).report(*args).fused
    assert site.steps == CHAIN and reason in site.reason


@pytest.mark.parametrize("name", CASTS)
def test_fp8_casts(name):
    cast, reason = CASTS[name]
    fn = on_mesh(lambda x, r, w: cast(rms_norm(r + psum(x), w), w))
    if reason:
        return check_other_cast(cast, arguments(), reason)
    check(fn, arguments(), (*CHAIN, "fp8"))
    results = {"kept": "norm residual quant"}.get(name, "residual quant")
    text = cuda_text(car.fuse(fn), *arguments())
    assert f'results = "{results}"' in text


def test_a_fused_cast_keeps_the_derivative_that_jax_gives_the_cast():
    fn = on_mesh(lambda x, r, w: to_fp8(rms_norm(r + psum(x), w) / 0.25).astype(F32).sum())
    got, want = (jax.jit(jax.grad(f, (0, 1, 2)))(*arguments()) for f in (car.fuse(fn), fn))
    assert np.asarray(want[2]).all()
    assert_close(got, want)


def test_custom_rules_still_give_the_derivative():
    fn = on_mesh(lambda x, r, w: jnp.sin(CHAINS["custom_rules"][0](x, r, w)).sum())
    assert_close(*(run(jax.grad(f, (0, 1)), *arguments()) for f in (car.fuse(fn), fn)))


def test_a_norm_kept_in_float32_is_not_rounded():
    fn = on_mesh(lambda x, r, w: linen.RMSNorm().apply({"params": {"scale": w}}, r + psum(x)))
    x, r, w = arguments()
    # Small integers, so that nothing before the norm rounds.
    args = np.round(4 * x).astype(BF16), np.round(4 * r).astype(BF16), w
    check(fn, args, CHAIN)
    assert "wide_norm = 1" in cuda_text(car.fuse(fn), *args)


def test_a_norm_of_the_unrounded_sum_beside_a_narrow_residual():
    check(on_mesh(unrounded), arguments(), CHAIN, tolerance=TOLERANCE[BF16])


def test_a_scale_that_may_differ_between_ranks_is_applied_after_the_sum():
    def fn(x, r, w):
        return lax.pmax(rms_norm(r + psum(x @ r) * x[0], w), AXIS)

    check(on_mesh(fn, check_vma=False), arguments(), PROGRAM, "ends at pmax")
    check(on_mesh(CHAINS["column_scale"][0], check_vma=False), arguments(), SCALED)


def by_token(y, guard=lambda s: s, floor=lambda m: m, top=448):
    scale = guard(floor(jnp.abs(y).max(-1, keepdims=True)) / top)
    return (y / scale).astype(jnp.float8_e4m3fn).astype(F32) * scale, scale


BY_TOKEN = {
    "bare": (by_token, True),
    "plus_one": (lambda y: by_token(y, lambda s: s + (s == 0)), True),
    "where": (lambda y: by_token(y, lambda s: jnp.where(s == 0, 1.0, s)), True),
    "tiny_floor": (lambda y: by_token(y, floor=lambda m: jnp.maximum(m, 1e-12)), True),
    "gain": (lambda y: to_fp8(y * (448 / jnp.abs(y).max(-1)[:, None])).astype(F32), True),
    "real_floor": (lambda y: by_token(y, floor=lambda m: jnp.maximum(m, 4.0)), True),
    "floor_and_none": (lambda y: by_token(y, floor=lambda m: jnp.maximum(m, 4.0) + 0 * m), False),
    "other_range": (lambda y: by_token(y, top=240), False),
    "by_column": (lambda y: to_fp8(y / (jnp.abs(y).max(0) / 448)).astype(F32), False),
    "crossed": (lambda y: to_fp8(y / (jnp.abs(y).max(-1) / 448)).astype(F32), False),
}


@pytest.mark.parametrize("name", BY_TOKEN)
def test_fp8_with_a_scale_for_each_token(name):
    cast, fuses = BY_TOKEN[name]
    fn = on_mesh(lambda x, r, w: cast(rms_norm(r + psum(x), w)))
    if not fuses:
        return check_other_cast(lambda y, _: cast(y), arguments(), "the FP8 cast is not fused")
    check(fn, arguments(), (*CHAIN, "fp8"))
    assert "dynamic_fp8" in cuda_text(car.fuse(fn), *arguments())


def groups(y, size=8):
    return y.reshape(*y.shape[:-1], -1, size)


def scales(y, size=8):
    return jnp.abs(groups(y, size)).max(-1) / 448


def codes(y):
    return to_fp8(y).astype(F32)


BY_GROUP = {
    "grouped": (lambda y: by_token(groups(y)), ""),
    "one_group": (lambda y: by_token(groups(y, H)), ""),
    "joined_first": (lambda y: codes((groups(y) / scales(y)[..., None]).reshape(y.shape)), ""),
    "repeated": (lambda y: (codes(y / jnp.repeat(scales(y), 8, -1)), scales(y)), ""),
    "small": (lambda y: by_token(groups(y, 4)), "groups of 4 columns"),
    "tiled": (lambda y: codes(y / jnp.tile(scales(y), 8)), "not scaled by"),
    "strided": (
        lambda y: codes(groups(y, 2) / (abs(groups(y, 2)).max(-2, keepdims=True) / 448)),
        "not scaled by",
    ),
    "by_the_row": (lambda y: codes(groups(y) / scales(y, H)[..., None]), "that they come from"),
}


@pytest.mark.parametrize("rows", [(H,), (2, 3)])
@pytest.mark.parametrize("name", BY_GROUP)
def test_fp8_with_a_scale_for_each_group(name, rows):
    cast, reason = BY_GROUP[name]
    fn, args = on_mesh(lambda x, r, w: cast(rms_norm(r + psum(x), w))), arguments(rows=rows)
    if reason:
        return check_other_cast(lambda y, _: cast(y), args, reason)
    check(fn, args, (*CHAIN, "fp8"))
    assert "dynamic_fp8" in cuda_text(car.fuse(fn), *args)


def layer_norm(z):
    return (z - z.mean(-1, keepdims=True)) * lax.rsqrt(mean_square(z) + 1e-6)


def after_sum(norm):
    return lambda x, r, w: norm(r + psum(x), w)


MISSES = {
    "columns": (after_sum(lambda z, w: z * lax.rsqrt(mean_square(z, 0) + 1)), "not over the last"),
    "crossed": (
        after_sum(lambda z, w: z * lax.rsqrt(mean_square(z, keepdims=False) + 1)),
        "not divided by their own root",
    ),
    "l2": (after_sum(lambda z, w: z * lax.rsqrt((z * z).sum(-1, keepdims=True) + 1)), "16 columns"),
    "eps_outside": (after_sum(lambda z, w: z / (jnp.sqrt(mean_square(z)) + 1)), "their own root"),
    "times_root": (after_sum(lambda z, w: z * jnp.sqrt(mean_square(z) + 1)), "their own root"),
    "fourth_power": (after_sum(lambda z, w: z * lax.rsqrt(mean_square(z * z))), "not into a norm"),
    "layer_norm": (after_sum(lambda z, w: layer_norm(z)), "their own root"),
    "frozen_root": (
        after_sum(lambda z, w: z * lax.stop_gradient(lax.rsqrt(mean_square(z) + 1))),
        "their own root",
    ),
    "other_rows": (lambda x, r, w: r * lax.rsqrt(mean_square(psum(x)) + 1), "their own root"),
    "broadcast_sum": (lambda x, r, w: rms_norm(r + psum(x[:1]), w), "or changes its shape"),
    "feedback": (lambda x, r, w: rms_norm((s := psum(x)) + jnp.sin(s), w), "has another user"),
    "two_residuals": (lambda x, r, w: rms_norm(psum(x) + r + r * r, w), "two arrays are added"),
    "returned": (lambda x, r, w: r + psum(x), "leaves its shard_map"),
    "times_each_element": (lambda x, r, w: rms_norm(psum(x) * r, w), "goes into mul"),
    "over_the_sum": (lambda x, r, w: rms_norm(w / psum(x), w), "goes into div"),
    "scaled_bias": (lambda x, r, w: rms_norm(r + (psum(x) + w) * w, w), "goes into mul"),
    "part_of_it": (lambda x, r, w: rms_norm(psum(x)[:, :8]), "goes into slice"),
    "active_dropout": (lambda x, r, w: rms_norm(r + dropout(psum(x), 0.5), w), "goes into div"),
    "negative_eps": (after_sum(lambda z, w: rms_norm(z, w, -1e-9)), "at least 0"),
    "varying_residual": (
        lambda x, r, w: lax.pmax(rms_norm(x + psum(x), w), AXIS),
        "the residual varies over 'tp'",
    ),
}


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_is_not_taken_for_a_norm(name):
    fn, args = on_mesh(MISSES[name][0]), arguments()
    assert "all_reduce_rms_norm" not in cuda_calls(car.fuse(fn), *args)
    assert_close(run(car.fuse(fn), *args), run(fn, *args))


@pytest.mark.parametrize("name", MISSES)
def test_without_row_programs_a_near_miss_is_left_as_it_is_and_explained(name, monkeypatch):
    monkeypatch.setattr("jax_custom_ar._fuse.match._rows.suits_a_program", lambda *_: False)
    near_miss, reason = MISSES[name]
    fused, args = car.fuse(on_mesh(near_miss)), arguments()
    report = fused.report(*args)
    assert not report.fused and reason in report.missed[0].reason, report
    assert "test_fuse.py" in report.missed[0].source
    with warnings.catch_warnings(action="error"):  # Its sum is ours, so the program has changed.
        assert "all_reduce[" in str(jax.make_jaxpr(fused)(*args))


def test_sums_in_groups_are_left():
    def fn(x, r, w):
        return rms_norm(r + lax.psum(x, AXIS, axis_index_groups=[[0, 1], [2, 3]]), w)

    check(on_mesh(fn, check_vma=False), arguments(), (), "axis_index_groups")


def test_parallel_branches_share_one_exchange():
    def fn(x, r, w):
        return rms_norm(r + psum(x) + psum(x * x), w)

    fused = car.fuse(on_vmap(fn), strategy="deterministic")
    report = fused.report(*arguments())
    assert [site.steps for site in report.fused] == [CHAIN] * 2 and not report.missed
    assert cuda_calls(fused, *arguments()) == ["all_reduce_rms_norm"]
    assert_close(jax.jit(fused)(*arguments()), on_vmap(fn)(*arguments()))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: car.fuse(3), TypeError, "fn is a int"),
        (lambda: car.fuse(jnp.sin, strategy="ring"), ValueError, "strategy is 'ring'; use one of"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make()
