"""Particular ways in which a rewrite could change what a program means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, xla_metadata
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.models import Style
from tests.fuse.programs import both, compiled, exchanges, gradient
from tests.support.unfused import (
    AXIS,
    BF16,
    F32,
    assert_close,
    cuda_calls,
    normal,
    on_mesh,
    on_vmap,
    rms_norm,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")

H, LAYERS = 16, 3
on_both = pytest.mark.parametrize("axes", ["auto", "explicit"])


def psum(x):
    return lax.psum(x, AXIS)


def assert_same(fn, *args, outside=lambda f: f, tolerance=2e-5):
    got, want = (run(outside(f), *args) for f in (car.fuse(fn), fn))
    assert all(np.isfinite(np.asarray(a, np.float64)).all() for a in jax.tree.leaves(want))
    assert_close(got, want, tolerance)


def placed(axes):
    """A function with one chain whose sum the partitioner places, and its arguments."""

    def block(a, w):
        return rms_norm(jnp.dot(a, w, out_sharding=P("dp") if axes == "explicit" else None))

    return block, jax.device_put((normal(0, 4, H), normal(1, H, H)), (P("dp", "tp"), P("tp")))


def layers(gain, eps=1e-6):
    def loop(w, h, gains):
        return lax.fori_loop(
            0, LAYERS, lambda i, h: h + psum(rms_norm(h, gain(gains, i), eps) @ w), h
        )

    return on_mesh(loop), (normal(0, 4, H, H) / 8, normal(1, 4, H), normal(2, LAYERS, H))


def test_a_loop_reads_no_weight_past_its_last_layer():
    fn, args = layers(lambda gains, i: jnp.take(gains, i, axis=0))
    assert_same(fn, *args, outside=gradient, tolerance=1e-4)
    assert len(car.fuse(fn).report(*args).fused) == 1


def test_a_loop_calls_nothing_for_a_layer_that_does_not_exist():
    seen = set()

    def gain(i):
        seen.add(int(i))
        return np.ones(H, F32)

    fn, args = layers(lambda _, i: jax.pure_callback(gain, jax.ShapeDtypeStruct((H,), F32), i))
    assert_same(fn, *args)
    assert seen == {*range(LAYERS)}


def test_a_last_row_of_zeros_is_not_normed_for_a_gradient():
    def loop(x, h):
        step = lambda h, keep: (h * keep + psum(x * rms_norm(h, eps=0.0) * keep), None)  # noqa: E731
        return lax.scan(step, h, jnp.array([1.0, 0.0]))[0]

    assert_same(on_mesh(loop), normal(0, 4, 4, H), normal(1, 4, H), outside=gradient)


def test_a_scan_of_symbolic_length_is_exported():
    def loop(w, h, gains):
        return lax.scan(lambda h, g: (rms_norm(h + psum(h @ w), g), None), h, gains)[0]

    fn, (w, h, gains) = on_vmap(loop), layers(None)[1]
    some = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {H}"), F32)
    fused = car.fuse(fn, strategy="deterministic")
    export = jax.export.export(jax.jit(fused), disabled_checks=car.EXPORT_CHECKS)
    assert_close(export(w, h, some).call(w, h, gains), run(fn, w, h, gains))
    assert "all_reduce_rms_norm" in str(jax.make_jaxpr(fused)(w, h, some))


AFTER_THE_SUM = {
    "times": lambda x, r: psum(x) * 16,
    "over": lambda x, r: psum(x) / 2**-4,
    "by_column": lambda x, r: psum(x) * (16 * r[:1]),
    "weighted": lambda x, r: jnp.einsum("em,eh->mh", 16 * r[:, :2], psum(x)),
    "added_up": lambda x, r: psum(jnp.stack([x] * 4)).sum(0),
}


@pytest.mark.parametrize("dtype", [jnp.float16, BF16, F32], ids=lambda d: d.__name__)
@pytest.mark.parametrize("name", AFTER_THE_SUM)
def test_parts_that_cancel_are_not_made_to_overflow(name, dtype):
    big = float(jnp.finfo(dtype).max) / 2
    x = np.array([big, -big, 8, -4], dtype)[:, None, None] * np.ones((2, H), dtype)
    fn = on_mesh(lambda x, r: rms_norm(r + AFTER_THE_SUM[name](x, r)))
    assert_same(fn, x, np.ones((2, H), dtype), tolerance=2**-7)


def test_float16_sums_that_are_added_do_not_overflow_on_a_rank():
    x = np.array([4e4, -4e4, 8, -4], np.float16)[:, None, None] * np.ones((2, H), np.float16)
    fn = on_mesh(lambda x: rms_norm(psum(x) + psum(x * np.float16(1.5))))
    assert_same(fn, x, tolerance=2**-9)
    assert len(car.fuse(fn).report(x).fused) == 2


def test_a_float16_sum_that_is_scaled_in_float32_keeps_its_small_values():
    fn = on_mesh(lambda x: rms_norm(psum(x).astype(F32) * 1e-9, eps=0.0))
    assert_same(fn, normal(0, 4, 2, H, dtype=np.float16), tolerance=2**-9)


def test_a_norm_in_float64_keeps_that_range():
    def fn(x):
        z = psum(x).astype(jnp.float64)
        return (z * lax.rsqrt(jnp.mean(z * z, -1, keepdims=True))).astype(F32)

    with jax.enable_x64():
        assert_same(on_mesh(fn), 1e25 * normal(0, 4, 2, H))


def test_a_small_floor_under_a_scale_holds():
    def fn(x, w):
        y = rms_norm(psum(x), w)
        scale = jnp.maximum(abs(y).max(-1, keepdims=True), 1e-8) / 448
        return (y / scale).astype(jnp.float8_e4m3fn).astype(F32), scale

    args = normal(0, 4, 2, H), np.full(H, 1e-10, F32)
    assert_same(on_mesh(fn), *args)
    assert "fp8" in car.fuse(on_mesh(fn)).report(*args).fused[0].steps


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (car.all_reduce, lax.psum),
        (lambda x, a: car.all_reduce([x, x], a)[0], lax.psum),
        (car.all_gather, lax.all_gather),
        (car.reduce_scatter, lax.psum_scatter),
    ],
    ids=["all_reduce", "pytree", "all_gather", "reduce_scatter"],
)
def test_a_collective_keeps_a_weak_type_if_xlas_does(ours, theirs):
    def fn(x):
        weak = jnp.where(x > 0, 0.5, 0.25)
        assert jax.typeof(ours(weak, AXIS)) == jax.typeof(theirs(weak, AXIS))
        return psum(x)

    jax.eval_shape(on_mesh(fn), normal(0, 4, 4, H))


def test_a_fused_result_keeps_a_weak_type():
    fn = on_mesh(lambda x: psum(jnp.where(x > 0, 0.5, 0.25)))
    assert jax.jit(car.fuse(fn))(normal(0, 4, 2, H)).weak_type


def test_weights_that_are_marked_as_reduced_keep_an_unreduced_gradient():
    with jax.set_mesh(Style("explicit").mesh()):
        block, (a, w) = placed("explicit")
        w = jax.jit(lambda w: jax.reshard(w, P("tp", None, reduced={"dp"})))(w)
        assert both(block, (a, w))[1] == {"ours": 1}
        got, want = (compiled(gradient(f), a, w) for f in (car.fuse(block), block))
        assert jax.typeof(got(a, w)[1][1]) == jax.typeof(want(a, w)[1][1])
        assert exchanges(got).total() == exchanges(want).total()
        gain = jax.jit(lambda g: jax.reshard(g, P(None, reduced={"dp"})))(np.ones(H, F32))
        assert_close(run(lambda x, g: car.rms_norm(x, weight=g).norm, a, gain), rms_norm(a))


@on_both
@pytest.mark.parametrize("inside", [lambda f: f, gradient], ids=["forward", "gradient"])
def test_checkify_finds_what_it_found(axes, inside):
    with jax.set_mesh(Style(axes).mesh()):
        block, (a, w) = placed(axes)
        checked = jax.jit(checkify.checkify(inside(car.fuse(block)), checkify.float_checks))
        assert checked(a, w)[0].get() is None
        assert "nan generated" in checked(a * jnp.inf, w)[0].get()


@on_both
def test_a_second_derivative_through_a_loop(axes):
    with jax.set_mesh(Style(axes).mesh()):
        block, (a, w) = placed(axes)
        split = jax.reshard if axes == "explicit" else lax.with_sharding_constraint

        def loop(a, w):
            return lax.fori_loop(0, 2, lambda _, a: split(jnp.sin(block(a, w)), P("dp", "tp")), a)

        assert_same(loop, a, w, outside=lambda f: gradient(gradient(f)), tolerance=1e-3)


@on_both
def test_a_linear_function_is_transposed(axes):
    def transposed(fn):
        return lambda a, w: jax.linear_transpose(lambda a: fn(a, w), a)(fn(a, w))

    with jax.set_mesh(Style(axes).mesh()):
        to = P("dp") if axes == "explicit" else None
        assert_same(
            lambda a, w: jnp.dot(a, w, out_sharding=to), *placed(axes)[1], outside=transposed
        )


def test_a_custom_vjp_under_grad_of_vmap():
    act = jax.custom_vjp(jnp.tanh)
    act.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g * x,))
    fn = on_mesh(lambda x, r: rms_norm(r + psum(act(x))))
    assert_same(
        fn, normal(0, 3, 4, 2, H), normal(1, 3, 2, H), outside=lambda f: gradient(jax.vmap(f))
    )


def test_a_result_that_has_no_tangent_is_given_none():
    def outside(fn):
        def loss(x, r):
            y, other = fn(x, r)
            return (y * lax.nextafter(other, 1.0)).sum()  # That has no derivative.

        return jax.grad(loss)

    fn = on_mesh(lambda x, r: (rms_norm(r + psum(x)), 2 * r))
    assert_same(fn, normal(0, 4, 2, H), normal(1, 2, H), outside=outside)


def test_a_derivative_that_nothing_reads_passes_debug_nans():
    quant, x = car.FP8(0.1), jnp.ones((4, 32))

    def loss(x):
        return car.straight_through(quant, car.rms_norm(x, quant=quant, keep_norm=True)).sum()

    with jax.debug_nans():
        assert np.isfinite(jax.jvp(loss, (x,), (x,))).all()


def test_the_off_switch_gives_the_program_as_it_was(monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_DISABLE", "1")
    fn, x = on_mesh(lambda x: rms_norm(psum(x) / 3)), normal(0, 4, 2, H)
    assert str(jax.make_jaxpr(car.fuse(fn))(x)) == str(jax.make_jaxpr(fn)(x))
    assert "JAX_CUSTOM_AR_DISABLE" in car.fuse(fn).report(x).note


def test_a_sum_on_another_stream_is_left_to_xla():
    def fn(x):
        with xla_metadata.set_xla_metadata(_xla_stream_annotation="1"):
            total = jax.jit(psum)(x)
        return rms_norm(total)

    assert cuda_calls(car.fuse(on_mesh(fn)), normal(0, 4, 2, H)) == ["xla_all_reduce"]


@pytest.mark.parametrize(
    "other",
    [lambda a, w: rms_norm(a @ w), lambda a, w: a @ w * 3, lambda a, w: (a @ w).T],
    ids=["norm", "factor", "transposed"],
)
def test_chains_of_equal_types_in_two_bodies_each_get_their_own_call(other):
    def layer(branch, a, w, r):
        def taken():
            z = r + branch(a, w)
            return z, rms_norm(z)

        return lax.cond(r[0, 0] < 9, taken, lambda: (r, r))

    def model(*args):
        return layer(jnp.matmul, *args), layer(other, *args)

    arrays = [normal(seed, H, H) for seed in range(3)]
    with jax.set_mesh(Style("auto", shape=(1, 4)).mesh()):
        args = jax.device_put(arrays, [P(None, "tp"), P("tp"), P()])
        assert both(model, args)[1]["ours"] == 2
