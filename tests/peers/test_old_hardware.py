"""A driver, GPU or installation that cannot run the kernels gets a message and plain JAX."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_custom_ar as car
from jax_custom_ar._base import _native, _nvrtc
from jax_custom_ar._peers import _driver
from jax_custom_ar._rules import _lowering
from tests.support import ways

pytestmark = pytest.mark.needs(kernels="emulated", ranks="devices", world=2)


def old_driver(monkeypatch):
    monkeypatch.setattr(_driver.get(), "version", lambda: 12040)
    return "the driver supports CUDA 12"


def old_gpu(monkeypatch):
    gpu = _driver.get().gpu
    monkeypatch.setattr(
        _driver.get(), "gpu", lambda d: dataclasses.replace(gpu(d), architecture=75)
    )
    return "compute capability 7.5"


def no_compiler(monkeypatch):
    def missing(name):
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr(_nvrtc, "_call", missing)
    monkeypatch.setattr(
        type(_native.compiler), "version", property(lambda _: _nvrtc.version.__wrapped__())
    )
    return r"NVRTC cannot be loaded .*jax_custom_ar\[cuda13\]"


def old_compiler(monkeypatch):
    no_compiler(monkeypatch)
    monkeypatch.setattr(_nvrtc, "_call", lambda name: [12, 4])
    return "NVRTC is 12.4, and the kernels need 12.9"


def no_module(monkeypatch):
    monkeypatch.setattr(_native, "module", None)
    monkeypatch.setattr(_native, "missing", "this installation has no CUDA module")
    return "no CUDA module"


@pytest.mark.parametrize("spoil", [old_driver, old_gpu, no_compiler, old_compiler, no_module])
def test_calls_say_why_and_run_as_plain_jax(monkeypatch, spoil):
    reason = spoil(monkeypatch)
    monkeypatch.setattr(_lowering, "_warned", set())
    mesh = jax.sharding.Mesh(jax.devices()[-2:], (ways.AXIS,))
    fn = ways.over_ranks(lambda x: car.all_reduce_rms_norm(x, ways.AXIS).residual, mesh, 2)
    arguments = (np.ones((2, 3, 64), np.float32),), ()
    with pytest.warns(car.FallbackWarning, match=reason):
        lowered = jax.jit(fn).lower(*arguments)
    assert "@jax_custom_ar" not in lowered.as_text()
    np.testing.assert_array_equal(lowered.compile()(*arguments), 2)

    with (
        pytest.warns(car.FallbackWarning, match=reason),
        car.connect(mesh, ways.AXIS) as connection,
    ):
        assert not connection.topology.has_peers
