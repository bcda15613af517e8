"""A call that is started, and finished after other work. Small ones run aside only when forced."""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from jax_custom_ar._base import _config, _native
from jax_custom_ar._planner import _long_messages
from jax_custom_ar._rules import _aside
from tests.support import oracle, routes
from tests.support.oracle import BF16, F16, F32
from tests.support.unfused import mesh_of, normal
from tests.support.ways import AXIS


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_OVERLAP", "1")


def ran_aside(group, calls):
    """Ranks under `vmap` have no link to hide."""
    separate = group.way.kernels != "plain" and group.way.ranks != "vmap"
    return routes.ran_aside(group.connection, calls * separate)


def start(x, **options):
    return car.all_reduce_start(x, AXIS, **{"strategy": "one_shot"} | options)


def once_there(earlier, value):
    """`value`, after `earlier`. On a CPU, XLA drops barriers and overlaps independent calls."""
    return jnp.where(jax.tree.leaves(earlier)[0].ravel()[0] == 60000, 0, value)


def once_started(pending, value):
    """The same for a start, whose ticket may hold anything. No square is 2 modulo 4."""
    return jnp.where(pending._ticket**2 % 4 == 2, 0, value)


def assert_same(got, want):
    jax.tree.map(lambda *pair: oracle.assert_equal("result", *pair), got, want)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("world", "shape", "dtype", "options"),
    [
        (2, (1, 4096), BF16, {}),
        (4, (2, 3, 1024), F16, {"quant": car.DynamicFP8(128), "keep_norm": True}),
        (3, (5, 1001), F32, {"subtract_mean": True}),
        (2, (40, 264), BF16, {"norm_dtype": F32}),
    ],
)
def test_a_finish_gives_the_bits_of_the_whole_call(ranks, world, shape, dtype, options):
    def fn(x, residual, weight):
        epilogue = options | {"residual": residual, "weight": weight}
        pending, own = start(x, before=x)
        between = car.all_reduce(own * 2, AXIS, strategy="two_shot")
        out = car.all_reduce_rms_norm_finish(pending, after=between, **epilogue)
        pending, _ = start(x + out.residual.astype(dtype))
        total = car.all_reduce_finish(pending)
        whole = car.all_reduce_rms_norm(
            once_there(between, x), AXIS, strategy="one_shot", **epilogue
        )
        again = car.all_reduce(x + whole.residual.astype(dtype), AXIS, strategy="one_shot")
        return (out, total), (whole, again), between

    x, group = normal(0, world, *shape).astype(dtype), ranks(world)
    common = normal(1, *shape).astype(dtype), normal(2, shape[-1]).astype(dtype)
    with ran_aside(group, 2), group.kernels_ran():
        got, want, between = group.agreed(group.run(fn, [x], common))
    assert_same(got, want)
    oracle.assert_equal("between", between, oracle.ordered_sum(x * 2).astype(dtype))


CALLS = {
    "norm": lambda x, r, **how: car.all_reduce_rms_norm(
        x, AXIS, weight=jnp.arange(256, dtype=x.dtype), quant=car.DynamicFP8(), **how
    ),
    "scatter": lambda x, r, **how: car.reduce_scatter(x.reshape(2, 4, -1), AXIS, **how),
    "scatter_norm": lambda x, r, **how: car.reduce_scatter_rms_norm(x, AXIS, residual=r, **how),
    "gather": lambda x, r, **how: car.all_gather(r, AXIS, **how),
    "norm_gather": lambda x, r, **how: car.rms_norm_all_gather(x[:4], AXIS, residual=r, **how),
    "row_program": lambda x, r, **how: car.all_reduce(
        x, AXIS, then=lambda y: (y * y, y.max(-1, keepdims=True)), **how
    ),
}


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(
    ("name", "pipelined"), [*((name, True) for name in CALLS), ("scatter_norm", False)]
)
def test_any_collective_starts_with_its_epilogue(ranks, world, name, pipelined, monkeypatch):
    monkeypatch.setattr(_long_messages, "needs_a_pipeline", lambda *_: pipelined)

    def fn(x, r):
        pending, own = car.start(CALLS[name], x, r, before=x, strategy="two_shot")
        whole = CALLS[name](own, r, strategy="two_shot")
        return car.finish(pending, after=jax.tree.leaves(whole)), whole

    group, given = ranks(world), [normal(i, world, 8 // (i + 1), 256).astype(BF16) for i in (0, 1)]
    with ran_aside(group, 1), group.kernels_ran():
        assert_same(*group.run(fn, given))


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, lambda f: jax.grad(lambda *a: f(*a)[1].sum(), 1)],
    ids=["plain", "grad"],
)
def test_matmuls_beside_a_start_leave_it_room(ranks, world, transform):
    def work(h, weights):
        return {"out": (h @ weights[0].T) @ weights[1]}

    def fn(x, h, weights):
        pending, _ = start(x)
        out = pending.beside(work, h, weights)["out"]
        return car.finish(pending), out

    def in_turn(x, h, weights):
        return car.all_reduce(x, AXIS, strategy="one_shot"), work(h, weights)["out"]

    group, numbers = ranks(world), lambda *shape: np.sign(normal(len(shape), *shape)).astype(BF16)
    given = [numbers(world, 4, 64), numbers(world, 2, 3, 16)], [[numbers(8, 16), numbers(8, 24)]]
    assert_same(*(group.run(transform(own), *given) for own in (fn, in_turn)))
    text = group.jit(fn).lower(*group.put(*given)).as_text()
    assert text.count(_native.PRODUCT_TARGET) == 2 * text.count(_native.START_TARGET)


