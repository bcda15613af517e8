"""A call with the matmuls on either side of it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._peers import _driver
from tests.support import contexts, oracle, routes
from tests.support.oracle import BF16, F16, F32, f64
from tests.support.unfused import normal
from tests.support.ways import AXIS

INSIDE = "matmuls and "


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_MATMULS", "on")


def arrays(world, rows, depth, hidden, columns, dtype=BF16, transposed=(False, False)):
    """A rank's own arrays, and those that the ranks share."""

    def weight(seed, k, n, flipped):
        drawn = (normal(seed, world, k, n) / k**0.5).astype(dtype)
        return np.ascontiguousarray(drawn.swapaxes(1, 2)) if flipped else drawn

    then = [weight(5 + i, hidden, n, transposed[1]) for i, n in enumerate(columns)]
    own = normal(0, world, rows, depth).astype(dtype), weight(1, depth, hidden, transposed[0]), then
    return own, (normal(2, rows, hidden).astype(dtype), normal(3, hidden).astype(dtype))


def layer(transposed=(False, False), **options):
    flags = dict(zip(("w_transposed", "then_transposed"), transposed, strict=True))

    def fn(a, w, then, residual, weight):
        return car.matmul_all_reduce_rms_norm(
            a, w, AXIS, then=then, residual=residual, weight=weight, **flags | options
        )

    return fn


def run(group, fn, own, common, inside=True):
    arguments = group.put(own, common)
    lowered = group.jit(fn).lower(*arguments)
    assert (INSIDE in lowered.as_text()) == (inside and group.way.kernels != "plain")
    with group.kernels_ran():
        return group.fetch(lowered.compile()(*arguments))


def matmul_and_error(a, w, dtype):
    """The exact result, and how far one rounding after sums in float32 can be from it."""
    exact = f64(a) @ f64(w)
    sums = 2.0**-20 * (np.abs(f64(a)) @ np.abs(f64(w)))
    return exact, sums + (np.abs(exact) + sums) * float(jnp.finfo(dtype).eps) / 2 + 2.0**-25


def assert_within(label, got, want, error):
    oracle.assert_between(label, f64(got), want - error, want + error)


def check(group, rows, depth, hidden, columns, dtype=BF16, transposed=(False, False), **options):
    own, (residual, weight) = arrays(group.world, rows, depth, hidden, columns, dtype, transposed)
    out, results = run(group, layer(transposed, **options), own, (residual, weight))
    out, (a, w, then) = group.agreed(out), own
    parts, errors = matmul_and_error(a, w.swapaxes(1, 2) if transposed[0] else w, dtype)
    total, half = parts.sum(0), float(jnp.finfo(dtype).eps) / 2
    error = errors.sum(0) + (np.abs(total) + errors.sum(0)) * half
    error += (np.abs(total + f64(residual)) + error) * half
    assert_within("residual", out.residual, total + f64(residual), error)
    oracle.check_norm(out.norm, out.residual, weight, dtype)
    for got, weights in zip(results, then, strict=True):
        weights = weights[list(group.local_ranks)]
        assert got.dtype == dtype
        weights = weights.swapaxes(1, 2) if transposed[1] else weights
        assert_within("matmul", got, *matmul_and_error(out.norm, weights, dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(
    ("rows", "depth", "hidden", "columns", "dtype", "transposed"),
    [
        (1, 64, 64, [8], BF16, (False, False)),
        (16, 1024, 128, [72, 64, 8, 136], BF16, (False, True)),  # the first is split in two
        (9, 192, 1088, [40], F16, (True, False)),  # and here the second
        (3, 4160, 64, [2056], BF16, (True, False)),  # in eight, then wide boxes
        (8, 64, 128, [2056, 24], F16, (False, True)),
        (2, 64, 64, [8520], BF16, (True, True)),  # wide boxes of a transposed weight
        (5, 1536, 2112, [], BF16, (False, False)),  # its stages are filled again
    ],
)
def test_matmuls_are_right_to_rounding(
    ranks, world, rows, depth, hidden, columns, dtype, transposed
):
    check(ranks(world), rows, depth, hidden, columns, dtype, transposed)


@routes.ON_GPU
@pytest.mark.exhaustive
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("strategy", ["one_shot", "two_shot"])
def test_at_a_models_size(ranks, strategy, transposed):
    check(ranks(4), 13, 1792, 4096, [1024, 1024, 1544], BF16, (transposed,) * 2, strategy=strategy)


@routes.ON_KERNELS
@pytest.mark.parametrize("world", [2])
def test_a_row_has_the_same_bits_in_every_batch_that_our_matmuls_take(ranks, world):
    (a, w, then), (residual, weight) = arrays(world, 16, 1024, 128, [72])
    results = [
        run(ranks(world), layer(), (a[:, rows], w, then), (residual[rows], weight))
        for rows in (slice(None), slice(11, 12))
    ]
    jax.tree.map(lambda all, one: oracle.assert_equal("row", one, all[:, 11:12]), *results)


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((17, 64, 64, [8]), BF16),
        ((2, 48, 64, [8]), BF16),
        ((2, 64, 64, [8] * 5), BF16),
        ((2, 64, 64, [8]), F32),
    ],
)
def test_other_sizes_take_xlas_matmuls(ranks, world, sizes, dtype):
    def apart(a, w, then, residual, weight):
        out = car.all_reduce_rms_norm(a @ w, AXIS, residual=residual, weight=weight)
        return out, [out.norm @ weight for weight in then]

    given = arrays(world, *sizes, dtype)
    got, want = (run(ranks(world), fn, *given, inside=False) for fn in (layer(), apart))
    jax.tree.map(lambda *pair: oracle.assert_equal("result", *pair), got, want)


