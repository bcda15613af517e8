"""A Flax model with plain `psum` and RMSNorm is fused, trained, exported and served."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from tests.support.unfused import AXIS, assert_close, normal, on_mesh, on_vmap, run

W, M, H, FEATURES, LAYERS, STEPS = 4, 6, 32, 8, 2, 4


class Block(nn.Module):
    @nn.compact
    def __call__(self, h, matrices):
        up, down = matrices
        inner = nn.gelu(jnp.matmul(nn.RMSNorm()(h), up, precision="highest"))
        return h + lax.psum(jnp.matmul(inner, down, precision="highest"), AXIS), None


class Model(nn.Module):
    """One rank's view. Its own slices of the matrices come in as an argument."""

    @nn.compact
    def __call__(self, h, matrices):
        layers = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True})
        return nn.RMSNorm(name="final")(layers(name="layers")(h, matrices)[0])


MATRICES = normal(0, W, LAYERS, H, FEATURES) / 6, normal(1, W, LAYERS, FEATURES, H) / 6
SCALES = {
    "layers": {"RMSNorm_0": {"scale": np.ones((LAYERS, H), np.float32)}},
    "final": {"scale": np.ones(H, np.float32)},
}
INPUTS, TARGETS = normal(2, M, H), normal(3, M, H)


def predict(matrices, scales, inputs):
    return Model().apply({"params": scales}, inputs, matrices)


def descend(predict, matrices, scales, inputs, on_vmap):
    """One rank's steps of gradient descent: its matrices, the scales, and the losses."""

    def loss(params):
        return ((predict(*params, inputs) - TARGETS) ** 2).mean()

    def step(params, _):
        value, grads = jax.value_and_grad(loss)(params)
        if on_vmap:
            # Each vmap rank has its own copy of the loss and of the scales.
            grads = jax.tree.map(lambda g: g / W, (grads[0], car.all_reduce(grads[1], AXIS)))
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), value

    return lax.scan(step, (matrices, scales), length=STEPS)


@functools.cache
def unfused_results():
    def trained(matrices, scales, inputs):
        params, losses = descend(predict, matrices, scales, inputs, on_vmap=True)
        return losses, predict(*params, inputs)

    return run(on_vmap(trained), MATRICES, SCALES, INPUTS)


@pytest.mark.needs(ranks=("devices", "vmap"))
def test_a_flax_model_is_fused_trained_exported_and_served(ranks):
    group = ranks(W)
    fused = car.fuse(predict, strategy="auto" if group.mesh else "deterministic")
    training = functools.partial(descend, fused, on_vmap=group.mesh is None)
    # Under a checkpoint a layer's sum is a plain call both ways, and under vmap no exchange.
    with group.kernels_ran(at_least=STEPS * 2 * LAYERS * (group.mesh is not None)):
        (matrices, scales), losses = group.run(training, (MATRICES,), (SCALES, INPUTS))
    scales, losses = group.agreed((scales, losses))
    assert (np.diff(losses) < 0).all()

    args = group.put((matrices,), (scales, INPUTS))
    exported = jax.export.export(group.jit(fused), disabled_checks=car.EXPORT_CHECKS)(*args)
    with group.kernels_ran(at_least=LAYERS):
        served = group.fetch(exported.call(*args))
    assert_close((losses, group.agreed(served)), unfused_results(), 1e-4)


def test_the_model_exports_for_a_gpu_with_every_sum_fused():
    fused, args = car.fuse(on_mesh(predict)), (MATRICES, SCALES, INPUTS)
    report = fused.report(*args)
    assert len(report.fused) == 1 and not report.missed, report
    export = functools.partial(jax.export.export, jax.jit(fused), platforms=["cuda"])
    with pytest.raises(ValueError, match="jax_custom_ar"):
        export()(*args)
    text = export(disabled_checks=car.EXPORT_CHECKS)(*args).mlir_module()
    assert text.count("custom_call @jax_custom_ar") == 1 and "stablehlo.all_reduce" not in text


def test_our_pytrees_survive_serialisation():
    pytest.importorskip("flatbuffers", reason="jax.export needs it to serialise")
    fn = jax.jit(lambda x, quant: car.rms_norm(x, quant=quant))
    args = car.ExpertSum(INPUTS[None], TARGETS.T[:1]), car.DynamicFP8(16)
    stored = jax.export.export(fn, disabled_checks=car.EXPORT_CHECKS)(*args).serialize()
    assert_close(jax.export.deserialize(stored).call(*args), fn(*args), 0)
