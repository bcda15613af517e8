"""`fuse` through JAX's transformations and control flow, and on the example model."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from examples import llama
from examples.ranks import Ranks
from tests.support.unfused import (
    AXIS,
    assert_close,
    cuda_calls,
    cuda_text,
    normal,
    on_mesh,
    on_vmap,
    rms_norm,
    run,
)

W, M, H, LAYERS = 4, 3, 16, 3
FUSED = "all_reduce_rms_norm"
# Each rank's factors, the embedding, and each layer's norm weight.
ARGS = normal(0, W, LAYERS, H), normal(1, M, H), normal(2, LAYERS, H)


def layer(h, own, weight):
    return h + lax.psum(jnp.tanh(rms_norm(h, weight) * own), AXIS)


def unrolled(own, h, weights, layer=layer):
    for i in range(LAYERS):
        h = layer(h, own[i], weights[i])
    return rms_norm(h, weights[0])


def scanned(own, h, weights, layer=layer, **options):
    h, _ = lax.scan(lambda h, xs: (layer(h, *xs), None), h, (own, weights), **options)
    return rms_norm(h, weights[0])


def counted(own, h, weights):
    weights = jnp.asarray(weights)
    h = lax.fori_loop(0, LAYERS, lambda i, h: layer(h, own[i], weights[i]) + weights[1], h)
    return rms_norm(h, weights[0])


def two_carries(own, h, weights):
    """The sum and the residual travel apart, and the next layer adds them."""

    def step(carry, xs):
        residual = carry[0] + carry[1]
        return (lax.psum(rms_norm(residual, xs[1]) * xs[0], AXIS), residual), residual.sum()

    (total, residual), sums = lax.scan(step, (h, jnp.cos(h)), (own, weights))
    return rms_norm(total + residual, weights[0]), sums


def branching(own, h, weights):
    def chain(h):
        return rms_norm(layer(h, own[0], weights[0]), weights[1])

    return lax.cond(h.sum() > 0, chain, lambda h: -chain(h), h)


def with_gradients(fn):
    def both(*args):
        values, pull_back = jax.vjp(fn, *args)
        return values, pull_back(jax.tree.map(jnp.cos, values))

    return functools.partial(run, both)


PROGRAMS = {
    "jit_layers": (functools.partial(unrolled, layer=jax.jit(layer)), LAYERS),
    "remat_layers": (functools.partial(unrolled, layer=jax.checkpoint(layer)), LAYERS),
    "scan": (functools.partial(scanned, reverse=True), 1),
    "scan_of_remat": (functools.partial(scanned, layer=jax.checkpoint(jax.jit(layer))), 1),
    "fori_loop_with_bias": (counted, 1),
    "two_carries": (two_carries, 1),
    "cond": (branching, 2),
}


@pytest.mark.parametrize("way", [on_mesh, on_vmap])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_sum_is_fused_and_values_and_gradients_are_unchanged(name, way):
    program, sites = PROGRAMS[name]
    fn = way(program)
    fused = car.fuse(fn, strategy="auto" if way is on_mesh else "deterministic")
    report = fused.report(*ARGS)
    assert len(report.fused) == sites and not report.missed, report
    # No matmul reads these norms, so a row program takes what follows them too.
    calls = cuda_calls(fused, *ARGS)
    assert len(calls) == sites and {*calls} <= {FUSED, "all_reduce_rows"}
    assert cuda_text(fused, *ARGS).count("stablehlo.rsqrt") <= 2  # Only a first norm has no sum.
    assert_close(with_gradients(fused)(*ARGS), with_gradients(fn)(*ARGS), 1e-4)


@pytest.mark.parametrize("way", [on_vmap, functools.partial(on_mesh, check_vma=False)])
def test_fuse_may_be_inside_the_ranks(way):
    fused = way(car.fuse(scanned, strategy="deterministic"))
    assert cuda_calls(fused, *ARGS) == [FUSED]
    assert_close(with_gradients(fused)(*ARGS), with_gradients(way(scanned))(*ARGS), 1e-4)


@pytest.mark.parametrize("check_vma", [False, True])
def test_a_carry_whose_additions_use_one_value_twice(check_vma):
    def twice(h, own, weight):
        y = h + jnp.tanh(rms_norm(h, weight))
        return y + lax.psum(y, AXIS)

    fn = on_mesh(functools.partial(scanned, layer=twice), check_vma=check_vma)
    assert_close(run(car.fuse(fn), *ARGS), run(fn, *ARGS))


def test_a_carry_that_is_also_collected():
    fn = on_mesh(lambda own, h, w: lax.scan(lambda h, xs: (layer(h, *xs),) * 2, h, (own, w)))
    assert cuda_calls(car.fuse(fn), *ARGS) == [FUSED]
    assert_close(run(car.fuse(fn), *ARGS), run(fn, *ARGS))


def test_the_final_norm_joins_the_last_iteration():
    assert cuda_text(car.fuse(on_mesh(scanned)), *ARGS).count("stablehlo.rsqrt") == 1  # the first


@pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
def test_a_scan_of_no_layers_gives_back_its_carry():
    fn = on_mesh(
        lambda own, h, w: lax.scan(lambda h, xs: (layer(h, *xs), None), h, (own[:0], w[:0]))[0]
    )
    np.testing.assert_array_equal(jax.jit(car.fuse(fn))(*ARGS), ARGS[1])


def test_a_while_loop_and_its_side_effects_keep_their_order():
    seen = []

    def fn(own, h, weights):
        def body(carry):
            h = jax.jit(lambda h: layer(h, own[0], ARGS[2][0]))(carry[1])
            jax.debug.callback(lambda i: seen.append(int(i)), carry[0], ordered=True)
            return carry[0] + 1, rms_norm(h, weights[1])

        return lax.while_loop(lambda carry: carry[0] < 3, body, (0, h))[1]

    fused = car.fuse(on_vmap(fn), strategy="deterministic")
    assert len(fused.report(*ARGS).fused) == 1
    assert_close(jax.jit(fused)(*ARGS), jax.jit(on_vmap(fn))(*ARGS))
    jax.effects_barrier()
    assert seen == [0, 1, 2] * 2


def test_checkpoints_survive_and_training_needs_no_collective_of_xla():
    def training(fn):
        return jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1, 2))

    def tanhs(fn):
        return cuda_text(training(fn), *ARGS).count("stablehlo.tanh")

    recomputed = on_mesh(PROGRAMS["scan_of_remat"][0])
    assert tanhs(car.fuse(recomputed)) == tanhs(recomputed) > tanhs(car.fuse(on_mesh(scanned)))
    for fn in on_mesh(scanned), recomputed:
        assert {*cuda_calls(training(car.fuse(fn)), *ARGS)} == {FUSED, "all_reduce_rows"}


def test_a_gradient_program_can_be_fused():
    with_constant = jax.jit(lambda h, own, weight: layer(h, own, weight * ARGS[2][0]))
    model = on_mesh(jax.checkpoint(functools.partial(unrolled, layer=with_constant)))
    fn = jax.grad(lambda *args: jnp.sin(model(*args)).sum(), (0, 1, 2))
    sites = car.fuse(fn).report(*ARGS).fused
    assert sum(site.before_norm for site in sites) == 2 * LAYERS  # forwards, and recomputed
    assert_close(run(car.fuse(fn), *ARGS), run(fn, *ARGS), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_data_parallel_axis_beside_the_ranks(kind):
    mesh = jax.make_mesh((2, 2), ("dp", AXIS), (kind, kind), devices=jax.devices()[:4])
    specs = P(AXIS), P("dp"), P()
    fn = jax.shard_map(lambda own, *rest: scanned(own[0], *rest), in_specs=specs, out_specs=P("dp"))
    with jax.set_mesh(mesh):
        args = jax.device_put((ARGS[0][:2], normal(3, 4, H), ARGS[2]), specs)
        assert cuda_calls(car.fuse(fn), *args) == [FUSED]
        assert_close(with_gradients(car.fuse(fn))(*args), with_gradients(fn)(*args), 1e-4)


def test_a_jitted_function_compiles_once_and_python_values_pass_through(caplog):
    inner = jax.jit(on_mesh(unrolled))

    @car.fuse
    def model(*args, label):
        """Its own words."""
        return {"label": label.upper(), "y": inner(*args)}

    first = model(*ARGS, label="a")
    with jax.log_compiles():
        again = model(*ARGS, label="b")
    assert "Compiling" not in caplog.text
    assert (first["label"], again["label"], model.__doc__) == ("A", "B", "Its own words.")
    assert_close(again["y"], inner(*ARGS))
    shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in ARGS)
    assert str(model.report(*shapes, label="c")).startswith("3 of 3 sums fused")


def test_the_strategy_reaches_the_calls():
    assert "by two_shot" in cuda_text(car.fuse(on_mesh(scanned), strategy="two_shot"), *ARGS)


def test_fused_layers_run_the_kernels(ranks):
    group = ranks(W)
    own, h, weights = ARGS
    with group.kernels_ran(at_least=LAYERS):
        fused = car.fuse(scanned, strategy="auto" if group.mesh else "deterministic")
        got = group.run(fused, (own,), (h, weights))
    assert_close(group.agreed(got), on_vmap(scanned)(*ARGS), 1e-4)


@pytest.mark.parametrize("make_ranks", [Ranks.on_mesh, Ranks])
def test_every_reduction_of_the_example_model_is_found(make_ranks):
    config = llama.Config(32, 32, 64, layers=2, heads=4, kv_heads=2, head_dim=8)
    group = make_ranks(2)
    shapes = jax.eval_shape(lambda: llama.random_params(config, jax.random.key(0), jnp.bfloat16))
    seeds = itertools.count()
    params = jax.tree.map(lambda a: (normal(next(seeds), *a.shape) / 4).astype(a.dtype), shapes)
    args = params, np.array([[1, 2, 3]]), llama.empty_cache(config, group, 1, 4, jnp.bfloat16), 0
    strategy = "auto" if group.mesh else "deterministic"
    fused = car.fuse(llama.parallel_forward(config, llama.Unfused(), group), strategy=strategy)
    report = fused.report(*args)
    assert [site.steps for site in report.fused] == [("psum", "residual", "norm")] * 4
    assert not report.missed and cuda_calls(fused, *args) == [FUSED] * 4
    by_hand = llama.parallel_forward(config, llama.Fused(), group)
    assert_close(run(fused, *args), run(by_hand, *args), 2**-6)