@pytest.mark.parametrize("world", [2])
def test_in_a_loop_with_a_rank_that_lags(ranks, world):
    def fn(x):
        def step(i, x):
            pending, own = start(x, before=x)
            slow = lax.fori_loop(0, 20 * (lax.axis_index(AXIS) == i % 2), lambda _, v: v[::-1], own)
            return car.all_reduce_finish(pending, after=slow) % 64 + own * 0 + lax.axis_index(AXIS)

        return lax.fori_loop(0, 9, step, x)

    x = want = np.arange(world * 2 * 512, dtype=F32).reshape(world, 2, 512) % 7
    for _ in range(9):
        want = want.sum(0) % 64 + np.arange(world)[:, None, None]
    with ran_aside(group := ranks(world), 9):
        np.testing.assert_array_equal(group.run(fn, [x]), want[list(group.local_ranks)])


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(
    "graphs", [routes.RECORD_EVERYTHING, {"xla_gpu_enable_command_buffer": ""}]
)
def test_several_are_under_way_at_once_and_finish_in_any_order(ranks, world, graphs):
    def fn(x):
        pendings = []
        for _ in range(3):
            pending, x = start(x, before=x)
            x = once_started(pending, x + 1)
            pendings.append(pending)
        sums = [x]
        for index in (1, 2, 0):
            sums.append(car.finish(pendings[index], after=sums[-1]))
        return sums[1:]

    group, x = ranks(world), np.arange(world * 2 * 512, dtype=F32).reshape(world, 2, 512)
    run = group.compile(fn, compiler_options=graphs if group.way.kernels == "cuda" else {})
    with ran_aside(group, 9):
        for sign in (1, -1, 1):
            want = [sign * x.sum(0) + world * index for index in (1, 2, 0)]
            np.testing.assert_array_equal(group.agreed(run([sign * x])), want)


@pytest.mark.needs(kernels="cuda", ranks=("devices", "processes"))
@pytest.mark.parametrize("world", [2])
def test_a_start_waits_by_itself_if_its_finish_gets_other_buffers(ranks, world, monkeypatch):
    """As if XLA had put a copy between them."""
    usual = _aside.join
    monkeypatch.setattr(_aside, "join", lambda s, p, y, *rest: usual(s, p, y[::-1], *rest))
    group, x = ranks(world), normal(0, world, 4096, 512)
    (workspace,) = group.connection._workspaces
    before = workspace.native.overlapped_calls
    got = group.run(lambda x: car.finish(start(x)[0]), [x])
    assert workspace.native.overlapped_calls == before
    oracle.assert_equal("sum", group.agreed(got), oracle.ordered_sum(x)[::-1])


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(
    ("shape", "strategy", "setting", "calls"),
    [
        ((64, 512), "two_shot", "1", 1),
        ((), "one_shot", "1", 1),
        pytest.param((2, 512), "xla", "1", 0, marks=pytest.mark.needs(collectives=True)),
        ((2, 512), "one_shot", "auto", 0),
        ((2, 512), "one_shot", "0", 0),
    ],
)
def test_what_does_not_run_aside_runs_in_turn(
    ranks, world, shape, strategy, setting, calls, monkeypatch
):
    monkeypatch.setenv("JAX_CUSTOM_AR_OVERLAP", setting)
    group, x = ranks(world), normal(0, world, *shape).astype(BF16)
    with ran_aside(group, calls):
        got = group.run(lambda x: car.finish(start(x, strategy=strategy)[0]), [x])
    oracle.assert_equal("sum", group.agreed(got), oracle.ordered_sum(x).astype(BF16))


@routes.SEPARATE_RANKS
@pytest.mark.parametrize("world", [2])
def test_a_start_that_was_planned_for_a_larger_workspace_runs_in_turn(ranks, world):
    group, x = ranks(world, workspace_bytes=2 << 20), normal(0, world, 2, 16384).astype(BF16)
    arguments = group.put([x])

    def fn(x):
        return car.finish(car.start(car.all_reduce_rms_norm, x, AXIS, strategy="one_shot")[0])

    with car.declare_topology(car.Topology(world, "nvswitch")):
        lowered = group.jit(fn).lower(*arguments)
    assert _native.START_TARGET in lowered.as_text()
    with ran_aside(group, 0):
        got = group.fetch(lowered.compile()(*arguments))
    oracle.assert_equal("sum", group.agreed(got).residual, oracle.ordered_sum(x).astype(BF16))


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1)),
        lambda f: jax.grad(lambda *a: jnp.sin(jax.checkpoint(f)(*a)).sum(), 1),
        lambda f: lambda x, r: jax.vmap(f, (0, None))(jnp.stack([x, 2 * x]), r),
        lambda f: lambda x, r: jax.vmap(f, (None, 0))(x, jnp.stack([r, 2 * r])),
    ],
    ids=["grad", "checkpoint", "batch of x", "batch of residuals"],
)
def test_transformations_see_an_ordinary_call(ranks, world, transform):
    def pair(x, r):
        pending, own = start(x, before=x)
        return car.all_reduce_rms_norm_finish(pending, after=jnp.cos(own), residual=r).norm

    def whole(x, r):
        return car.all_reduce_rms_norm(x, AXIS, residual=r, strategy="one_shot").norm

    group, given = ranks(world), ([normal(0, world, 2, 64)], [normal(1, 2, 64)])
    got, want = (group.run(transform(fn), *given) for fn in (pair, whole))
    assert max(jax.tree.leaves(jax.tree.map(oracle.relative_error, got, want))) < 1e-6


