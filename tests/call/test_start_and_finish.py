"""A sum that is sent by one call and taken by another."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from jax_custom_ar._api import _start_and_finish
from tests.support import oracle, routes
from tests.support.oracle import BF16, F16, F32
from tests.support.unfused import normal
from tests.support.ways import AXIS


@contextlib.contextmanager
def sent_ahead(group, messages):
    """Asserts that each rank found so many messages under way."""

    def count():
        group.connection.check()
        workspaces = group.connection._workspaces
        return np.array([n for w in workspaces for n in w.each_rank(w.native.pairs).values()])

    before = count()
    with group.kernels_ran():
        yield
    assert group.way.kernels == "plain" or {*(count() - before)} == {messages}


def start(x, **options):
    return car.all_reduce_start(x, AXIS, **{"strategy": "one_shot"} | options)


def once_there(earlier, value):
    """`value`, after `earlier`. On a CPU, XLA drops barriers and overlaps independent calls."""
    return jnp.where(earlier.ravel()[0] == 60000, 0, value)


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
    with sent_ahead(group, 2):
        got, want, between = group.agreed(group.run(fn, [x], common))
    assert_same(got, want)
    oracle.assert_equal("between", between, oracle.ordered_sum(x * 2).astype(dtype))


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
    with sent_ahead(group := ranks(world), 9):
        np.testing.assert_array_equal(group.run(fn, [x]), want[list(group.local_ranks)])


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("first", [0, 1])
def test_pairs_that_xla_interleaves_are_still_right(ranks, world, first):
    def fn(x):
        one, own = start(x, before=x)
        _start_and_finish._unfinished.clear()  # as if each were in a jitted function of its own
        two, _ = start(once_there(one._ticket, own + 1))
        earlier, later = (one, two)[:: -1 if first else 1]
        earlier._ticket = once_there(two._ticket, earlier._ticket)
        early = car.all_reduce_finish(earlier)
        later._ticket = once_there(early, later._ticket)
        return early, car.all_reduce_finish(later)

    x = np.arange(world * 2 * 512, dtype=F32).reshape(world, 2, 512)
    with sent_ahead(group := ranks(world), 1):
        early, late = group.agreed(group.run(fn, [x]))
    np.testing.assert_array_equal(early, x.sum(0) + world * first)
    np.testing.assert_array_equal(late, x.sum(0) + world * (1 - first))


@pytest.mark.parametrize("world", [2])
def test_a_finish_that_nothing_reads_still_frees_the_channel(ranks, world):
    def fn(x):
        pending, own = start(x, before=x)
        car.all_reduce_finish(pending)
        return own + 1

    group, x = ranks(world), normal(0, world, 2, 64)
    with sent_ahead(group, 2):
        for _ in range(2):
            np.testing.assert_array_equal(group.run(fn, [x]), x[list(group.local_ranks)] + 1)


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize(
    ("shape", "strategy", "messages"),
    [
        ((20, 512), "one_shot", 1),
        ((21, 512), "one_shot", 0),
        ((2, 64), "two_shot", 0),
        ((), "auto", 0),
    ],
)
def test_what_the_channel_cannot_take_is_sent_by_the_finish(
    ranks, world, shape, strategy, messages
):
    group, x = ranks(world, workspace_bytes=2 << 20), normal(0, world, *shape).astype(BF16)
    with sent_ahead(group, messages):
        got = group.run(lambda x: car.all_reduce_finish(start(x, strategy=strategy)[0]), [x])
    oracle.assert_equal("sum", group.agreed(got), oracle.ordered_sum(x).astype(BF16))


@routes.ON_KERNELS
@pytest.mark.parametrize("world", [2])
def test_a_start_that_was_planned_for_a_larger_workspace_sends_nothing(ranks, world):
    group, x = ranks(world, workspace_bytes=2 << 20), normal(0, world, 21, 512).astype(BF16)
    arguments = group.put([x])
    with car.declare_topology(car.Topology(world, "nvswitch")):
        lowered = group.jit(lambda x: car.all_reduce_finish(start(x)[0])).lower(*arguments)
    assert 'exchange = "start"' in lowered.as_text()
    with sent_ahead(group, 0):
        got = group.fetch(lowered.compile()(*arguments))
    oracle.assert_equal("sum", group.agreed(got), oracle.ordered_sum(x).astype(BF16))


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
    with sent_ahead(group, 1):  # and the channel is free
        group.run(pair, *given)


@routes.ON_GPU  # On a CPU, XLA drops barriers before it schedules.
@pytest.mark.parametrize("world", [2])
def test_the_work_runs_between_the_send_and_the_wait(ranks, world):
    def fn(x, h):
        pending, h = start(x, before=h)
        h = car.rms_norm(h).norm
        return car.all_reduce_finish(pending, after=h), h

    group = ranks(world)
    arguments = group.put([normal(0, world, 2, 64)], [normal(1, 2, 64)])
    text = group.jit(fn).lower(*arguments).compile().as_text()
    assert text.index(") by start") < text.index(") by none") < text.index(") by finish")


@routes.SEPARATE_RANKS
@pytest.mark.parametrize("world", [2])
def test_a_rank_that_never_starts_fails_both_channels(ranks, world):
    def fn(x):
        total = lax.cond(
            lax.axis_index(AXIS) == 0,
            lambda: car.all_reduce_finish(start(x)[0]) + 0 * x,
            lambda: x,
        )
        return total

    group = ranks(world, timeout=0.5)
    got = group.run(fn, [np.ones((world, 2, 64), F32)])
    if 0 in group.local_ranks:
        assert np.isnan(got[0]).all()
        with pytest.raises(car.CollectiveError, match=r"rank 1 did not start call .* by start"):
            group.connection.check()


def twice(x):
    pending, _ = start(x)
    return car.all_reduce_finish(pending) + car.all_reduce_finish(pending)


def two_at_once(x):
    return [car.all_reduce_finish(pending) for pending, _ in [start(x), start(x)]]


def elsewhere(x):
    pending, _ = start(x)
    return lax.cond(True, lambda: car.all_reduce_finish(pending), lambda: car.all_reduce(x, AXIS))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (twice, "is finished already"),
        (two_at_once, "one message under way at a time"),
        (elsewhere, "finish it where it was started"),
        (lambda x: start(x, before=x)[1], r"test_start_and_finish.py:\d+.* is never finished"),
        (lambda x: car.all_reduce_finish(start(x)), "pending is a tuple"),
        (lambda x: jax.jit(start)(x), "Pending"),
        (lambda x: start(x.astype(int)), "x has dtype int32"),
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
