import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.support import unfused
from tests.support.unfused import (
    AXIS,
    BF16,
    F32,
    assert_close,
    cuda_calls,
    normal,
    on_mesh,
    on_vmap,
    run,
)

W, M, H = 4, 6, 32
INDICES = np.array([[0, 4], [2, -1], [4, 4], [5, 1], [3, 0], [1, 2]], np.int32)
SOURCES = {
    "plain": (lambda x: x, [(M, H)]),
    "expert_sum": (lambda x, w, s: car.ExpertSum(x, w, 2, s), [(3, M, H), (4, M), (M, H)]),
    "expert_gather": (lambda x, w, s: car.ExpertGather(x, INDICES, w, s), [(5, H), (M, 2), (M, H)]),
    "unweighted": (lambda x: car.ExpertGather(x, INDICES), [(5, H)]),
}
EVERYTHING = ("residual", "weight", "bias", "pre_weight")
CASES = {
    "bare": ("plain", (), {}),
    "llama": ("plain", ("residual", "weight"), {"round_before_weight": True, "eps": 0.1}),
    "gemma": ("expert_sum", EVERYTHING, {"weight_offset": 1.0}),
    "pre_norm_alone": ("unweighted", ("pre_weight",), {"strategy": "xla"}),
    "sharded": ("expert_gather", ("residual", "weight", "bias"), {"shard_residual": True}),
    "sharded_gemma": ("plain", EVERYTHING, {"shard_residual": True}),
}
WAYS = {"mesh": on_mesh, "unchecked": functools.partial(on_mesh, check_vma=False), "vmap": on_vmap}


def case(name, op, dtype=F32):
    """A per-rank function of (own, shared) that gives (norm, residual), and its arguments."""
    kind, names, options = CASES[name]
    build, shapes = SOURCES[kind]
    own = [normal(i, W, *shape, dtype=dtype) for i, shape in enumerate(shapes)]
    sizes = {name: (M, H) if name == "residual" else (H,) for name in names}
    shared = {k: normal(9 + i, *size, dtype=dtype) for i, (k, size) in enumerate(sizes.items())}

    def fn(own, shared):
        if not options.get("shard_residual"):
            out = op(build(*own), AXIS, **shared, **options)
            return out.norm, out.residual
        shared = shared | {"residual": car.split_rows(shared["residual"], AXIS)}
        out = op(build(*own), AXIS, **shared, **options)
        return out.norm, car.join_rows(out.residual, AXIS, M)

    return fn, (own, shared)


def loss(fn):
    def total(*args):
        leaves = jax.tree.leaves(fn(*args))
        return sum((a.astype(F32) * normal(20 + i, *a.shape)).sum() for i, a in enumerate(leaves))

    return total


def gradient(fn):
    return jax.grad(loss(fn), (0, 1))


def assert_matches_unfused(transform, name, dtype=F32, tolerance=2e-5):
    fused, args = case(name, car.all_reduce_rms_norm, dtype)
    plain, _ = case(name, unfused.all_reduce_rms_norm, dtype)
    got, want = (run(transform(fn), *args) for fn in (fused, plain))
    assert_close(got, want, tolerance)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CASES)
def test_grad_and_jvp_match_the_unfused_program(name, way):
    def both(fn):
        mapped = WAYS[way](fn)
        return lambda *args: (
            gradient(mapped)(*args),
            jax.jvp(mapped, args, jax.tree.map(jnp.cos, args)),
        )

    assert_matches_unfused(both, name)


def vmap_of_grad(fn):
    batched = jax.vmap(gradient(on_mesh(fn)), (0, None))
    return lambda own, shared: batched([jnp.stack([a, a * a]) for a in own], shared)


def through_scan(fn):
    def twice(own, shared):
        def layer(residual, _):
            norm, residual = jax.checkpoint(fn)(own, shared | {"residual": residual})
            return residual, norm

        return lax.scan(layer, shared["residual"], length=2)

    return gradient(on_mesh(twice))


TRANSFORMS = {
    "vmap_of_grad": vmap_of_grad,
    "remat_in_scan": through_scan,
    "second_order": lambda fn: gradient(gradient(on_mesh(fn))),
    "grad_in_shard_map": lambda fn: on_mesh(lambda *args: gradient(fn)(*args)[1]),
    "grad_in_vmap": lambda fn: jax.vmap(gradient(fn), (0, None), axis_name=AXIS),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["llama", "sharded_gemma"])
