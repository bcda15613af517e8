"""By default `fuse` takes no sum where that could be slower, and adds no exchange."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.models import Style
from tests.fuse.programs import both
from tests.support.unfused import AXIS, BF16, cuda_calls, cuda_text, normal, on_mesh, rms_norm

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")

H = 16
each_way = pytest.mark.parametrize("way", ["psum", "auto", "explicit"])
# Each takes a matmul that is summed, an input, a residual, and three weights.
FORMS = {
    "tanh_adapter": lambda dot, a, r, w, v, u: rms_norm(r + dot(a, w) + jnp.tanh(dot(a, v)) @ u),
    "no_norm": lambda dot, a, r, w, v, u: jnp.sin(dot(a, w) + jnp.tanh(dot(a, v)) @ u),
    "two_towers": lambda dot, a, r, w, v, u: (rms_norm(dot(a, w)), rms_norm(dot(a * a, -w))),
    "side_result": lambda dot, a, r, w, v, u: (rms_norm(r + dot(a, w)), jnp.sin(dot(a, v))),
}
SPECS = P(None, "tp"), P(), P("tp"), P("tp"), P()


def on_four(way):
    return jax.set_mesh(Style("explicit" if way == "explicit" else "auto", shape=(1, 4)).mesh())


def model(way, form):
    if way == "psum":
        fn = lambda *args: form(lambda a, w: lax.psum(a @ w, "tp"), *args)  # noqa: E731
        return jax.shard_map(fn, in_specs=SPECS, out_specs=P())

    def dot(a, w):
        total = jnp.dot(a, w, out_sharding=P() if way == "explicit" else None)
        return total if way == "explicit" else lax.with_sharding_constraint(total, P())

    return lambda *args: form(dot, *args)


def shapes(rows):
    return (rows, H), (rows, H), (H, H), (H, 4), (4, H)


def stand_ins(rows):
    pairs = zip(shapes(rows), SPECS, strict=True)
    return [jax.ShapeDtypeStruct(shape, BF16, sharding=spec) for shape, spec in pairs]


def arguments():
    return jax.device_put(tuple(normal(i, *shape) for i, shape in enumerate(shapes(8))), SPECS)


def scanned(dot, a, r, w, v, u):
    def layer(h, _):
        return h + dot(a * jnp.tanh(rms_norm(h)).mean(), w), None

    return rms_norm(lax.scan(layer, r, length=2)[0])


@each_way
@pytest.mark.parametrize("name", FORMS)
def test_a_sum_that_shares_xlas_collective_is_left_to_xla(way, name):
    with on_four(way):
        fn, args = model(way, FORMS[name]), arguments()
        with pytest.warns(car.NothingFusedWarning, match="XLA can merge it"):
            before, after = both(fn, args, merged=True)
    assert before == after == {"all-reduce": 1}


@pytest.mark.parametrize("way", ["psum", "explicit"])
def test_a_sum_beside_several_layers_keeps_just_one_of_them_from_its_call(way):
    def form(dot, a, r, w, v, u):
        h = r
        for _ in range(3):
            h = rms_norm(h + dot(a * h.mean(), w))
        return h, jnp.sin(dot(a, v))

    with on_four(way):
        before, after = both(model(way, form), arguments(), merged=True)
    assert before == {"all-reduce": 3} and after == {"all-reduce": 1, "ours": 2}


@each_way
@pytest.mark.parametrize("outside", [lambda f: f, jax.grad], ids=["forward", "gradient"])
def test_many_short_rows_get_no_kernel(way, outside):
    with on_four(way), car.declare_topology(car.Topology(4, "nvswitch")):
        fn, args = model(way, lambda *a: scanned(*a).sum()), stand_ins(1 << 19)
        assert all(
            "fill a link only" in site.reason for site in car.fuse(fn).report(*args).missed[:1]
        )
        # A plain sum is cut into other rows, so the backward pass has one.
        assert {*cuda_calls(outside(car.fuse(fn)), *args)} <= {"all_reduce", "xla_all_reduce"}
        assert len(car.fuse(fn, strategy="two_shot").report(*args).fused) == 1


@each_way
def test_where_the_links_are_xlas_so_is_the_norm(way):
    with on_four(way), car.declare_topology(car.Topology(4, "pcie")):
        fn = model(way, lambda dot, a, r, w, v, u: rms_norm(r + dot(a, w)))
        (site,) = car.fuse(fn).report(*arguments()).missed
        assert "over PCIe" in site.reason and site.exchanged_by == "xla"
        assert "@jax_custom_ar(" not in cuda_text(car.fuse(fn), *arguments())


def test_a_changed_program_gives_no_warning_though_it_has_no_norm():
    fn = car.fuse(on_mesh(lambda x: jnp.sin(lax.psum(x, AXIS))))
    with warnings.catch_warnings(action="error"):
        assert cuda_calls(fn, normal(0, 4, 2, H)) == ["all_reduce"]


@pytest.mark.parametrize(
    ("strategy", "calls"), [("auto", []), ("one_shot", ["all_reduce_rms_norm"])]
)
def test_under_vmap_only_a_named_strategy_makes_a_call(strategy, calls):
    fn = car.fuse(lambda x: rms_norm(lax.psum(x, AXIS)), strategy=strategy)
    assert cuda_calls(jax.vmap(fn, axis_name=AXIS), np.ones((4, 1, 4096), BF16)) == calls


def test_a_long_pytree_is_one_message_and_so_xlas():
    fn = on_mesh(lambda tree: car.all_reduce(tree, AXIS))
    tree = [jax.ShapeDtypeStruct((4, rows, 4096), BF16) for rows in (8, 100, 200)]
    assert cuda_calls(fn, tree) == ["xla_all_reduce"] * 3
    assert cuda_calls(fn, tree[:2]) == ["all_reduce_leaves"]


def with_own_rows(x, axis):
    return car.all_reduce_rms_norm(x, axis, shard_residual=True).norm


@pytest.mark.parametrize(
    ("call", "collectives"),
    [
        (car.all_reduce, ["all_reduce"]),
        (lambda x, axis: car.reduce_scatter(x, axis, tiled=True), ["reduce_scatter"]),
        (lambda x, axis: car.all_gather(x, axis, tiled=True), ["all_gather"]),
        (with_own_rows, ["all_gather", "reduce_scatter"]),
    ],
    ids=["all_reduce", "reduce_scatter", "all_gather", "sharded_residual"],
)
def test_auto_is_xlas_own_collective_over_pcie_and_off_gpus(call, collectives):
    fn = on_mesh(lambda x: call(x, AXIS), check_vma=False)
    long, short = (jax.ShapeDtypeStruct((4, rows, 4096), BF16) for rows in (1024, 8))
    assert not any(name.startswith("xla_") for x in (long, short) for name in cuda_calls(fn, x))
    with car.declare_topology(car.Topology(4, "pcie")):
        assert [name[4:] for name in cuda_calls(fn, long) if name.startswith("xla_")] == collectives
    text = jax.jit(fn).lower(short).as_text()
    kinds = ("all_gather", "all_reduce", "reduce_scatter")
    assert [kind for kind in kinds if f"stablehlo.{kind}" in text] == collectives


@each_way
def test_long_sums_are_ours_though_xla_could_merge_them(way):
    wide = ((4096, 64), (4096, 4096), (64, 4096), (64, 4), (4, 4096))
    with on_four(way):
        args = [jax.ShapeDtypeStruct(n, BF16, sharding=s) for n, s in zip(wide, SPECS, strict=True)]
        report = car.fuse(model(way, FORMS["two_towers"])).report(*args)
    assert [site.exchanged_by for site in report.fused] == ["ours"] * 2
