"""Functions of rows give what JAX gives when it runs them one operation at a time."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from tests import emulator
from tests.support import oracle, routes
from tests.support.oracle import BF16, F32, f32
from tests.support.row_functions import FORMS, Random, by_head, form_operands, rms
from tests.support.unfused import assert_close
from tests.support.ways import AXIS

SEEDS = int(os.environ.get("ROW_SEEDS", 18))


def parts(shape, dtype=BF16, world=4):
    return np.random.default_rng(1).standard_normal((world, *shape), F32).astype(dtype)


def summed(x):
    return jnp.asarray(oracle.ordered_sum(x).astype(x.dtype))


def run(group, call, varying, replicated=()):
    """As `group.run`, once the function is seen to be inside the call."""
    arguments = group.put(varying, replicated)
    traced = group.jit(call).trace(*arguments)
    lowered = traced.lower()
    assert "RowCall" in str(traced.jaxpr)
    assert group.way.kernels == "plain" or "row_program" in lowered.as_text()
    with group.kernels_ran():
        return group.fetch(lowered.compile()(*arguments))


def fused(group, function, x, operands=(), strategy="one_shot"):
    def call(x, *rest):
        return car.all_reduce(x, AXIS, then=lambda y: function(y, *rest), strategy=strategy)

    return group.agreed(run(group, call, [x], operands))


def in_jax(function, total, operands=()):
    return jax.tree.map(np.asarray, function(total, *map(jnp.asarray, operands)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_function(ranks, seed):
    """A single rank's kernel has other shapes: it takes short rows several to a warp."""
    function = Random.of(seed)
    world, strategy = ((2, "one_shot"), (1, "auto"), (2, "two_shot"), (1, "auto"))[seed % 4]
    x, operands = parts(function.shape, function.dtype, world), function.operands()
    got = fused(ranks(world), function, x, operands, strategy)
    want = in_jax(function, summed(x), operands)
    if not function.exact:
        return assert_close(got, want)
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a.astype(np.float64), b.astype(np.float64), strict=True)


@pytest.mark.exhaustive
@pytest.mark.sanitize
@pytest.mark.parametrize("form", FORMS)
def test_a_models_form(ranks, form):
    x, operands = parts((2, 3, 256), F32), form_operands((2, 3, 256), F32)
    assert_close(
        fused(ranks(4), FORMS[form], x, operands), in_jax(FORMS[form], summed(x), operands)
    )


@pytest.mark.exhaustive
@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [1, 1027, 8192 + 16, 24576 + 16])
def test_rows_of_any_width(ranks, columns):
    def function(y, g):
        top = y.max(-1, keepdims=True)
        return rms(y - top) * g, (y - 100).max(-1), (y + 100).min(-1), y > 0

    x, g = parts((3, columns), F32, 2), parts((columns,), BF16)[0]
    assert_close(fused(ranks(2), function, x, [g]), in_jax(function, summed(x), [g]))


@pytest.mark.exhaustive
def test_a_rows_bits_do_not_depend_on_its_batch_or_the_exchange(ranks):
    def function(y, g):
        y = jnp.tanh(y.astype(F32) * g)
        return rms(y), by_head(y), (y * 0).sum(-1)

    group, x, g = ranks(2), parts((40, 2048), world=2), parts((2048,))[0]
    many = fused(group, function, x, [g], "two_shot")
    alone = fused(ranks(1), function, np.asarray(summed(x))[None, :1], [g])
    for few in fused(group, function, x[:, :1], [g]), alone:
        for one, whole in zip(few, many, strict=True):
            assert one.tobytes() == whole[:1].tobytes()


@pytest.mark.needs(collectives=True)
@pytest.mark.exhaustive
def test_after_xlas_sum_the_function_is_still_ours(ranks):
    group, x = ranks(4), routes.holding(shape=(70, 48))
    lowered = group.jit(
        lambda x: car.all_reduce(x, AXIS, then=lambda y: y.sum(-1) - y.max(-1), strategy="xla")
    ).lower(*group.put([x]))
    assert group.way.kernels == "plain" or "row_program" in lowered.as_text()
    routes.assert_all(group.fetch(lowered.compile()(*group.put([x]))), 470)


