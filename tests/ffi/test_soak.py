"""A few calls of the soak, and that it notices one wrong value."""

import jax.numpy as jnp
import pytest

from tests import soak
from tests.support import routes

TINY = {"programs": 2, "rounds": 1, "repeats": 1, "most_elements": 4096}


@pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
def test_a_short_soak_passes(ranks):
    assert soak.soak(routes.connect(ranks), 25, **TINY).startswith("25 calls of 10 kinds")


@pytest.mark.needs(kernels="emulated", ranks="vmap")
@pytest.mark.parametrize(
    "spoil", [jnp.negative, lambda value: value * jnp.nan], ids=["sign", "nan"]
)
def test_the_soak_notices_one_wrong_value(ranks, spoil):
    class Spoilt(routes.Route):
        def fused(self, x, **options):
            return super().fused(x.at[1, 5].set(spoil(x[1, 5])), **options)

    draw = soak.Draw(Spoilt("one_shot"), (2, 64), "bf16", "norm")
    assert routes.connect(ranks).run(lambda: draw.is_wrong(jnp.uint32(7), 0)).all()