def test_transforms_compose(name, transform):
    assert_matches_unfused(TRANSFORMS[transform], name, tolerance=1e-4)


@pytest.mark.parametrize("moving", EVERYTHING)
@pytest.mark.parametrize("name", ["gemma", "sharded_gemma"])
def test_one_operand_moves_alone(name, moving):
    def alone(fn):
        return lambda own, shared: jax.grad(loss(lambda a: on_mesh(fn)(own, shared | {moving: a})))(
            shared[moving]
        )

    assert_matches_unfused(alone, name)


def test_bfloat16_gradients_keep_their_dtype():
    assert_matches_unfused(lambda fn: gradient(on_mesh(fn)), "llama", BF16, 2**-6)


def test_each_vmap_rank_may_have_its_own_residual_and_weight():
    args = normal(0, W, M, H), (normal(1, W, M, H), normal(2, W, H))

    def grads(op):
        each = jax.vmap(lambda x, rw: op(x, AXIS, residual=rw[0], weight=rw[1]), axis_name=AXIS)
        return jax.jit(gradient(each))(*args)

    assert_close(grads(car.all_reduce_rms_norm), grads(unfused.all_reduce_rms_norm))


@pytest.mark.parametrize("spec", [P(("a", "b")), P(), None], ids=str)
def test_all_reduce_has_the_gradient_of_psum_even_for_a_replicated_input(spec):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))

    def grad(op):
        if spec is None:
            fn = jax.vmap(lambda x: op(x, AXIS), None, axis_name=AXIS, axis_size=3)
        else:
            fn = jax.shard_map(lambda x: op(x, ("a", "b")), mesh=mesh, in_specs=spec, out_specs=P())
        return jax.jit(jax.grad(loss(fn)))(normal(0, 4, 5))

    assert_close(grad(car.all_reduce), grad(lax.psum))


def test_rms_norm_differentiates_outside_jit():
    x, shared = normal(0, 2, 3, H), {"weight": normal(1, H), "pre_weight": normal(2, H)}
    got = gradient(lambda x, shared: car.rms_norm(x, **shared))(x, shared)
    assert_close(got, jax.jit(gradient(lambda x, s: unfused.epilogue(x, **s)))(x, shared))


def test_unread_experts_get_zero_even_if_they_hold_nan():
    outputs, weights = normal(0, 3, M, H), normal(1, 3, M)
    outputs[2] = weights[2] = np.nan
    fn = gradient(lambda x, w: car.rms_norm(car.ExpertSum(x, w, jnp.int32(2))))
    for grad in jax.jit(fn)(outputs, weights):
        assert np.isfinite(grad).all() and grad[:2].any() and not grad[2].any()


def test_a_lossy_wire_never_carries_a_gradient():
    def grad(op):
        return jax.jit(jax.grad(loss(jax.vmap(op, axis_name=AXIS))))(normal(0, W, M, 128))

    lossy = functools.partial(car.all_reduce, axis_name=AXIS, strategy="fp8_wire")
    assert_close(grad(lossy), grad(lambda x: lax.psum(x, AXIS)))


def block(own, shared, spread=lambda y: y, **options):
    """The call, and a matmul of its norm with this rank's own values."""
    if options.get("shard_residual"):
        shared = {"weight": shared["weight"]}
    out = car.all_reduce_rms_norm(own[0], AXIS, **shared, **options)
    return car.all_reduce(spread(out.norm) * own[0], AXIS)


def fanned(own, shared, **options):
    return block(own, shared, lambda y: car.fan_out(y, AXIS), **options)


@pytest.mark.parametrize(
    ("name", "fn", "others"),
    [
        ("llama", on_mesh(block), ["all_reduce", "xla_all_reduce"]),
        ("llama", on_mesh(fanned), ["all_reduce"] * 2),
        ("llama", on_vmap(fanned), ["all_reduce"] * 3),
        ("llama", on_mesh(functools.partial(fanned, shard_residual=True)), ["all_reduce"] * 4),
        ("sharded_gemma", on_mesh(fanned), ["all_reduce", "all_reduce", "rms_norm"]),
    ],
    ids=["pcast", "fan_out", "vmap", "shard_residual", "pre_weight"],
)
def test_on_cuda_the_forward_pass_is_one_fused_call_and_the_backward_sums_are_ours(
    name, fn, others
):
    calls = cuda_calls(jax.value_and_grad(loss(fn), (0, 1)), *case(name, None)[1])
    assert calls == sorted(["all_reduce_rms_norm", *others])


