"""A test's result does not depend on which tests its process ran before."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_custom_ar as car
from tests.support import cases
from tests.support.ways import AXIS, Ranks

WORLD = 2
summed = jax.jit(jax.vmap(lambda x: car.all_reduce(x, AXIS), axis_name=AXIS))


def exchange():
    x = jnp.ones((WORLD, 4, 1024))
    assert (summed(x) == WORLD).all()
    text = summed.lower(x).as_text()
    return re.search(r'exchange = "(\w+)"', text)[1]


@pytest.fixture(scope="module")
def _earlier_test_with_a_table(way):
    tuning = cases.favouring(["two_shot"], WORLD, "nvswitch")
    Ranks(way, WORLD, topology=car.Topology(WORLD, "nvswitch", tuning=tuning))
    assert exchange() == "two_shot"


@pytest.mark.needs(kernels="emulated", ranks="vmap")
@pytest.mark.usefixtures("_earlier_test_with_a_table")
def test_an_implicit_connection_has_no_options_of_an_earlier_test():
    assert exchange() == "one_shot"
