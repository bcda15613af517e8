"""`norm_dtype` and an `eps` that is an array, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_custom_ar as car
from tests.support import oracle, unfused
from tests.support.oracle import BF16, F16, F32
from tests.support.unfused import assert_close, normal, on_mesh
from tests.support.ways import AXIS

W, EPS = 4, np.float32(40)


def norm64(z, weight):
    z = z.astype(np.float64)
    return z / np.sqrt((z * z).mean(-1, keepdims=True) + EPS) * weight


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("strategy", "sharded", "dtype", "shape"),
    [
        ("one_shot", False, BF16, (1, 4096)),
        ("one_shot", False, F16, (5, 1001)),
        ("two_shot", False, BF16, (37, 512)),
        ("two_shot", True, BF16, (6, 520)),
        ("one_shot_pull", False, F32, (3, 256)),
    ],
)
def test_the_norm_is_unrounded_and_takes_its_eps_at_run_time(
    ranks, strategy, sharded, dtype, shape
):
    group = ranks(W)
    # Small integers, so that nothing before the norm rounds.
    x, weight = np.round(3 * normal(0, W, *shape)).astype(dtype), normal(1, shape[-1])

    def fn(x, weight, eps):
        options = {"weight": weight, "eps": eps, "norm_dtype": jnp.float32, "keep_norm": True}
        quant = car.DynamicFP8()
        out = car.all_reduce_rms_norm(
            x, AXIS, strategy=strategy, shard_residual=sharded, quant=quant, **options
        )
        return out.norm, out.quant, out.scales

    with group.kernels_ran():
        y, codes, scales = group.agreed(group.run(fn, [x], [weight, EPS]))
    assert y.dtype == F32
    np.testing.assert_allclose(y, norm64(x.astype(F32).sum(0), weight), rtol=1e-6)
    oracle.check_quant(car.DynamicFP8(), y, codes, scales)


@pytest.mark.parametrize("options", [{}, {"shard_residual": True}, {"pre_weight": normal(2, 16)}])
def test_eps_has_a_gradient(options):
    def gradients(library):
        def loss(x, weight, eps):
            y = library.all_reduce_rms_norm(x, AXIS, weight=weight, eps=eps, **options).norm
            return jnp.sin(y).sum()

        return jax.jit(jax.grad(on_mesh(loss), (0, 1, 2)))(normal(0, W, 4, 16), normal(1, 16), EPS)

    assert_close(gradients(car), gradients(unfused), 1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"norm_dtype": jnp.float16}, TypeError, "norm_dtype is float16; pass float32"),
        ({"eps": lambda: jnp.ones(2)}, ValueError, r"eps has shape \(2,\), but must be a scalar"),
        ({"eps": lambda: jnp.ones((), BF16)}, TypeError, "eps has dtype bfloat16; use float32"),
    ],
)
def test_bad_values(options, error, message):
    options = {name: value() if name == "eps" else value for name, value in options.items()}
    with pytest.raises(error, match=message):
        car.rms_norm(np.ones((2, 8), F32), **options)
