"""Calls with a function of rows under JAX's transformations, and what they refuse."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.support.lowering import custom_calls
from tests.support.row_functions import rms
from tests.support.unfused import (
    AXIS,
    BF16,
    assert_close,
    cuda_calls,
    cuda_text,
    normal,
    on_mesh,
    on_vmap,
    run,
)

H = 32
X, R, G = normal(0, 4, 4, H), normal(1, 4, H), normal(2, H)
halved = jax.custom_vjp(jnp.tanh)
halved.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g / 2,))


def function(y, r, g):
    z = r + halved(y) * jax.nn.relu(g)
    return {"norm": rms(z) * lax.stop_gradient(g), "z": z, "g": g * 2}


def whole(own):
    return lax.all_gather(own, AXIS, tiled=True, to="invarying")


def share(r):
    return lax.dynamic_slice_in_dim(r, lax.axis_index(AXIS), 1)


def scattered(x, r, g, fused):
    def then(y):
        return function(y, share(r), g)["norm"]

    if fused:
        return whole(car.reduce_scatter(x, AXIS, tiled=True, then=then))
    return whole(then(lax.psum_scatter(x, AXIS, tiled=True)))


def gathered(x, r, g, fused):
    def first(own):
        return function(own, r, g)["norm"]

    if fused:
        return car.all_gather(x, AXIS, tiled=True, to="invarying", first=first)
    return whole(first(x))


def reduced(x, r, g, fused):
    if fused:
        return car.all_reduce(x, AXIS, then=lambda y: function(y, r, g))
    return function(lax.psum(x, AXIS), r, g)


def gradient(fn):
    return jax.grad(lambda *a: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*a))), (0, 1, 2))


TRANSFORMS = {
    "none": lambda fn: fn,
    "grad": gradient,
    "checkpoint": lambda fn: gradient(jax.checkpoint(fn)),
    "vmap_of_rows": lambda fn: (
        lambda x, r, g: jax.vmap(fn, (0, None, None))(jnp.stack([x, -x]), r, g)
    ),
    "vmap_of_operand": lambda fn: (
        lambda x, r, g: jax.vmap(fn, (None, None, 0))(x, r, jnp.stack([g, -g]))
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("call", [reduced, scattered, gathered])
def test_it_means_the_collective_and_then_the_function(call, transform):
    def result(fused):
        return run(TRANSFORMS[transform](on_mesh(lambda *a: call(*a, fused))), X, R, G)

    assert_close(result(True), result(False))


@pytest.mark.parametrize("transform", ["none", "grad", "vmap_of_operand"])
def test_the_ranks_may_be_a_vmap_axis(transform):
    fns = (TRANSFORMS[transform](on_vmap(lambda *a, f=f: reduced(*a, f))) for f in (True, False))
    assert_close(*(run(fn, X, R, G) for fn in fns))


@pytest.mark.parametrize("call", [reduced, scattered, gathered])
def test_it_passes_jaxs_strictest_checks(call):
    with (
        jax.enable_checks(True),
        jax.checking_leaks(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        fn = on_mesh(lambda *a: call(*a, True))
        assert "all_" in jax.jit(fn).lower(X, R, G[None]).as_text()


def test_it_runs_outside_jit():
    assert_close(*(on_mesh(lambda *a, f=f: reduced(*a, f))(X, R, G) for f in (True, False)))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (reduced, "all_reduce_rows"),
        (scattered, "reduce_scatter_rows"),
        (gathered, "rows_all_gather"),
    ],
)
def test_a_batch_is_one_call(call, name):
    fn = TRANSFORMS["vmap_of_operand"](on_mesh(lambda *a: call(*a, True)))
    assert [own for own in cuda_calls(fn, X, R, G) if not own.startswith("xla")] == [name]
    assert "stablehlo.while" not in cuda_text(fn, X, R, G)


def test_auto_sums_many_short_rows_and_leaves_their_function_to_xla():
    fn = on_mesh(lambda x: car.all_reduce(x, AXIS, then=rms))
    x = jax.ShapeDtypeStruct((4, 1 << 16, 128), BF16)
    assert cuda_calls(fn, x) == ["all_reduce"] and "row_program" not in cuda_text(fn, x)


def test_one_program_serves_every_batch_and_holds_no_array():
    def text(rows):
        x, r = normal(0, 4, rows, H), normal(rows, rows, H)
        return re.findall(
            r'row_program = "(.*?)"', cuda_text(on_mesh(lambda x: reduced(x, r, G, True)), x)
        )

    assert text(2) == text(7) and len(text(2)) == 1


@pytest.mark.needs(ranks="devices", world=4)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_another_mesh_axis_may_split_the_rows(kind):
    mesh = jax.make_mesh((2, 2), ("dp", AXIS), (kind, kind), devices=jax.devices()[:4])

    @jax.shard_map(in_specs=(P(AXIS), P()), out_specs=P(), axis_names={AXIS})
    def fn(x, gate):
        return car.all_reduce(x[0], AXIS, then=lambda y: y.max(-1, keepdims=True) * gate)

    x, gate = normal(0, 2, 4, 3, H), normal(1, 4, 1, H)
    shardings = NamedSharding(mesh, P(AXIS, "dp")), NamedSharding(mesh, P("dp"))
    with jax.set_mesh(mesh), car.connect(mesh, AXIS, workspace_bytes=2 << 20):
        got = jax.block_until_ready(jax.jit(fn)(*jax.device_put((x, gate), shardings)))
    assert got.sharding.spec[0] == "dp"
    assert_close(np.asarray(got), x.sum(0).max(-1, keepdims=True) * gate)


@pytest.mark.needs(ranks="vmap")
@pytest.mark.parametrize(
    "shape", [(2, 1, 4, H), (2, 3, 1, 1), (1, 3, 1, H), (2, 1, 4, 1), (1, 1, 1, 1)], ids=str
)
def test_an_operand_may_vary_along_any_dimensions(ranks, shape):
    group, x, operand = ranks(2), normal(0, 2, 2, 3, 4, H), normal(1, *shape)
    with group.kernels_ran():
        got = group.run(lambda x, o: car.all_reduce(x, AXIS, then=lambda y: y * o), [x], [operand])
    assert_close(group.agreed(got), x.sum(0) * operand)


def test_operands_follow_a_reshape_of_the_rows():
    def then(y, by_image, by_head):
        return y.reshape(3, 4, 4, 8) * by_image[:, None, None, None] + by_head

    x, operands = normal(0, 4, 2, 6, H), (normal(1, 3), normal(2, 4, 1, 8))
    fn = on_mesh(lambda x, *rest: car.all_reduce(x, AXIS, then=lambda y: then(y, *rest)))
    assert_close(run(fn, x, *operands), then(x.sum(0), *operands))


@pytest.mark.parametrize("half", ["both", "scatter", "gather"])
def test_an_operand_of_each_image_is_not_spread_over_flat_rows(half):
    def call(x, gate):
        def gated(y):
            return (y.reshape(3, -1, H) * gate).reshape(y.shape)

        if half == "gather":
            return car.all_gather(x, AXIS, tiled=True, first=gated, to="invarying")
        if half == "scatter":
            return whole(car.reduce_scatter(x, AXIS, tiled=True, then=gated))
        return car.all_reduce(x, AXIS, then=gated)

    x, gate = normal(0, 4, 24, H), normal(1, 3, 1, H)
    (ours,) = custom_calls(cuda_text(on_mesh(call), x, gate))
    assert ours.attributes["repeats"] == ("2" if half == "scatter" else "8")
    rows = x if half == "gather" else x.sum(0)
    wanted = rows.reshape(1 if half == "both" else 4, 3, -1, H) * gate
    assert_close(run(on_mesh(call), x, gate), wanted.reshape(-1, H))


def test_an_all_gather_leaves_integers_to_xla():
    def first(x):
        return (x * 9).astype(jnp.int8), x * 2

    fn = on_mesh(lambda x: car.all_gather(x, AXIS, tiled=True, to="invarying", first=first))
    assert cuda_calls(fn, X) == ["rows_all_gather", "xla_all_gather"]
    assert_close(run(fn, X), first(jnp.concatenate(X)), 0)


@pytest.mark.parametrize(
    "then", [lambda y: y, lambda y: (jnp.ones(3), None)], ids=["same", "constant"]
)
@pytest.mark.parametrize("rows", [0, 2])
def test_a_function_with_nothing_to_compute(then, rows):
    x = X[:, :rows]
    got = run(on_mesh(lambda x: car.all_reduce(x, AXIS, then=then)), x)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: np.allclose(a, b, atol=1e-6), got, then(x.sum(0)))
    )


def many_reductions(y):
    for _ in range(8):
        y = y - y.max(-1, keepdims=True)
    return y


def prints(y):
    jax.debug.print("{}", 1)
    return y * 2


REFUSED = {
    "rows": (lambda y: y - y.mean(0), r"reduce_sum at .*test_transforms.py:\d+.* not the last"),
    "everything": (lambda y: y / y.max(), r"reduce_max at .*test_transforms.py:\d+.* over rows"),
    "matmul": (lambda y: y @ G, r"dot_general at .*test_transforms.py:\d+.* not row-wise"),
    "across": (lambda y: y[:, :4] * 2, "slice at"),
    "crossed": (lambda y: y.reshape(4, 4, 8) * y.max(-1)[:, None], "repeats the rows"),
    "sine": (jnp.sin, "sin at .* a kernel lacks it"),
    "dtype": (lambda y: y.astype(jnp.uint8), "does not have it for uint8"),
    "effect": (prints, "side effect"),
    "results": (lambda y: [y * n for n in range(9)], "has 9 results, and the most is 8"),
    "reductions": (many_reductions, "8 reductions that wait for each other"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_error_names_the_operation_and_its_line(name):
    then, message = REFUSED[name]
    with pytest.raises(ValueError, match=f"^then .*{message}"):
        jax.eval_shape(on_mesh(lambda x: car.all_reduce(x, AXIS, then=then)), X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: car.all_reduce(x, AXIS, then=2), TypeError, "then is a int"),
        (lambda x: car.all_reduce([x], AXIS, then=rms), TypeError, "x is a list"),
        (lambda x: car.all_reduce(x.astype(int), AXIS, then=rms), TypeError, "x has dtype int32"),
        (lambda x: car.all_reduce(x.sum(), AXIS, then=rms), ValueError, "needs rows"),
        (
            lambda x: car.reduce_scatter(x, AXIS, scatter_dimension=1, then=rms),
            ValueError,
            "last one whole",
        ),
        (lambda x: car.all_gather(x, AXIS, first=rms), ValueError, "needs tiled=True"),
        (lambda x: car.all_gather(x, AXIS, has_aux=True), ValueError, "no function first"),
        (
            lambda x: car.all_gather(x, AXIS, tiled=True, first=rms, has_aux=True),
            TypeError,
            "a pair",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(on_mesh(call), X.astype(BF16))
