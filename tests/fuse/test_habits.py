"""What holds for a function before `fuse` holds after it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests import scenarios
from tests.fuse.models import H, Model, Style
from tests.fuse.programs import compiled, exchanges, matmuls
from tests.support.unfused import AXIS, assert_close, mesh_of, normal, on_mesh, rms_norm

MESH = mesh_of(4)
ARRAYS = normal(0, 4, 8), normal(1, 8, H), normal(2, 4, H)
SHARDINGS = tuple(NamedSharding(MESH, spec) for spec in (P(None, AXIS), P(AXIS), P()))


def block(a, w, r):
    z = r + a @ w
    return rms_norm(z), z


def arguments():
    return jax.device_put(ARRAYS, SHARDINGS)


def test_a_jitted_function_keeps_its_options_and_its_methods():
    traces = []

    @functools.partial(
        jax.jit,
        static_argnames="times",
        donate_argnames="r",
        in_shardings=SHARDINGS,
        out_shardings=NamedSharding(MESH, P(None, AXIS)),
    )
    def step(a, w, r, times):
        traces.append(times)
        return [lax.with_sharding_constraint(y, SHARDINGS[2]) * times for y in block(a, w, r)]

    fused = car.fuse(step)
    assert exchanges(fused.lower(*ARRAYS, 2).compile()) == {"ours": 1}
    for times in (3, 3):
        y, _ = fused(*ARRAYS, times)
    assert traces == [2, 3] and y.sharding.spec == P(None, AXIS)
    assert_close(y, 3 * block(*ARRAYS)[0])
    assert len(fused.report(*ARRAYS, 2).fused) == 1 and fused.__name__ == "step"


def test_donation_is_kept():
    a, w, r = arguments()
    car.fuse(jax.jit(block, donate_argnums=2))(a, w, r)
    assert r.is_deleted() and not a.is_deleted()


@pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")
def test_constant_results_are_arrays_of_the_same_types():
    def step(x):
        return x + 1, jnp.zeros(()), jnp.asarray(3), jnp.array([1.0, 2.0])

    for got, want in zip(car.fuse(step)(jnp.ones(2)), step(jnp.ones(2)), strict=True):
        assert isinstance(got, jax.Array) and jax.typeof(got) == jax.typeof(want)


def test_under_vmap_a_norm_is_still_one_value_for_all_ranks():
    def layer(x):
        return rms_norm(lax.psum(x, AXIS))

    x = normal(0, 4, 2, H)
    fused = car.fuse(layer, strategy="deterministic")
    got, want = (jax.vmap(f, out_axes=None, axis_name=AXIS)(x) for f in (fused, layer))
    assert_close(got, want)


@pytest.mark.parametrize("around", ["layer", "fuse"])
def test_a_named_checkpoint_saves_what_it_saved(around):
    def layer(x, w):
        return rms_norm(x + checkpoint_name(lax.psum(x @ w, AXIS), "out")), None

    def work(fuse):
        policy = jax.checkpoint_policies.save_only_these_names("out")
        checkpoint = functools.partial(jax.checkpoint, policy=policy)
        inner = checkpoint(fuse(layer)) if around == "fuse" else fuse(checkpoint(layer))
        loss = on_mesh(lambda w, x: jnp.sin(lax.scan(inner, x, w)[0]).sum())
        args = normal(0, 4, 3, H, H), normal(1, 2, H)
        program = compiled(jax.value_and_grad(loss), *args)
        return exchanges(program).total(), matmuls(program), program(*args)

    (*got, values), (*want, expected) = work(car.fuse), work(lambda f: f)
    assert got == want
    assert_close(values, expected, 1e-4)


def test_second_derivatives_and_forward_mode():
    def loss(a, w, r):
        return jnp.sin(block(a, w, r)[0]).sum()

    def curvature(f):
        return lambda a, w, r: jax.jvp(lambda w: jax.grad(f, 1)(a, w, r), (w,), (w,))

    args = arguments()
    assert_close(*(compiled(curvature(f), *args)(*args) for f in (car.fuse(loss), loss)), 1e-4)


class Cached(nnx.Module):
    def __init__(self):
        a, w, r = arguments()
        self.a, self.w = nnx.Param(a), nnx.Param(w)
        self.cache, self.calls = nnx.Cache(r), nnx.Cache(jnp.zeros((), jnp.int32))

    def __call__(self):
        y, self.cache[...] = block(self.a[...], self.w[...], self.cache[...])
        self.calls[...] += 1
        return y


def call(model):
    return model()


@pytest.mark.parametrize(
    "make",
    [
        lambda model: functools.partial(nnx.jit(car.fuse(call)), model),
        lambda model: functools.partial(car.fuse(nnx.jit(call)), model),
        lambda model: functools.partial(nnx.jit(lambda m: car.fuse(m)()), model),
        lambda model: functools.partial(nnx.jit(lambda m: car.fuse(m.__call__)()), model),
        lambda model: functools.partial(
            nnx.jit(lambda m: car.fuse(functools.partial(call, m))()), model
        ),
    ],
    ids=["jit_outside", "jit_inside", "module", "method", "partial"],
)
@pytest.mark.filterwarnings("error::jax_custom_ar.NothingFusedWarning")
def test_an_nnx_model_updates_its_cache(make):
    model, plain = Cached(), Cached()
    step = make(model)
    for _ in range(2):
        assert_close(step(), plain())
    assert_close(nnx.state(model), nnx.state(plain))
    assert len(car.fuse(call).report(model).fused) == 1 and model.calls[...] == 2


class Switched(Cached):
    def __init__(self):
        super().__init__()
        zero = jax.device_put(np.float32(0), SHARDINGS[2])
        self.training, self.total = True, nnx.Variable(zero, ref=True)


def change_everything(model):
    model.training, model.extra = False, nnx.Cache(model())
    model.total[...] += 2
    model.cache.set_metadata("role", "keys")
    del model.calls
    return model


@pytest.mark.parametrize("outside", [nnx.jit, lambda fn: fn], ids=["jit", "eager"])
def test_whatever_a_function_does_to_an_nnx_object_stays_done(outside):
    model, plain = Switched(), outside(change_everything)(Switched())
    assert outside(car.fuse(change_everything))(model) is model
    assert not model.training and not hasattr(model, "calls")
    assert model.cache.get_metadata() == plain.cache.get_metadata()
    assert model.total[...] == 2
    assert_close([model.extra[...], model.cache[...]], [plain.extra[...], plain.cache[...]])


def test_variables_that_are_references_are_read_and_written_in_place():
    def step(model):
        model.total[...] += model().sum()

    model, plain = Switched(), Switched()
    jax.jit(car.fuse(step))(model)
    step(plain)
    assert_close(model.total[...], plain.total[...])


def test_an_nnx_object_of_an_outer_trace_may_be_read():
    model = Cached()
    read = car.fuse(lambda model, r: block(model.a[...], model.w[...], r))
    assert_close(jax.jit(lambda r: read(model, r))(arguments()[2]), block(*ARRAYS))


def exported(fn):
    return jax.export.export(jax.jit(fn), disabled_checks=car.EXPORT_CHECKS)(*arguments()).call


@pytest.mark.parametrize(
    ("way", "advice"),
    [
        (lambda fn: fn, "fuse the jitted function"),
        (exported, "use explicit axes, or row_parallel"),
        (
            lambda fn: jax.jit(
                lambda a, *rest: [y[0] for y in jax.vmap(fn, (0, None, None))(a[None], *rest)]
            ),
            "put fuse around vmap",
        ),
    ],
    ids=["eager", "export", "vmap"],
)
def test_what_cannot_ask_the_partitioner_stays_right_and_names_the_way(way, advice):
    with pytest.warns(car.NothingFusedWarning, match=advice):
        got = way(car.fuse(block))(*arguments())
    assert_close(tuple(got), block(*ARRAYS))


def test_a_model_on_explicit_axes_exports_fused():
    model = Model(Style("explicit"))
    with jax.set_mesh(model.mesh):
        export = jax.export.export(
            car.fuse(jax.jit(model)), platforms=["cuda"], disabled_checks=car.EXPORT_CHECKS
        )
        assert export(*model.arguments()).mlir_module().count("all_reduce_rms_norm(float32") >= 1


def test_a_report_needs_no_arrays_and_no_devices():
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in arguments()]
    assert str(car.fuse(block).report(*shapes)).startswith("1 of 1 sums fused")
    mesh = jax.sharding.AbstractMesh((64,), (AXIS,))
    fn = jax.shard_map(
        lambda x: rms_norm(lax.psum(x, AXIS)), mesh=mesh, in_specs=P(AXIS), out_specs=P()
    )
    report = car.fuse(fn).report(
        jax.ShapeDtypeStruct((64, H), np.float32, sharding=NamedSharding(mesh, P(AXIS)))
    )
    assert len(report.fused) == 1 and report.note.startswith("Not compiled")


@scenarios.ONCE
def test_connecting_is_implicit_and_the_cache_tells_fused_from_unfused(way, tmp_path):
    for action in ("store", "load"):
        scenarios.run(way, "fused_in_cache", action, tmp_path, processes=2)


def test_an_nnx_object_that_is_closed_over_is_refused_with_the_way_out():
    model = Cached()
    with pytest.raises(Exception, match="pass an NNX object that is updated as an argument"):
        car.fuse(lambda: model())()


def test_programs_of_several_sizes_are_alive_at_once():
    step, (a, w, r) = car.fuse(jax.jit(block)), arguments()
    sizes = [(a[:rows], w, r[:rows]) for rows in (1, 2, 4)]
    for args, lowered in [(args, step.lower(*args)) for args in sizes]:
        program = lowered.compile()
        assert exchanges(program) == {"ours": 1}
        assert_close(program(*args), block(*args))


def test_no_tracer_outlives_its_trace():
    args = arguments()
    with jax.checking_leaks():
        assert exchanges(car.fuse(jax.jit(block)).lower(*args).compile()) == {"ours": 1}
        jax.jit(jax.grad(lambda *a: jax.tree.leaves(car.fuse(block)(*a))[0].sum()))(*args)
