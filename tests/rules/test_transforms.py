"""The calls under JAX's transformations, on every kind of mesh, and under the variables."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.support import oracle
from tests.support.cases import Case
from tests.support.oracle import BF16, F32, f32
from tests.support.ways import AXIS, TIMEOUT

ON_A_MESH = pytest.mark.needs(ranks="devices", world=4)
ON_ONE_DEVICE = pytest.mark.needs(ranks="vmap")
EXACT = {"strategy": "deterministic"}


def inputs(*shape, world=4):
    x, operands = Case("one_shot", world, shape=shape).inputs()
    return x, operands["residual"], operands["weight"]


def fused(x, residual, weight, axis_name=AXIS, **options):
    return car.all_reduce_rms_norm(
        x, axis_name, residual=residual, weight=weight, **EXACT, **options
    )


def check(out, x, residual, weight):
    z, y = np.asarray(out.residual), np.asarray(out.norm)
    oracle.check_residual(z, oracle.ordered_sum(x).astype(x.dtype), residual=residual)
    oracle.check_norm(y, z, weight, x.dtype)


def mesh_of(shape, names, kind=AxisType.Auto):
    devices = np.array(jax.devices()[:4]).reshape(shape)
    return Mesh(devices, names, axis_types=(kind,) * len(names))


@contextlib.contextmanager
def kernels_on(way, connection):
    with connection:
        before = connection.epochs()
        yield
        connection.check()
        assert way.kernels == "plain" or connection.epochs() != before, "no kernel ran"


def connected(way, mesh, axis_name=AXIS):
    return kernels_on(way, car.connect(mesh, axis_name, timeout=TIMEOUT))


def test_scan_carries_the_residual(ranks):
    group, (x, residual, weight) = ranks(4), inputs(3, 2, 64)

    def fn(layers, residual, weight):
        def layer(residual, x):
            out = fused(x, residual, weight)
            return out.residual, out

        # Under vmap, results have one copy a rank, and scan finds that out for the carry.
        return lax.scan(layer, residual, layers)[1]

    with group.kernels_ran(3):
        outs = group.agreed(group.run(fn, [x], [residual[0], weight]))
    for layer, before in enumerate([residual[0], *outs.residual[:-1]]):
        check(jax.tree.map(lambda a, layer=layer: a[layer], outs), x[:, layer], before, weight)


def test_while_and_cond(ranks):
    group = ranks(4)

    def fn(x, steps, take):
        def step(_, total):
            return car.all_reduce(x + total, AXIS, **EXACT)

        total = lax.fori_loop(0, steps, step, car.all_reduce(x, AXIS, **EXACT))
        return lax.cond(take, lambda: step(0, total), lambda: total)

    run = group.compile(fn)
    with group.kernels_ran(7):
        for take in (False, True):
            assert group.agreed(run([f32([1, 2, 3, 4])], [np.int32(2), take])) == (
                850 if take else 210
            )


@pytest.mark.parametrize(
    ("batched", "launches"),
    [("x residual", 1), ("x", 1), ("residual", 1), ("x residual weight", 3), ("weight", 3)],
)
@pytest.mark.exhaustive
def test_vmap_over_a_batch(ranks, way, batched, launches):
    """A batch of rows folds into one call. Another weight for each needs a call for each."""
    group, (x, residual, weight) = ranks(4), inputs(2, 3, 64)
    axes = [1 if name in batched else None for name in ("x", "residual", "weight")]
    weights = np.stack([weight, -weight, weight[::-1]], axis=1)
    given = [
        whole if axis else first
        for axis, whole, first in zip(
            axes, (x, residual, weights), (x[:, :, 0], residual[:, 0], weight), strict=True
        )
    ]
    before = group.connection.epochs()
    outs = group.agreed(group.run(jax.vmap(fused, axes), given[:1], given[1:]))
    assert {n - before[r] for r, n in group.connection.epochs().items()} == (
        set() if way.kernels == "plain" else {launches}
    )
    for index in range(3):
        a, b, c = (index if axis else 0 for axis in axes)
        check(
            jax.tree.map(lambda o, i=index: o[i], outs), x[:, :, a], residual[:, b], weights[:, c]
        )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quant": car.NVFP4(0.01, "swizzled")},
        pytest.param({"shard_residual": True}, marks=pytest.mark.exhaustive),
    ],
    ids=["folded", "swizzled", "sharded"],
)
def test_nested_vmap_equals_separate_calls(ranks, options):
    group, (x, _, weight) = ranks(4), inputs(2, 2, 3, 32)

    def fn(x, weight):
        one = functools.partial(fused, residual=None, weight=weight, **options)
        return jax.vmap(jax.vmap(one))(x), [one(x[0, 1]), one(x[1, 0])]

    with group.kernels_ran(3):
        together, apart = group.run(fn, [x], [weight])
    for (i, j), out in zip([(0, 1), (1, 0)], apart, strict=True):
        for got, want in zip(jax.tree.leaves(together), jax.tree.leaves(out), strict=True):
            oracle.assert_equal("result", got[:, i, j], want)


@pytest.mark.exhaustive
def test_vmap_over_expert_sources(ranks):
    group, case = ranks(4), Case("one_shot", norm=False, source="gather")
    x, _ = case.inputs()
    batch = jax.tree.map(lambda a: np.stack([a, a[::-1]], axis=1), x)
    with group.kernels_ran(2):
        totals = group.agreed(group.run(jax.vmap(lambda x: case.call(x, {})), [batch]))
    oracle.assert_equal("first", totals[0], case.expected_sum(x))
    oracle.assert_equal("second", totals[1], case.expected_sum(jax.tree.map(lambda a: a[::-1], x)))


@ON_ONE_DEVICE
@pytest.mark.parametrize("compiled", [False, True])
def test_a_batch_outside_the_ranks(way, compiled):
    x, residual, weight = inputs(3, 2, 64)
    over_ranks = jax.vmap(fused, (0, None, None), axis_name=AXIS)
    fn = jax.vmap(over_ranks, (1, 0, None), 1)
    with kernels_on(way, car.connect_vmap(4, timeout=TIMEOUT)):
        out = jax.block_until_ready((jax.jit(fn) if compiled else fn)(x, residual, weight))
    for rank in range(4):
        check(jax.tree.map(lambda a, rank=rank: a[rank], out), x, residual, weight)


def test_vmap_over_a_batch_outside_shard_map():
    x, residual, weight = inputs(3, 2, 64)
    specs = {"in_specs": (P(AXIS), P(), P()), "out_specs": P()}
    one = jax.shard_map(lambda x, *r: fused(x[0], *r), mesh=mesh_of(4, (AXIS,)), **specs)
    check(jax.jit(jax.vmap(one, (1, 0, None)))(x, residual, weight), x, residual, weight)


@ON_ONE_DEVICE
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint])
def test_rms_norm_on_one_device(transform):
    x, residual, weight = inputs(5, 64, world=1)
    out = transform(lambda x: car.rms_norm(x, residual=residual, weight=weight))(x[0])
    check(out, x, residual, weight)


def test_rms_norm_hands_back_x_when_nothing_is_added():
    x = jnp.ones((2, 8))
    assert car.rms_norm(x).residual is x


@ON_A_MESH
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("compiled", [False, True])
def test_results_are_replicated(way, compiled, kind, check_vma):
    mesh, (x, residual, weight) = mesh_of(4, (AXIS,), kind), inputs(2, 64)

    @jax.shard_map(mesh=mesh, in_specs=(P(AXIS), P(), P()), out_specs=P(), check_vma=check_vma)
    def fn(x, residual, weight):
        return fused(x[0], residual, weight, quant=car.MXFP8(), keep_norm=True)

    with connected(way, mesh), jax.set_mesh(mesh):
        out = (jax.jit(fn) if compiled else fn)(jax.device_put(x, P(AXIS)), residual, weight)
        jax.block_until_ready(out)
    check(out, x, residual, weight)
    oracle.check_quant(car.MXFP8(), *map(np.asarray, (out.norm, out.quant, out.scales)))


def test_results_are_typed_as_psums():
    mesh = mesh_of((2, 2), ("dp", AXIS))

    @jax.shard_map(mesh=mesh, in_specs=P("dp", AXIS), out_specs=P("dp"))
    def fn(x):
        def varying(array):
            return jax.typeof(array).manual_axis_type.varying

        out = car.all_reduce_rms_norm(x, AXIS, quant=car.DynamicFP8(), keep_norm=True)
        for array in [*jax.tree.leaves(out), car.all_reduce(x, AXIS), lax.psum(x, AXIS)]:
            assert varying(array) == {"dp"}
        sharded = car.all_reduce_rms_norm(x, AXIS, shard_residual=True)
        assert (varying(sharded.norm), varying(sharded.residual)) == ({"dp"}, {"dp", AXIS})
        return car.join_rows(sharded.residual, AXIS, rows=len(x))

    assert jax.eval_shape(fn, jnp.ones((6, 16))).shape == (6, 8)


def test_a_replicated_x_is_still_summed(ranks):
    group = ranks(4)
    with group.kernels_ran():
        total = group.run(lambda x: car.all_reduce(x, AXIS, **EXACT), (), [np.full(8, 3, BF16)])
    assert (f32(total) == 12).all()


@ON_A_MESH
@pytest.mark.parametrize("axis_name", ["dp", AXIS, ("dp", AXIS), (AXIS, "dp")], ids=str)
def test_axes_of_a_two_dimensional_mesh(way, axis_name):
    mesh = mesh_of((2, 2), ("dp", AXIS))
    # In float32 these sum to another value in each order of the axes.
    held = f32([[2**24, 1], [-(2**24), 1]])
    x = held[..., None] * np.ones(64, F32)
    spec = P("dp", AXIS)
    fn = jax.shard_map(
        lambda x: car.all_reduce(x, axis_name, **EXACT), mesh=mesh, in_specs=spec, out_specs=spec
    )
    with connected(way, mesh, axis_name):
        total = np.asarray(jax.jit(fn)(x))
    expected = {
        "dp": oracle.ordered_sum(held)[None, :],
        AXIS: oracle.ordered_sum(held.T)[:, None],
        ("dp", AXIS): 1,
        (AXIS, "dp"): 2,
    }[axis_name]
    assert (total == f32(expected)[..., None]).all()


def test_a_tuple_of_vmap_axes():
    fn = functools.partial(car.all_reduce, axis_name=("a", "b"))
    total = jax.vmap(jax.vmap(fn, axis_name="b"), axis_name="a")(f32([[2**24, 1], [-(2**24), 1]]))
    assert (total == 1).all()


@pytest.mark.needs(ranks="devices", world=4, collectives=True)
@pytest.mark.filterwarnings("ignore::jax_custom_ar.FallbackWarning")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_partly_manual_shard_map(kind):
    mesh = mesh_of((2, 2), ("dp", AXIS), kind)
    x, residual, weight = (f32(a) for a in inputs(6, 64, world=2))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(AXIS), P(), P()), out_specs=P(), axis_names={AXIS})
    def fn(x, residual, weight):
        return fused(x[0], residual, weight)

    with jax.set_mesh(mesh):
        out = fn(jax.device_put(x, P(AXIS, "dp")), jax.device_put(residual, P("dp")), weight)
    check(out, x, residual, weight)


@pytest.mark.needs(collectives=True)
def test_pytrees_and_other_dtypes(ranks):
    group = ranks(4)
    held = {t: np.arange(1, 5).astype(t) for t in ("float32", "float16", "int32", "uint8")}

    def fn(tree):
        return car.all_reduce({"arrays": tree, "none": None, "number": (2,)}, AXIS, **EXACT)

    with group.kernels_ran(2):
        total = group.agreed(group.run(fn, [held]))
    assert total == {"arrays": dict.fromkeys(held, 10), "none": None, "number": (8,)}
    assert [a.dtype for a in total["arrays"].values()] == sorted(held)


@ON_A_MESH
@pytest.mark.parametrize("donate", [False, True])
def test_the_residual_is_overwritten_only_if_donated(way, donate):
    mesh, (x, residual, weight) = mesh_of(4, (AXIS,)), inputs(2, 64)
    fn = jax.shard_map(
        lambda x, *rest: fused(x[0], *rest), mesh=mesh, in_specs=(P(AXIS), P(), P()), out_specs=P()
    )
    given = jax.device_put(residual, NamedSharding(mesh, P()), may_alias=False)
    with connected(way, mesh):
        out = jax.block_until_ready(jax.jit(fn, donate_argnums=(1,) * donate)(x, given, weight))
    check(out, x, residual, weight)
    assert given.is_deleted() == donate
    if not donate:
        oracle.assert_equal("the residual given", np.asarray(given), residual)


def test_one_array_as_both_x_and_residual(ranks):
    group, (_, x, weight) = ranks(4), inputs(3, 64)
    with group.kernels_ran():
        out = group.run(lambda x, weight: fused(x + x, x + x, weight), (), [x, weight])
    check(group.agreed(out), np.stack([x + x] * 4), x + x, weight)


def test_a_traced_scale_needs_no_new_program(ranks):
    group, (x, residual, weight) = ranks(4), inputs(2, 64)
    traces = []

    def fn(x, residual, weight, quant):
        traces.append(quant)
        return fused(x, residual, weight, quant=quant, keep_norm=True)

    run = group.compile(fn)
    for quant in (car.FP8(np.float32(0.01)), car.FP8(np.float32(0.3))):
        out = group.agreed(run([x], [residual, weight, quant]))
        oracle.check_quant(quant, out.norm, out.quant, out.scales)
    assert len(traces) == 1


def lowered_for_cuda(strategy="auto"):
    mesh = jax.sharding.AbstractMesh((4,), (AXIS,))
    fn = jax.shard_map(
        lambda x: car.all_reduce_rms_norm(x, AXIS, strategy=strategy),
        mesh=mesh,
        in_specs=P(AXIS),
        out_specs=P(),
    )
    x = jax.ShapeDtypeStruct((4, 256), BF16, sharding=NamedSharding(mesh, P(AXIS)))
    with car.declare_topology(car.Topology(4, "nvswitch")):
        return jax.jit(fn).trace(x).lower(lowering_platforms=("cuda",)).as_text()


def test_the_strategy_variable_replaces_auto_alone(monkeypatch):
    assert 'exchange = "one_shot"' in lowered_for_cuda()
    monkeypatch.setenv("JAX_CUSTOM_AR_STRATEGY", " Two_Shot ")
    assert 'exchange = "two_shot"' in lowered_for_cuda()
    assert 'exchange = "one_shot_pull"' in lowered_for_cuda("one_shot_pull")


def test_fp8_wire_from_the_variable_leaves_small_messages_exact(monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_STRATEGY", "fp8_wire")
    assert 'exchange = "one_shot"' in lowered_for_cuda()


@pytest.mark.parametrize("value", ["1", " TRUE ", "on"])
def test_disable_leaves_psum_and_plain_jax(monkeypatch, value):
    monkeypatch.setenv("JAX_CUSTOM_AR_DISABLE", value)
    text = lowered_for_cuda("one_shot")
    assert "stablehlo.all_reduce" in text and "@jax_custom_ar" not in text


@pytest.mark.needs(collectives=True)
@pytest.mark.exhaustive
def test_a_disabled_call_is_right_and_runs_no_kernel(ranks, monkeypatch):
    group, (x, operands) = ranks(4), Case("xla").inputs()
    before = group.connection.epochs()
    monkeypatch.setenv("JAX_CUSTOM_AR_DISABLE", "1")
    out = group.agreed(group.run(Case("fp8_wire").call, [x], [operands]))
    check(out, x, operands["residual"], operands["weight"])
    assert group.connection.epochs() == before


@pytest.mark.needs(kernels=("emulated", "cuda"))
def test_calls_without_dependent_launch(ranks, monkeypatch):
    group, (x, residual, weight) = ranks(4), inputs(2, 64)
    monkeypatch.setenv("JAX_CUSTOM_AR_PDL", "0")
    with group.kernels_ran():
        out = group.run(fused, [x], [residual, weight])
    check(group.agreed(out), x, residual, weight)


@pytest.mark.parametrize(
    ("name", "value", "choices"),
    [
        ("STRATEGY", "oneshot", "auto, deterministic, one_shot"),
        ("DISABLE", "maybe", "1, true, on"),
        ("PDL", "2", "1, true, on"),
        ("TIMEOUT", "soon", "a positive number of seconds"),
        ("TIMEOUT", "0", "a positive number of seconds"),
    ],
)
def test_a_bad_variable_lists_the_choices(monkeypatch, name, value, choices):
    monkeypatch.setenv(f"JAX_CUSTOM_AR_{name}", value)
    with pytest.raises(ValueError, match=f"JAX_CUSTOM_AR_{name} is '{value}'.*{choices}"):
        car.connect_vmap(5) if name == "TIMEOUT" else lowered_for_cuda()
