"""`fuse` on LayerNorm, sequence parallelism and norms over sharded columns, with near misses."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.programs import both, gradient
from tests.fuse.test_fuse import TOLERANCE, H, W, arguments, check, mean_square, psum
from tests.support.unfused import (
    AXIS,
    BF16,
    F32,
    assert_close,
    cuda_calls,
    cuda_text,
    mesh_of,
    normal,
    on_mesh,
    rms_norm,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")


def mean(z, axis=-1):
    return z.mean(axis, keepdims=True)


def flax(z, w, b, **options):
    layer = linen.LayerNorm(epsilon=0.25, dtype=z.dtype, **options)
    return layer.apply({"params": {"scale": w, "bias": b}}, z)


def two_passes(z, w, b):
    centred = z.astype(F32) - mean(z.astype(F32))
    return (w * centred * lax.rsqrt(mean_square(centred) + 0.25) + b).astype(z.dtype)


LAYER_NORMS = {
    "flax": flax,
    "flax_slow": lambda *args: flax(*args, use_fast_variance=False),
    "two_passes": two_passes,
    "var": lambda z, w, b: b + (z - mean(z)) / jnp.sqrt(z.var(-1, keepdims=True) + 0.25) * w,
    "standardize": lambda z, w, b: jax.nn.standardize(z, epsilon=0.25) * (1 + w) + b,
}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", LAYER_NORMS)
def test_layer_norms(name, dtype):
    fn = on_mesh(lambda x, r, w, b: LAYER_NORMS[name](r + psum(x), w, b))
    args = (*arguments(dtype), normal(3, H, dtype=dtype))
    check(fn, args, ("psum", "residual", "layer_norm"), tolerance=TOLERANCE[dtype])
    text = cuda_text(car.fuse(fn), *args)
    assert "residual weight norm_bias" in text and "stablehlo.reduce" not in text


def unit(z, variance):
    return z * lax.rsqrt(variance + 0.25)


NOT_LAYER_NORMS = {
    "unbiased": lambda z: unit(z - mean(z), z.var(-1, keepdims=True, ddof=1)),
    "mean_not_subtracted": lambda z: unit(z, z.var(-1, keepdims=True)),
    "mean_square": lambda z: unit(z - mean(z), mean_square(z)),
    "columns_mean": lambda z: unit(z - mean(z, 0), mean_square(z - mean(z, 0))),
    "mean_across": lambda z: unit(z - z.mean(-1), mean_square(z - z.mean(-1))),
    "half_the_mean": lambda z: unit(z - mean(z) / 2, mean_square(z - mean(z) / 2)),
    "anothers_mean": lambda z: unit(z - mean(z), mean_square(z) - mean(jnp.sin(z) * z) ** 2 / 99),
    "floor": lambda z: unit(z - mean(z), jnp.maximum(z.var(-1, keepdims=True), 4.0)),
}


@pytest.mark.parametrize("name", NOT_LAYER_NORMS)
def test_what_is_nearly_a_layer_norm_is_not_taken_for_one(name):
    fn, args = on_mesh(lambda x, r, w: NOT_LAYER_NORMS[name](r + psum(x)) * w), arguments()
    assert "all_reduce_rms_norm" not in cuda_calls(car.fuse(fn), *args)
    assert_close(run(car.fuse(fn), *args), run(fn, *args))


def test_a_second_factor_after_the_bias_makes_it_a_row_program():
    fn = on_mesh(lambda x, r, w: (flax(r + psum(x), w, 2 * w) * w) + w)
    check(fn, arguments(), ("psum", "row program"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_scan_of_gpt_2s_layers_under_plain_jit(kind):
    mesh = jax.make_mesh((W,), (AXIS,), axis_types=(kind,))

    def model(x, layers, last):
        def layer(x, p):
            inner = jax.nn.gelu(flax(x, p["w"], p["b"]) @ p["up"])
            whole = {"out_sharding": P()} if kind == AxisType.Explicit else {}
            return x + (jnp.dot(inner, p["down"], **whole) + p["bias"]), None

        return flax(lax.scan(layer, x, layers)[0], *last)

    def placed(seed, *shape, spec=()):
        return jax.device_put(normal(seed, *shape) / 3, NamedSharding(mesh, P(*spec)))

    layers = {name: placed(seed, 3, H) for seed, name in enumerate(("w", "b", "bias"))}
    layers["up"] = placed(4, 3, H, 32, spec=(None, None, AXIS))
    layers["down"] = placed(5, 3, 32, H, spec=(None, AXIS))
    args = placed(6, 5, H), layers, (placed(7, H), placed(8, H))
    with jax.set_mesh(mesh):
        (site,) = car.fuse(model).report(*args).fused
        assert site.steps == ("psum", "bias", "residual", "layer_norm")
        assert both(model, args)[1] == {"ours": 1}
        both(model, args, 1e-4, outside=gradient)


def test_a_first_norm_without_a_weight():
    fn = on_mesh(lambda x, r, w: rms_norm(r + rms_norm(psum(x)), w))
    check(fn, arguments(), ("psum", "norm", "residual", "norm"))
    assert cuda_calls(car.fuse(fn), *arguments()) == ["all_reduce_rms_norm"]


def on_shares(fn, check_vma=True):
    """`fn(x, residual, weight)`, whose residual and results are split along dimension 1."""
    specs = {"in_specs": (P(AXIS), P(None, AXIS), P()), "out_specs": P(None, AXIS)}
    return jax.shard_map(
        lambda x, *rest: fn(x[0], *rest), mesh=mesh_of(W), check_vma=check_vma, **specs
    )


def scattered(x, dimension=1):
    return lax.psum_scatter(x, AXIS, scatter_dimension=dimension, tiled=True)


@pytest.mark.parametrize("check_vma", [True, False])
def test_sequence_parallelism(check_vma):
    def layer(x, r, w):
        z = r + (scattered(x) + w)
        return lax.all_gather(rms_norm(z, w), AXIS, axis=1, tiled=True), z

    fn, args = on_shares(layer, check_vma), arguments(rows=(2, 8))
    check(fn, args, ("psum_scatter", "bias", "residual", "norm"))
    assert cuda_calls(car.fuse(fn), *args) == ["all_gather", "reduce_scatter_rms_norm"]
    both(fn, args, outside=gradient)


SCATTERS = {
    "columns": (lambda x, r, w: rms_norm(scattered(x, 2)), False),
    "scaled": (lambda x, r, w: rms_norm(scattered(x) * mean(r)), True),
    "reshaped": (lambda x, r, w: rms_norm(scattered(x).reshape(1, 4, H)), True),
    "shared": (lambda x, r, w: rms_norm(r + (s := scattered(x))) + s, True),
    "untiled": (
        lambda x, r, w: rms_norm(lax.psum_scatter(x[:, :W], AXIS, scatter_dimension=1)),
        False,
    ),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_with_no_named_call_has_a_row_program_or_is_xlas(name):
    layer, fused = SCATTERS[name]
    fn, args = on_shares(layer), arguments(rows=(2, 8))
    wanted = "reduce_scatter_rows" if fused else "xla_reduce_scatter"
    assert cuda_calls(car.fuse(fn), *args) == [wanted]
    assert_close(run(car.fuse(fn), *args), run(fn, *args))


def by_columns(fn):
    specs = {"in_specs": (P(), P(None, AXIS), P(AXIS)), "out_specs": P(None, AXIS)}
    return jax.shard_map(fn, mesh=mesh_of(W), **specs)


def over_ranks(v, w, total=lambda square: lax.pmean(square, AXIS)):
    wide = v.astype(F32)
    return w * unit(wide, total(mean_square(wide))).astype(v.dtype)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_norms_of_a_query_and_a_key_share_a_call(dtype):
    def attention(x, projection, w):
        q = over_ranks(x @ projection, w)
        return q, over_ranks(x @ projection[:, :4], w[:4], lambda square: psum(square) / W)

    fn, args = by_columns(attention), [normal(0, *s, dtype=dtype) for s in ((5, H), (H, 32), (32,))]
    assert len(car.fuse(fn).report(*args).fused) == 2
    assert cuda_calls(car.fuse(fn), *args) == ["sharded_rms_norm"]
    both(fn, args, TOLERANCE[dtype])
    both(fn, args, TOLERANCE[dtype], outside=gradient)


@pytest.mark.parametrize(
    "norm",
    [
        lambda v, w: over_ranks(v, w, psum),
        lambda v, w: unit(v, total := lax.pmean(mean_square(v), AXIS)) + total,
    ],
    ids=["not_a_mean", "also_read"],
)
def test_other_sums_of_squares_are_left_to_xla(norm):
    fn = by_columns(lambda x, projection, w: norm(x @ projection, w))
    args = [normal(0, *shape) for shape in ((5, H), (H, 32), (32,))]
    assert "sharded_rms_norm" not in cuda_calls(car.fuse(fn), *args)
    both(fn, args)