@pytest.mark.parametrize("world", [2])
@pytest.mark.needs(collectives=True)
def test_gradients_are_those_of_the_steps(ranks, world):
    def apart(a, w, then, residual, weight):
        out = car.all_reduce_rms_norm(a @ w, AXIS, residual=residual, weight=weight)
        return out, [out.norm @ weight for weight in then]

    def gradient(fn):
        def loss(*args):
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(fn(*args)[1]))

        return jax.grad(loss, range(5))

    given = arrays(world, 4, 64, 64, [8, 16], F32)
    got, want = (ranks(world).run(gradient(fn), *given) for fn in (layer(), apart))
    assert max(jax.tree.leaves(jax.tree.map(oracle.relative_error, got, want))) < 1e-5


@pytest.mark.needs(ranks="vmap")
def test_without_an_exchange_and_under_a_batch(way):
    (a, w, (then,)), (residual, weight) = arrays(2, 4, 128, 64, [24])

    def fn(a):
        return car.matmul_rms_norm(a, w[0], then={"up": then[0]}, residual=residual, weight=weight)

    assert (INSIDE in jax.jit(fn).lower(a[0]).as_text()) == (way.kernels != "plain")
    for out, results in (
        jax.jit(fn)(a[1]),
        fn(a[1]),
        jax.tree.map(lambda x: x[1], jax.vmap(fn)(a)),
    ):
        assert oracle.relative_error(out.residual, f64(a[1]) @ f64(w[0]) + f64(residual)) < 2**-7
        assert_within("matmul", results["up"], *matmul_and_error(out.norm, then[0], BF16))
    out, nothing = car.matmul_rms_norm(a[0], w[0])
    assert nothing is None
    assert_within("matmul", out.residual, *matmul_and_error(a[0], w[0], BF16))


@pytest.mark.needs(ranks="vmap", world=2)
def test_weights_that_vmap_ranks_share_are_multiplied_once(ranks):
    (a, w, then), common = arrays(2, 4, 128, 64, [24])
    same = jax.tree.map(lambda x: np.stack([x[0]] * 2), (a, w, then))
    want = run(ranks(2), layer(), same, common)

    def fn(residual, a, w, then, weight):
        return layer()(a, w, then, residual, weight)

    shared = (a[0], w[0], [then[0][0]], common[1])
    got = run(ranks(2), fn, [np.stack([common[0]] * 2)], shared)
    jax.tree.map(lambda *pair: oracle.assert_equal("result", *pair), got, want)


def both_ways_to_overlap(a, w, then, residual, weight):
    out, results = layer()(a, w, then, residual, weight)
    pending, a = car.all_reduce_start(results[0], AXIS, before=a)
    return out, car.all_reduce_finish(pending, after=a)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flag", contexts.FLAGS)
@pytest.mark.parametrize("world", [2])
def test_under_each_of_jaxs_flags(ranks, world, flag):
    group = ranks(world)
    arguments = group.put(*arrays(world, 2, 64, 64, [8]))
    want = group.fetch(group.jit(both_ways_to_overlap)(*arguments))
    with contexts.flags([flag]):
        got = group.jit(lambda *args: both_ways_to_overlap(*args))(*arguments)
    jax.tree.map(lambda *pair: oracle.assert_equal("result", *pair), group.fetch(got), want)


