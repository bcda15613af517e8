"""Sums that are transposed, or weighted and added up as experts are, before their norm."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.models import Style
from tests.fuse.programs import both, gradient
from tests.support.unfused import BF16, F32, normal, rms_norm

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")

N = 8  # Of every dimension, so that a mix along the wrong one still has a valid shape.
# Each takes the experts' results [row, expert, column], and a weight for each row and expert.
MIXES = {
    "einsum": lambda y, p, out: jnp.einsum("bem,be->bm", y, p, out_sharding=out),
    "weights_first": lambda y, p, out: jnp.einsum("eb,bem->bm", p.T, y, out_sharding=out),
    "one_weight_each": lambda y, p, out: jnp.einsum("bem,e->bm", y, p.max(0), out_sharding=out),
    "multiply_and_sum": lambda y, p, _: (y * p[..., None]).sum(1),
    "two_weights": lambda y, p, _: (p[..., None] * (y * 0.5)).sum(1),
    "unweighted": lambda y, p, _: y.sum(1),
    "in_float32": lambda y, p, _: (y.astype(F32) * p.astype(F32)[..., None]).sum(1).astype(y.dtype),
}
NEAR_MISSES = {
    "not_linear": lambda y, p, _: (jnp.tanh(y) * p[..., None]).sum(1),
    "squared": lambda y, p, _: (y * y).sum(1),
    "largest": lambda y, p, _: (y * p[..., None]).max(1),
    "biased": lambda y, p, _: ((y + 1) * p[..., None]).sum(1),
    "divides": lambda y, p, _: (p[..., None] / (y * y + 1)).sum(1),
    "used_again": lambda y, p, _: (y * p[..., None]).sum(1) + y[:, 0],
    "weights_from_it": lambda y, p, _: (y * y.mean(-1, keepdims=True)).sum(1),
}
# The mesh axes of the rows, of the experts and of each expert's features.
LAYOUTS = {
    "features": ("dp", None, "tp"),
    "experts": ("dp", "tp", None),
    "both": (None, "dp", "tp"),
}
WAYS = ("auto", "explicit", "psum", "psum_outside")


def reaches_the_norm(fn, args):
    return any("norm" in site.steps for site in car.fuse(fn).report(*args).fused)


def experts(mix, way, layout="features", dtype=F32):
    rows, each, features = LAYOUTS[layout]
    mesh = Style("explicit" if way == "explicit" else "auto").mesh()
    specs = P(rows, each, features), P(each, features), P(rows, each), P(rows)
    shapes = (N, N, N), (N, N, N), (N, N), (N, N)
    arrays = (normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes))
    args = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]

    def typed(*spec):
        return NamedSharding(mesh, P(*spec)) if way == "explicit" else None

    def mixed(a, w, p):
        y = jnp.einsum("beh,ehm->bem", a, w, out_sharding=typed(rows, each))
        return mix(lax.psum(y, "tp") if "psum" in way else y, p, typed(rows))

    def layer(a, w, p, r):
        if way == "psum_outside":
            inner = jax.shard_map(mixed, mesh=mesh, in_specs=specs[:3], out_specs=P(rows))
            return rms_norm(r + inner(a, w, p))
        return rms_norm(r + mixed(a, w, p))

    if way == "psum":
        return jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P(rows)), args
    return layer, args


# The largest over the rows is a collective of its own.
@pytest.mark.parametrize("name", [name for name in MIXES if name != "one_weight_each"])
@pytest.mark.parametrize("way", WAYS)
def test_each_rank_weights_its_own_part(way, name):
    fn, args = experts(MIXES[name], way)
    assert both(fn, args) == ({"all-reduce": 1}, {"ours": 1})
    (site,) = car.fuse(fn).report(*args).fused
    scaled = name != "unweighted" and way != "psum_outside"  # There it is part of the shard_map.
    assert site.steps == ("psum", *["scale"] * scaled, "residual", "norm")


@pytest.mark.parametrize("name", MIXES)
@pytest.mark.parametrize("layout", ["experts", "both"])
@pytest.mark.parametrize("way", ["auto", "explicit"])
def test_experts_that_are_split_share_the_exchange(way, layout, name):
    fn, args = experts(MIXES[name], way, layout)
    before, after = both(fn, args)
    assert after["ours"] == 1
    assert after["all-reduce"] == before["all-reduce"] - (2 if layout == "both" else 1)


def test_bfloat16_experts_that_are_weighted_in_float32_are_exchanged_in_bfloat16():
    fn, args = experts(MIXES["in_float32"], "explicit", dtype=BF16)
    assert both(fn, args, 2**-6)[1] == {"ours": 1}
    export = jax.export.export(
        jax.jit(car.fuse(fn)), platforms=["cuda"], disabled_checks=car.EXPORT_CHECKS
    )
    assert "all_reduce_rms_norm(bfloat16" in export(*args).mlir_module()


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.parametrize("way", WAYS)
def test_what_is_not_linear_in_the_sum_alone_is_not_moved_before_it(way, name):
    fn, args = experts(NEAR_MISSES[name], way)
    before, after = both(fn, args)
    assert before.total() == after.total() and not reaches_the_norm(fn, args)


def test_weights_that_differ_between_ranks_are_not_moved_before_the_sum():
    def fn(y, p):
        return rms_norm((lax.psum(y, "tp") * p[..., None]).sum(1))

    mapped = jax.shard_map(
        fn, mesh=Style().mesh(), in_specs=P("tp"), out_specs=P("tp"), check_vma=False
    )
    args = normal(0, N, N, N), normal(1, N, N)
    both(mapped, args)
    assert not reaches_the_norm(mapped, args)


@pytest.mark.parametrize("layout", ["features", "experts"])
@pytest.mark.parametrize("way", ["auto", "explicit"])
def test_the_weights_gradient_takes_no_further_collective(way, layout):
    fn, args = experts(MIXES["einsum"], way, layout)
    before, after = both(fn, args, 1e-4, gradient)
    assert after.total() <= before.total() and after["ours"] == (layout == "experts")


@pytest.mark.parametrize("axes", ["auto", "explicit"])
@pytest.mark.parametrize("formula", ["tbf,fh->bth", "tbf,hf->thb"])
def test_a_matmul_that_is_transposed(formula, axes):
    mesh = Style(axes).mesh()
    out = NamedSharding(mesh, P()) if axes == "explicit" else None

    def fn(a, w):
        return rms_norm(jnp.einsum(formula, a, w, out_sharding=out))

    specs = P(None, None, "tp"), P("tp") if ",f" in formula else P(None, "tp")
    with jax.set_mesh(mesh):
        args = jax.device_put((normal(0, N, N, N), normal(1, N, N)), specs)
        assert both(fn, args) == ({"all-reduce": 1}, {"ours": 1})
        assert car.fuse(fn).report(*args).fused


@pytest.mark.parametrize(("axis", "fused"), [(1, 1), (2, 0)], ids=["tokens", "columns"])
def test_looked_up_rows_that_are_added_up(axis, fused):
    def fn(table, tokens):
        return rms_norm(table[tokens].sum(axis))

    table = jax.device_put(normal(0, N, N), NamedSharding(Style().mesh(), P("tp")))
    args = table, jnp.arange(N * N).reshape(N, N) * 5 % 7
    both(fn, args)
    assert reaches_the_norm(fn, args) == fused
