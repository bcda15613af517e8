"""Projections whose input is split, whose results are split by head, and whose heads are normed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.models import Style
from tests.fuse.programs import both, compiled, gradient, matmuls
from tests.support.unfused import BF16, F32, assert_close, normal, rms_norm

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
on_both = pytest.mark.parametrize("axes", ["auto", "explicit"])

ROWS, H, D = 4, 16, 8
SPECS = P("dp", "tp"), P("tp"), P("tp"), P("tp"), P(), P()


def normed(q, k, v, gq, gk):
    return rms_norm(q, gq), rms_norm(k, gk), v


def attention(mesh, after=normed, heads="tp"):
    result = NamedSharding(mesh, P("dp", heads))

    def project(x, w):
        if mesh.explicit_axes:
            return jnp.einsum("bh,hnd->bnd", x, w, precision="highest", out_sharding=result)
        y = jnp.einsum("bh,hnd->bnd", x, w, precision="highest")
        return lax.with_sharding_constraint(y, result)

    def layer(x, wq, wk, wv, gq, gk):
        return after(project(x, wq), project(x, wk), project(x, wv), gq, gk)

    return layer


def shapes(rows=ROWS, value=D):
    return (rows, H), (H, 4, D), (H, 2, D), (H, 2, value), (D,), (D,)


def arguments(mesh, dtype=F32, **sizes):
    def put(seed, shape, spec):
        array = normal(seed, *shape, dtype=dtype)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), array.__getitem__)

    return [*map(put, range(len(SPECS)), shapes(**sizes), SPECS)]


def centred(y, g):
    return y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-6) * (1 + g)


SHARED = {
    "query_and_key": normed,
    "no_weights": lambda q, k, v, gq, gk: (rms_norm(q), rms_norm(k), v),
    "other_forms": lambda q, k, v, gq, gk: (centred(q, gq), rms_norm(k, gk), rms_norm(v)),
    "key_alone": lambda q, k, v, gq, gk: (q, rms_norm(k, gk), v),
    "sum_used_too": lambda q, k, v, gq, gk: (*normed(q, k, v, gq, gk), jnp.sin(k)),
}


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("heads", ["tp", None])
@on_both
def test_one_call_takes_the_matmuls_of_one_input(axes, heads, name):
    mesh = Style(axes).mesh()
    fn, args = attention(mesh, SHARED[name], heads), arguments(mesh)
    before, after = (compiled(f, *args) for f in (fn, car.fuse(fn)))
    assert matmuls(after) == matmuls(before)
    assert both(fn, args) == ({"all-reduce": 3}, {"ours": 1})
    for ours, theirs in zip(after(*args), before(*args), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


@on_both
def test_the_report_says_which_of_them_has_a_norm(axes):
    mesh = Style(axes).mesh()
    report = car.fuse(attention(mesh)).report(*arguments(mesh))
    found = [(site.steps, site.before_norm) for site in report.fused]
    assert found == [(("psum", "norm"), True)] * 2 + [(("psum",), False)] and not report.missed
    assert all("one call for 3 matmuls" in site.reason for site in report.fused)


@on_both
def test_bfloat16(axes):
    mesh = Style(axes).mesh()
    assert both(attention(mesh), arguments(mesh, BF16), 2**-5)[1] == {"ours": 1}


def other_eps(y):
    return y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 0.5)


NEAR_MISSES = {
    "another_eps": (lambda q, k, v, gq, gk: (rms_norm(q), other_eps(k), v), {}),
    "another_width": (normed, {"value": 2 * D}),
    "a_bias": (lambda q, k, v, gq, gk: (rms_norm(q + gq), rms_norm(k), v), {}),
    "no_norm": (lambda q, k, v, gq, gk: (q, k, v), {}),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@on_both
def test_reduce_scatters_that_cannot_all_share_a_call_are_all_left_to_xla(axes, name):
    mesh, (after, sizes) = Style(axes).mesh(), NEAR_MISSES[name]
    fn, args = attention(mesh, after), arguments(mesh, **sizes)
    assert both(fn, args) == ({"all-reduce": 3},) * 2
    report = car.fuse(fn).report(*args)
    assert not report.fused and len(report.missed) == 3
    assert any(site.before_norm for site in report.missed) == (name != "no_norm")


@on_both
def test_a_weight_that_comes_from_another_of_the_matmuls(axes):
    def after(q, k, v, gq, gk):
        return rms_norm(q), rms_norm(k, q.sum((0, 1))), v

    mesh = Style(axes).mesh()
    before, after = both(attention(mesh, after), arguments(mesh))
    assert after.total() <= before.total()


@pytest.mark.parametrize(
    ("rows", "strategy", "fused"), [(8, "auto", 3), (1 << 18, "auto", 0), (1 << 18, "two_shot", 3)]
)
@on_both
def test_many_short_rows_are_unfused_unless_a_strategy_is_named(axes, rows, strategy, fused):
    mesh = Style(axes).mesh()
    args = [
        jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, spec))
        for shape, spec in zip(shapes(rows), SPECS, strict=True)
    ]
    report = car.fuse(attention(mesh), strategy=strategy).report(*args)
    assert (len(report.fused), len(report.missed)) == (fused, 3 - fused)
    assert all("fill a link only" in site.reason for site in report.missed)


@on_both
def test_gradients_are_unchanged_and_take_no_further_collective(axes):
    mesh = Style(axes).mesh()
    with jax.set_mesh(mesh):
        before, after = both(attention(mesh), arguments(mesh), 1e-4, gradient, merged=True)
    assert after["ours"] == 1 and after.total() <= before.total()


@pytest.mark.needs(kernels=("emulated", "cuda"), ranks=("devices", "processes"), world=2)
@on_both
def test_the_kernels_run(ranks, axes):
    group = ranks(2)
    mesh = Style(axes, (1, 2)).mesh([*group.mesh.devices])
    with group.kernels_ran(1), jax.set_mesh(mesh):
        results = car.fuse(jax.jit(attention(mesh)))(*arguments(mesh))
        shards = [[(s.index, np.asarray(s.data)) for s in y.addressable_shards] for y in results]
    alone = Style(shape=(1, 1)).mesh(jax.local_devices())
    for own, want in zip(shards, jax.jit(attention(alone))(*arguments(alone)), strict=True):
        for index, got in own:
            assert_close(got, np.asarray(want)[index], 1e-4)