@pytest.mark.needs(kernels="plain")
@pytest.mark.parametrize("world", [2])
def test_an_exported_program_has_only_whole_calls(ranks, world):
    group = ranks(world)
    export = jax.export.export(
        group.jit(both_ways_to_overlap), platforms=["cuda"], disabled_checks=car.EXPORT_CHECKS
    )
    text = export(*group.put(*arrays(world, 2, 64, 64, [8]))).mlir_module()
    assert text.count('exchange = "one_shot"') == text.count("exchange = ") == 2
    assert INSIDE not in text


@pytest.mark.needs(kernels="emulated", ranks="vmap")
@pytest.mark.parametrize(
    ("card", "rows", "columns", "inside"),
    [
        ("NVIDIA H100 80GB HBM3", 4, 8192, True),
        ("NVIDIA H200", 4, 8192, False),
        ("NVIDIA H200", 1, 8192, True),
        ("NVIDIA H200", 4, 1024, True),
    ],
)
def test_long_weights_are_ours_only_on_a_card_where_they_gain(
    monkeypatch, card, rows, columns, inside
):
    monkeypatch.delenv("JAX_CUSTOM_AR_MATMULS")
    describe = _driver.get().gpu
    monkeypatch.setattr(_driver.get(), "gpu", lambda d: dataclasses.replace(describe(d), name=card))
    shapes = (rows, 512), (512, 4096), (4096, columns), (rows, 4096)
    call = jax.jit(lambda a, w, then, r: car.matmul_rms_norm(a, w, then=then, residual=r))
    text = call.lower(*(jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)).as_text()
    assert (INSIDE in text) == inside


@pytest.mark.needs(kernels=("emulated", "cuda"), ranks="vmap")
@pytest.mark.parametrize("link", ["shared_gpu", "nvswitch"])
def test_by_default_the_matmuls_are_xlas_where_ranks_share_a_gpu(monkeypatch, link):
    monkeypatch.delenv("JAX_CUSTOM_AR_MATMULS")
    shapes = (4, 512), (512, 4096), (4096, 1024)
    arguments = [jax.ShapeDtypeStruct((2, *shape), BF16) for shape in shapes]
    call = lambda a, w, then: car.matmul_all_reduce_rms_norm(a, w, AXIS, then=then)  # noqa: E731
    with car.declare_topology(car.Topology(2, link)):
        text = jax.jit(jax.vmap(call, axis_name=AXIS)).lower(*arguments).as_text()
    assert (INSIDE in text) == (link == "nvswitch")


@pytest.mark.parametrize(
    ("setting", "rows", "columns", "reason"),
    [
        ("auto", 17, 1024, "there are 17 rows"),
        ("auto", 4, 64, "under 1 MiB"),
        ("auto", 4, 32768, "over 16384 columns"),
        ("auto", 4, 16384, "over 128 MiB"),
        ("auto", 9, 3592, "over 32 MiB"),
        ("auto", 9, 3584, "not one kernel of ours"),
        ("off", 4, 1024, "JAX_CUSTOM_AR_MATMULS is off"),
        ("auto", 4, 1024, "not one kernel of ours"),
    ],
)
def test_explain_says_who_runs_the_matmuls(monkeypatch, setting, rows, columns, reason):
    monkeypatch.setenv("JAX_CUSTOM_AR_MATMULS", setting)
    a, w, then = (
        jax.ShapeDtypeStruct(s, BF16) for s in ((rows, 512), (512, 4096), (4096, columns))
    )
    mesh = jax.sharding.Mesh(jax.devices()[:2], AXIS)
    plan = car.explain((a, w), mesh, AXIS, operation=car.matmul_all_reduce_rms_norm, then=then)
    assert not plan.matmuls_inside and reason in plan.matmuls_reason and reason in str(plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": np.ones((32, 64), BF16)}, r"w has shape \(32, 64\), but it multiplies rows of 64"),
        ({"w": np.ones((64, 64), F32)}, "w has dtype float32; use bfloat16"),
        (
            {"then": {"up": np.ones((8, 64), BF16)}},
            r"then\['up'\] has shape .* pass \[64, columns\]",
        ),
        ({"then": "up"}, "then is a str; pass an array"),
        ({"quant": car.FP8(1.0)}, "pass keep_norm=True"),
        ({"w_transposed": 1}, "w_transposed is 1; pass True or False"),
        ({"residual": np.ones((3, 64), BF16)}, "residual has shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    ones = np.ones((64, 64), BF16)
    with pytest.raises((ValueError, TypeError), match=message):
        car.matmul_rms_norm(ones[:2], **{"w": ones, "then": ones} | change)