def test_fan_out_changes_no_derivative():
    def all_of(fn):
        mapped = on_mesh(fn)
        return jax.jit(lambda *a: (gradient(mapped)(*a), jax.jvp(mapped, a, a)))(*args)

    args = case("llama", None)[1]
    assert_close(all_of(fanned), all_of(block))


@pytest.mark.parametrize("shard_residual", [False, True])
def test_gradients_through_the_kernels(ranks, shard_residual):
    group = ranks(W)
    x, scale, weight = normal(0, W, M, H), normal(1, W, M, H), normal(2, H)

    def own_gradient(op, total, x, scale, weight):
        def fn(x):
            out = op(x, AXIS, weight=weight, shard_residual=shard_residual)
            return total((car.fan_out(out.norm, AXIS) * scale).sum(), AXIS)

        return jax.grad(fn)(x)

    with group.kernels_ran(at_least=2):
        ours = functools.partial(own_gradient, car.all_reduce_rms_norm, car.all_reduce)
        got = group.run(ours, (x, scale), (weight,))
    want = jax.grad(lambda s: (unfused.rms_norm(s, weight) * scale.sum(0)).sum())(x.sum(0))
    # As with psum, each vmap rank's copy of the loss counts.
    want = np.asarray(want) * (W if group.mesh is None else 1)
    assert_close(group.agreed(got), want)


QUANTS = [car.FP8(0.02), car.DynamicFP8(16), car.MXFP8("swizzled"), car.NVFP4(0.01)]


def quantised(use, quant, **options):
    def fn(x, weight):
        return use(car.all_reduce_rms_norm(x, AXIS, weight=weight, quant=quant, **options))

    return fn


@pytest.mark.parametrize("quant", QUANTS, ids=lambda quant: type(quant).__name__)
class TestQuantised:
    args = normal(0, W, M, H), normal(1, H)

    @pytest.mark.parametrize("way", ["mesh", "vmap"])
    def test_a_gradient_through_the_codes_is_refused(self, quant, way):
        with pytest.raises(TypeError, match=r"out\.(quant|scales) has no derivative.*straight_"):
            jax.eval_shape(gradient(WAYS[way](quantised(quant.dequantize, quant))), *self.args)

    def test_straight_through_has_the_codes_values_and_the_norms_gradient(self, quant):
        def both(use):
            fn = on_mesh(quantised(use, quant, keep_norm=True))
            return lambda *args: (fn(*args), gradient(lambda *a: 1e-6 * fn(*a))(*args))

        values, grads = run(both(functools.partial(car.straight_through, quant)), *self.args)
        plain = gradient(lambda x, w: 1e-6 * unfused.rms_norm(x.sum(0), w))
        assert_close(grads, jax.jit(plain)(*self.args))
        fn = on_mesh(quantised(quant.dequantize, quant))
        want, tangent = run(lambda *args: jax.jvp(fn, args, args), *self.args)
        np.testing.assert_array_equal(values, want)
        assert np.isnan(tangent).all()


def test_the_residual_beside_codes_has_its_gradient():
    fn = on_mesh(quantised(lambda out: out.residual, car.FP8(0.02)))
    got = jax.jit(gradient(fn))(*TestQuantised.args)
    assert_close(got, gradient(lambda x, _: x.sum(0))(*TestQuantised.args))


@pytest.mark.parametrize("use", [car.straight_through, lambda _, out: out.quant])
def test_a_scale_is_not_learned_in_silence(use):
    def fn(scale):
        quant = car.FP8(scale)
        return use(quant, car.rms_norm(normal(0, M, H), quant=quant, keep_norm=True))

    with pytest.raises(TypeError, match=r"has no derivative.*stop_gradient"):
        jax.eval_shape(jax.grad(loss(fn)), np.float32(0.02))


def test_straight_through_needs_the_norm():
    out = car.NormOutput(None, normal(0, M, H), jnp.zeros((M, H), jnp.float8_e4m3fn))
    with pytest.raises(ValueError, match="keep_norm=True"):
        car.straight_through(car.FP8(1.0), out)
