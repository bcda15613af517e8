"""Calls on several arrays: a pytree's sums, and norms over sharded columns."""

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from tests.support import oracle
from tests.support.cases import DTYPES
from tests.support.oracle import BF16, F16, F32
from tests.support.unfused import normal, on_mesh
from tests.support.ways import AXIS

SHAPES = [(), (1,), (7,), (3, 5), (1024,), (4097,), (2, 8192), (33, 100)]


def launches(group, fn, *arguments):
    """The results of `fn`, and how many exchange kernels it ran. With plain kernels, None."""
    before = group.connection.epochs()
    with group.kernels_ran():
        results = group.run(fn, arguments)
    after = group.connection.epochs()
    return results, max((after[rank] - before[rank] for rank in after), default=None)


def check_sums(group, tree, strategy, kernels):
    totals, ran = launches(group, lambda tree: car.all_reduce(tree, AXIS, strategy=strategy), tree)
    assert ran in (kernels, None)
    for total, x in zip(group.agreed(totals), tree, strict=True):
        oracle.assert_equal("sum", total, oracle.ordered_sum(x).astype(x.dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("strategy", "world"), [("one_shot", 2), ("two_shot", 3)])
def test_leaves_of_any_shape_are_one_launch(ranks, world, strategy, dtype):
    tree = [normal(i, world, *shape).astype(DTYPES[dtype]) for i, shape in enumerate(SHAPES)]
    check_sums(ranks(world), tree, strategy, 1)


@pytest.mark.parametrize(("strategy", "world"), [("deterministic", 2), ("two_shot", 4)])
def test_each_dtype_and_each_96_leaves_take_a_launch(ranks, world, strategy):
    tree = [normal(i, world, 1 + 13 * i).astype(BF16 if i % 40 else F32) for i in range(105)]
    check_sums(ranks(world), tree, strategy, 3)


@pytest.mark.parametrize(("strategy", "world"), [("one_shot", 2), ("two_shot", 2)])
def test_leaves_in_pieces(ranks, world, strategy):
    tree = [normal(i, world, 50_001 + i) for i in range(3)]
    check_sums(ranks(world, workspace_bytes=4 << 20, multiprocessors=2), tree, strategy, 2)


@pytest.mark.parametrize("world", [2])
def test_leaves_that_are_cut_into_more_rows_than_are_listed(ranks, world):
    tree = [normal(i, world, 60_000 if i % 16 == 3 else 1 + i) for i in range(96)]
    check_sums(ranks(world), tree, "two_shot", 1)


@pytest.mark.parametrize("world", [2])
def test_large_and_empty_leaves_and_other_exchanges_go_alone(ranks, world):
    small = [normal(i, world, 9) for i in range(2)]
    check_sums(
        ranks(world), [*small, normal(2, world, 0), normal(3, world, 262_145)], "two_shot", 2
    )
    check_sums(ranks(world), small, "one_shot_pull", 2)


@pytest.mark.needs(kernels="cuda")
def test_leaves_are_not_copied(ranks):
    group = ranks(4)
    arguments = group.put([[normal(i, 4, 64 + i) for i in range(8)]])
    compiled = group.jit(lambda tree: car.all_reduce(tree, AXIS)).lower(*arguments).compile()
    text = compiled.as_text()
    assert text.count('custom_call_target="jax_custom_ar"') == 1
    assert " fusion(" not in text and " copy(" not in text


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("world", "dtype", "rows", "widths", "weights", "options"),
    [
        (4, BF16, (1,), (1536, 256), (BF16, BF16), {}),
        (2, BF16, (2, 37), (1024, 8), (F32, BF16), {"round_before_weight": True}),
        (3, F16, (5,), (1027, 3, 2048), (F16, None, F16), {"weight_offset": 1.0, "eps": 0.25}),
        (2, F32, (), (515,), (None,), {}),
        (8, F32, (3,), (64, 64), (F32, F32), {}),
        (1, BF16, (3,), (64, 32), (BF16, F32), {}),
    ],
)
def test_a_norm_over_sharded_columns(ranks, world, dtype, rows, widths, weights, options):
    group = ranks(world, multiprocessors=2)
    x = [(normal(h, world, *rows, h) * (1 + i)).astype(dtype) for i, h in enumerate(widths)]
    gains = [
        kind and normal(h + 1, world, h).astype(kind)
        for h, kind in zip(widths, weights, strict=True)
    ]

    def fn(x, gains):
        return car.sharded_rms_norm(x, AXIS, weight=gains, **options)

    norms, ran = launches(group, fn, x, gains)
    assert ran in (1, None) or world == 1
    for y, v, gain in zip(norms, x, gains, strict=True):
        whole = None if gain is None else np.concatenate(gain)
        ends = oracle.norm_bounds(np.concatenate(v, -1), whole, dtype, **options)
        assert y.dtype == dtype
        own = (np.stack(np.split(end, world, -1))[group.local_ranks] for end in ends)
        oracle.assert_between("norm", y, *own)


@pytest.mark.parametrize("world", [2])
def test_a_sharded_norms_rows_do_not_depend_on_their_company(ranks, world):
    group, q, k = ranks(world), normal(0, world, 70, 520), normal(1, world, 70, 64)
    q[1, 5, 0] = np.nan

    def fn(q, k):
        return car.sharded_rms_norm((k, q), AXIS)[1], car.sharded_rms_norm(q[69:], AXIS)

    with group.kernels_ran(2):
        together, alone = group.run(fn, [q, k])
    oracle.assert_equal("norm", alone, together[:, 69:])
    assert (np.isnan(together).all(-1) == np.isnan(together).any(-1)).all()
    assert np.isnan(together).all(-1).nonzero()[1].tolist() == [5] * len(together)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x: ((x, x[:1]), {}), ValueError, "one dtype, and as many rows"),
        (lambda x: ((x, x.astype(BF16)), {}), ValueError, "one dtype, and as many rows"),
        (lambda x: ((x, x), {"weight": x[0]}), ValueError, "the structure of x"),
        (lambda x: (x, {"weight": x[0, :4]}), ValueError, "weight has shape"),
        (lambda x: (x, {"weight_offset": 1.0}), ValueError, "no weight to add it to"),
        (lambda x: (x, {"eps": x[0, 0]}), TypeError, "eps is an array"),
        (lambda x: ([x] * 97, {}), ValueError, "x has 97 arrays"),
        (lambda x: (x.astype(np.int32), {}), TypeError, "x has dtype int32"),
    ],
)
def test_bad_arguments(arguments, error, message):
    def call(x):
        tree, options = arguments(x)
        return car.sharded_rms_norm(tree, AXIS, **options)

    with pytest.raises(error, match=message):
        jax.eval_shape(on_mesh(call), normal(0, 4, 6, 8))
