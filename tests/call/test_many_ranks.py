"""Groups of more ranks than a warp has lanes, up to a rack's 72, all in one launch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._peers import _driver
from tests import emulator
from tests.support import cases, routes
from tests.support.cases import Case
from tests.support.ways import AXIS

pytestmark = pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap", world=1)


@pytest.fixture
def rack(way, monkeypatch):
    """The emulated GPU has too few multiprocessors otherwise."""
    if way.kernels != "emulated":
        yield
        return
    monkeypatch.setattr(_driver.get(), "multiprocessors", 72)
    emulator.set_multiprocessors(72)
    yield
    emulator.set_multiprocessors(type(_driver.get()).multiprocessors)


def over_ranks(function):
    return jax.jit(jax.vmap(function, axis_name=AXIS))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        Case("one_shot", 17, shape=(2, 256)),
        Case("one_shot", 33, shape=(2, 64), quant="fp8"),
        *(Case(via, 72, shape=(2, 64)) for via in cases.EXCHANGES if "islands" not in via),
        Case("two_shot", 72, shape=(75, 8), norm=False),
        Case("two_shot", 36, shape=(3, 64), shard_residual=True, quant="row"),
    ],
    ids=str,
)
def test_every_exchange(rack, ranks, case):
    cases.check(case, ranks)


@pytest.mark.needs(kernels="cuda")
@pytest.mark.parametrize("via", ["auto", "one_shot", "two_shot"])
def test_a_models_rows_fit_the_default_workspace(ranks, via):
    cases.check(Case(via, 72, shape=(8, 8192)), ranks)


def test_a_sharded_norm_hears_from_every_rank(rack):
    x = np.random.default_rng(0).normal(size=(72, 2, 8)).astype(np.float32)
    x *= np.arange(1, 73, dtype=np.float32)[:, None, None]
    with car.connect_vmap(72) as connection:
        before = connection.epochs()
        got = over_ranks(lambda x: car.sharded_rms_norm(x, AXIS, eps=0.0))(x).block_until_ready()
        assert connection.epochs()[0] == before[0] + 1
    wanted = x / np.sqrt(np.mean(np.square(x, dtype=np.float64), (0, 2), keepdims=True))
    np.testing.assert_allclose(got, wanted, rtol=2e-6)


@pytest.mark.needs(kernels="emulated")
def test_ranks_that_cannot_all_be_resident_fall_back():
    with pytest.warns(car.FallbackWarning, match="40 ranks do not fit on 32 multiprocessors"):
        connection = car.connect_vmap(40)
    with connection:
        got = over_ranks(lambda x: car.all_reduce(x, AXIS))(jnp.ones((40, 8)))
    np.testing.assert_array_equal(got, 40)