# On a CPU, XLA drops barriers before it schedules.
@pytest.mark.needs(kernels="cuda", ranks=("devices", "processes"))
@pytest.mark.parametrize("world", [2])
def test_the_work_runs_between_the_start_and_the_finish(ranks, world):
    def fn(x, h):
        pending, h = start(x, before=h)
        h = car.rms_norm(h).norm
        return car.all_reduce_finish(pending, after=h), h

    group = ranks(world)
    arguments = group.put([normal(0, world, 2, 64)], [normal(1, 2, 64)])
    text = group.jit(fn).lower(*arguments).compile().as_text()
    marks = f'"{_native.START_TARGET}"', ") by none", f'"{_native.FINISH_TARGET}"'
    assert sorted(marks, key=text.index) == [*marks]


@routes.SEPARATE_RANKS
@pytest.mark.parametrize("world", [2])
def test_a_rank_that_never_starts_fails_both_channels(ranks, world):
    def fn(x):
        def both():
            one, own = start(x, before=x)
            two, _ = start(once_started(one, own))
            return car.finish(two) + car.finish(one) + 0 * x

        total = lax.cond(lax.axis_index(AXIS) == 0, both, lambda: x)
        return total, car.all_reduce(once_there(total, x), AXIS, strategy="one_shot")

    group = ranks(world, timeout=0.5)
    with pytest.raises(car.CollectiveError, match=r"rank \d did not start call"):
        with contextlib.suppress(*routes.CALL_FAILED):  # A later launch may see the failure.
            aside, in_turn = group.run(fn, [np.ones((world, 2, 64), F32)])
            assert 0 not in group.local_ranks or np.isnan([aside[0], in_turn[0]]).all()
        group.connection.check()


@routes.SEPARATE_RANKS
@pytest.mark.parametrize("world", [2])
def test_ranks_that_start_different_calls_are_told(ranks, world):
    def fn(x):
        def total(rows):
            return car.finish(start(x[:rows])[0])[:1] + 0 * x[:1]

        return lax.cond(lax.axis_index(AXIS) == 0, lambda: total(1), lambda: total(2))

    group = ranks(world)
    assert np.isnan(group.run(fn, [np.ones((world, 2, 64), F32)])).all()
    with pytest.raises(car.CollectiveError, match="ranks disagree"):
        group.connection.check()


def twice(x):
    pending, _ = start(x)
    return car.all_reduce_finish(pending) + car.all_reduce_finish(pending)


def elsewhere(x):
    pending, _ = start(x)
    return lax.cond(True, lambda: car.all_reduce_finish(pending), lambda: car.all_reduce(x, AXIS))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (twice, "is finished already"),
        (elsewhere, "finish it where it was started"),
        (lambda x: start(x, before=x)[1], r"test_start_and_finish.py:\d+.* is never finished"),
        (lambda x: car.all_reduce_finish(start(x)), "pending is a tuple"),
        (lambda x: jax.jit(start)(x), "Pending"),
        (lambda x: start(x, strategy="ring"), "strategy is 'ring'"),
        (lambda x: car.start(x, AXIS), "call is a .*; pass a collective"),
    ],
)
def test_misuse_is_refused_before_anything_runs(ranks, fn, message):
    group = ranks(2)
    with pytest.raises((ValueError, TypeError), match=message):
        group.jit(fn).lower(*group.put([np.ones((2, 2, 64), F32)]))


def test_outside_jit():
    def fn(x):
        return car.all_reduce_finish(start(x)[0])

    np.testing.assert_array_equal(jax.vmap(fn, axis_name=AXIS)(np.ones((3, 8), F32)), 3)
    x = np.ones((2, 8), F32)
    mapped = jax.shard_map(fn, mesh=mesh_of(2), in_specs=jax.P(AXIS), out_specs=jax.P())
    np.testing.assert_array_equal(mapped(x), 2)


def test_a_command_sets_the_overlap_without_touching_the_environment():
    """A program that still runs reads the environment whenever it starts a compiler."""
    before = dict(os.environ)
    with _config.overridden(OVERLAP="0"):
        assert _config.overlap() == "off" and dict(os.environ) == before
    assert _config.overlap() == "on"