@routes.ON_KERNELS
@pytest.mark.exhaustive
@pytest.mark.parametrize("route", [route for route in routes.ROUTES if not route.sharded], ids=str)
def test_every_exchange_takes_a_function(ranks, route):
    group = routes.connect(ranks)
    route = routes.usable(group, route)

    def call(x):
        return car.all_reduce(
            x, AXIS, then=lambda y: y + y.max(-1)[:, None], strategy=route.strategy
        )

    arguments = group.put([routes.holding(shape=(5, 512))])
    with group.kernels_ran():
        routes.assert_all(
            group.fetch(routes.compile_for(group, [route], call, arguments)(*arguments)), 20
        )


@routes.ON_KERNELS
def test_a_function_cannot_hide_a_failed_exchange(ranks):
    def hides(y):
        clean = jnp.nan_to_num(y)
        return clean, jnp.where(y.max(-1) > 0, 1.0, 2.0), by_head(jnp.sign(clean))

    group = routes.connect(ranks)
    run = group.compile(lambda x: car.all_reduce(x, AXIS, then=hides, strategy="one_shot"))
    x = routes.holding(shape=(2, 1024))
    routes.assert_all(run([x])[1], 1)
    routes.put_out_of_step(group, 1, 0.2)
    try:
        assert all(np.isnan(f32(result)).all() for result in run([x]))
        with pytest.raises(car.CollectiveError):
            group.connection.check()
    finally:
        routes.discard(group)


@pytest.mark.needs(kernels="emulated", ranks="vmap")
def test_nor_can_it_where_only_some_columns_fail_to_arrive(ranks):
    def hides(y):
        return jnp.ones_like(y) * jnp.nan_to_num(jnp.nan_to_num(y).sum(-1, keepdims=True))

    group = routes.connect(ranks)
    run = group.compile(lambda x: car.all_reduce(x, AXIS, then=hides, strategy="one_shot"))
    x = routes.holding(shape=(1, 1024))
    routes.assert_all(run([x]), 10240)
    routes.set_timeout(group, 0.2)
    try:
        emulator.lose_warp(1)
        assert np.isnan(f32(run([x]))).all()
        with pytest.raises(car.CollectiveError, match="did not arrive"):
            group.connection.check()
    finally:
        emulator.lose_warp(-1)
        routes.discard(group)


@pytest.mark.parametrize("tiled", [False, True])
def test_a_reduce_scatter_takes_a_function_of_its_share(ranks, tiled):
    group, x = ranks(4), parts((2, 8 if tiled else 4, 64), F32)
    shares = np.stack(np.split(summed(x), 4, 1))
    shares = shares if tiled else shares[:, :, 0]
    residuals = parts(shares.shape[1:], F32)

    def call(x, r):
        options = {"scatter_dimension": 1, "tiled": tiled, "strategy": "two_shot"}
        return car.reduce_scatter(x, AXIS, then=lambda y: (rms(r + y), r + y), **options)

    got = run(group, call, [x, residuals])
    z = (shares + residuals)[group.local_ranks]
    assert_close(got, (np.asarray(rms(z)), z))


@pytest.mark.sanitize
def test_an_all_gather_sends_the_results_of_a_function(ranks):
    def first(x, r):
        z = x + r
        scale = jnp.abs(z).max(-1, keepdims=True).astype(F32)
        return {"codes": (z * 8).astype(jnp.float8_e4m3fn), "scale": scale, "z": z}, -z

    def call(x, r):
        options = {"axis": -2, "tiled": True, "has_aux": True, "strategy": "two_shot"}
        return car.all_gather(x, AXIS, first=lambda x: first(x, r), **options)

    group, x = ranks(4), parts((2, 3, 72))
    gathered, kept = run(group, call, [x, x[::-1]])
    sent, own = in_jax(first, jnp.asarray(x), [x[::-1]])
    assert_close(group.agreed(gathered), jax.tree.map(lambda a: np.concatenate(a, 1), sent), 0)
    assert_close(kept, own[group.local_ranks], 0)


def test_experts_can_be_the_source(ranks):
    group, outputs, weights = ranks(4), np.ones((4, 3, 2, 64), F32), np.ones((4, 3, 2), F32)

    def call(source):
        return car.all_reduce(source, AXIS, then=lambda y: y.sum(-1), strategy="one_shot")

    routes.assert_all(run(group, call, [car.ExpertSum(outputs, weights)]), 4 * 3 * 64)
