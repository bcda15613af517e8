"""The calls that run beside an exchange: cuBLAS's products, and norms inside larger arrays."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._call._call import Call
from jax_custom_ar._rules import _aside
from jax_custom_ar._rules._windows import Placing, Window
from tests.support import routes
from tests.support.oracle import BF16, F16, F32
from tests.support.unfused import normal

pytestmark = pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
ROWS, COLUMNS, DEPTH = 264, 520, 72


def whole_numbers(seed, *shape):
    """Small enough for every order of summation to give the same."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(F32)


def product(left, right, dtype, windows=(), **changes):
    numbers = {"rows": ROWS, "columns": COLUMNS, "depth": DEPTH, "spare": 16}
    numbers |= {"left_transposed": 0, "right_transposed": 0} | changes
    like = jax.core.ShapedArray((ROWS, COLUMNS), dtype)
    return jax.jit(
        lambda *sides: _aside.multiply(numbers, dict(windows), like, *sides, _aside.first_ticket())[
            0
        ]
    )(left, right)


@pytest.mark.parametrize(("dtype", "out"), [(BF16, BF16), (F16, F16), (BF16, F32)])
def test_a_product_takes_its_sides_either_way_round(dtype, out):
    left, right = whole_numbers(0, ROWS, DEPTH), whole_numbers(1, DEPTH, COLUMNS)
    for one, other in itertools.product((0, 1), repeat=2):
        sides = (left.T if one else left).astype(dtype), (right.T if other else right).astype(dtype)
        got = product(*sides, out, left_transposed=one, right_transposed=other)
        np.testing.assert_array_equal(np.asarray(got, F32), left @ right)


def test_a_product_reads_a_window():
    left, right = whole_numbers(0, 3, ROWS, DEPTH), whole_numbers(1, DEPTH, COLUMNS)
    window = {0: Window(2 * ROWS * DEPTH, ROWS * DEPTH)}
    got = product(left.astype(BF16), right.astype(BF16), F32, window, spare=0)
    np.testing.assert_array_equal(got, left[2] @ right)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"windows": {0: Window(8, ROWS * DEPTH)}}, "a window's length is"),
        ({"windows": {7: Window(0, 8)}}, "a window's place is 7"),
        ({"depth": DEPTH + 1}, "do not have the sizes that it names"),
        ({"dtype": F16}, "takes one dtype of 16 bits"),
    ],
)
def test_a_product_that_does_not_fit_its_buffers_is_refused(changes, message):
    sides = jnp.ones((ROWS, DEPTH), BF16), jnp.ones((DEPTH, COLUMNS), BF16)
    with pytest.raises(routes.CALL_FAILED, match=message):
        product(*sides, **{"dtype": BF16} | changes).block_until_ready()


@pytest.mark.sanitize
def test_norms_of_parts_fill_the_arrays_of_the_whole_norm():
    x, residual = (normal(seed, 8, 264, dtype=BF16) for seed in (0, 1))

    def in_parts(x, residual):
        wholes, ticket = [], _aside.first_ticket()
        for first, end in (6, 8), (0, 2), (2, 6):
            part, window = x[first:end], Window(first * 264, (end - first) * 264)
            call, operands = Call.read(part, None, {"residual": part})
            results = dict.fromkeys(call.results, window)
            placing = Placing({"residual": window}, results, rests=call.results[: len(wholes)])
            given = call, operands, [jax.typeof(x)] * len(results), placing
            *wholes, ticket = _aside.locally(*given, part, residual, *wholes, ticket)
        return dict(zip(call.results, wholes, strict=True))

    got, want = jax.jit(in_parts)(x, residual), car.rms_norm(x, residual=residual)
    np.testing.assert_array_equal(got["norm"], want.norm)
    np.testing.assert_array_equal(got["residual"], want.residual)
