"""A few calls of the soak, and that it notices one wrong value."""

import jax.numpy as jnp
import pytest

import jax_custom_ar as car
from tests import soak
from tests.support import routes

TINY = {"programs": 2, "rounds": 1, "repeats": 1, "most_elements": 4096}


@pytest.mark.needs(kernels=routes.KERNELS, ranks="vmap")
def test_a_short_soak_passes(ranks, monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_MATMULS", "on")
    assert soak.soak(routes.connect(ranks), 40, **TINY).startswith("40 calls of 16 kinds")


@pytest.mark.needs(kernels="emulated", ranks="vmap")
@pytest.mark.parametrize(
    "spoil", [jnp.negative, lambda value: value * jnp.nan], ids=["sign", "nan"]
)
def test_the_soak_notices_one_wrong_value(ranks, spoil, monkeypatch):
    def spoilt(x, *arguments, fused=car.all_reduce_rms_norm, **options):
        return fused(x.at[1, 5].set(spoil(x[1, 5])), *arguments, **options)

    monkeypatch.setattr(car, "all_reduce_rms_norm", spoilt)
    draw = soak.Draw("one_shot", False, (2, 64), "bfloat16", "norm")
    assert routes.connect(ranks).run(lambda: draw.is_wrong(jnp.uint32(7), 0)).all()
