"""No kernel of XLA's reads a result of ours before it is written.

XLA's kernels may start as soon as the one before lets them, and their read-only loads can stand
above their wait. That is likeliest with a tiny result, whose load the compiler lifts out of loops.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_custom_ar as car
from tests import emulator
from tests.support import routes
from tests.support.oracle import BF16, F32
from tests.support.unfused import normal
from tests.support.ways import AXIS


def summed(strategy, **options):
    return lambda x: car.all_reduce_rms_norm(x, AXIS, strategy=strategy, **options)


def in_two_halves(x):
    pending, _ = car.all_reduce_start(x, AXIS, strategy="one_shot")
    return car.all_reduce_finish(pending)


def with_matmuls(x):
    w = jnp.tile(x, (16, 1))
    return car.matmul_all_reduce_rms_norm(x, w, AXIS, then=[w])


def backward(x):
    loss = lambda z, weight: (car.rms_norm(z, weight=weight).norm * x[1]).sum()  # noqa: E731
    return jax.grad(loss, (0, 1))(x[0], x[0, 0])


def in_pieces(x):
    return car.all_reduce(jnp.tile(x, (1 << 12, 1)), AXIS, strategy="one_shot")


SCALED = {"quant": car.DynamicFP8(), "keep_norm": True}
# A call of each kind of kernel, the shape and dtype of a rank's `x`, and whether it has ranks.
CALLS = {
    "scalar": (lambda x: car.all_reduce(x, AXIS, strategy="one_shot"), (1,), F32, True),
    "local": (lambda x: car.rms_norm(x[0], residual=x[1], **SCALED), (1, 1024), BF16, False),
    "narrow": (lambda x: car.rms_norm(x[0], quant=car.MXFP8()), (1, 32), BF16, False),
    "general": (lambda x: car.rms_norm(x[0], residual=x[1]), (1, 1), F32, False),
    "one_shot": (summed("one_shot", **SCALED), (1, 1024), BF16, True),
    "pull": (summed("one_shot_pull"), (1, 8), F32, True),
    "two_shot": (summed("two_shot"), (4, 8), F32, True),
    "fp8_wire": (summed("fp8_wire"), (1, 8), F32, True),
    "sharded": (summed("two_shot", shard_residual=True), (4, 8), F32, True),
    "scatter": (lambda x: car.reduce_scatter(x, AXIS, tiled=True), (4,), F32, True),
    "gather": (lambda x: car.all_gather(x, AXIS, tiled=True), (1,), F32, True),
    "leaves": (lambda x: car.all_reduce([x, 2 * x], AXIS), (1,), F32, True),
    "sharded_norm": (lambda x: car.sharded_rms_norm(x, AXIS), (1, 8), F32, True),
    "finish": (in_two_halves, (1, 1), F32, True),
    "matmuls": (with_matmuls, (4, 64), BF16, True),
    "backward": (backward, (4, 1024), F32, False),
    "pieces": (in_pieces, (1, 64), F32, True),
}
# Each takes one number of a result, and arrays that were ready long before.
READERS = [
    lambda y, a, b, t: jnp.max(jnp.abs(a - y) * b + t, 1),
    lambda y, a, b, t: jnp.sum(jnp.abs(a - y) * b + t, 0),
    lambda y, a, b, t: jnp.tanh(a * y + b) * t,
    lambda y, a, b, t: (a + y).T * b.T,
    lambda y, a, b, t: jax.nn.softmax(a * y + b, -1)[:, :8] + y,
    lambda y, a, b, t: (a[:16] + y) @ b.T,
]
EACH_CALL = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def matmuls_inside(monkeypatch):
    monkeypatch.setenv("JAX_CUSTOM_AR_MATMULS", "on")


def on_ranks(name):
    call, _, _, has_ranks = CALLS[name]
    return jax.vmap(call, axis_name=AXIS) if has_ranks else call


def inputs(name, seed):
    _, shape, dtype, _ = CALLS[name]
    return normal(seed, 4, *shape, dtype=dtype)


@pytest.mark.needs(kernels="emulated", ranks="vmap")
@EACH_CALL
def test_the_last_kernel_of_a_call_lets_no_other_start_early(ranks, name):
    routes.connect(ranks)
    jax.block_until_ready(jax.jit(on_ranks(name))(inputs(name, 0)))
    since = emulator.launches_since_release()
    assert since == 1 if name in ("matmuls", "backward", "pieces") else since >= 1


@pytest.mark.needs(kernels="cuda", ranks="vmap")
@EACH_CALL
def test_every_kind_of_reader_sees_every_result(ranks, name):
    group, call = routes.connect(ranks), on_ranks(name)
    results = len(jax.tree.leaves(jax.eval_shape(call, inputs(name, 0))))
    pairs = [*itertools.product(range(results), READERS)]

    def read(result, reader, tables):
        return reader(result.ravel()[0].astype(F32), *tables)

    def call_and_read(xs, tables):
        seen = []
        for x, (index, reader) in zip(xs, pairs, strict=True):
            x, seen = lax.optimization_barrier((x, seen))
            seen.append(read(jax.tree.leaves(call(x))[index], reader, tables))
        return seen

    @jax.jit
    def wrong(seen, made, tables):
        wanted = (read(own[i], r, tables) for own, (i, r) in zip(made, pairs, strict=True))
        return [~jnp.allclose(a, b, 1e-2, 1e-2) for a, b in zip(seen, wanted, strict=True)]

    # In a command buffer XLA gives our kernels no dependent launch at all.
    options = {"xla_gpu_enable_command_buffer": "", "xla_gpu_autotune_level": 0}
    program, alone = jax.jit(call_and_read, compiler_options=options), jax.jit(call)
    tables = [jnp.asarray(normal(seed, 1024, 4096)) for seed in range(3)]
    slow, big = jax.jit(lambda a: a @ a, compiler_options=options), jnp.ones((8192, 8192), BF16)
    assert "jax_custom_ar" in alone.lower(inputs(name, 0)).as_text()
    for run in range(10):
        xs = [jnp.asarray(inputs(name, 100 * run + i)) for i in range(len(pairs))]
        made = jax.block_until_ready([jax.tree.leaves(alone(x)) for x in xs])
        slow(big)  # The launches then queue up, as they do in a model.
        seen = jax.block_until_ready(program(xs, tables))
        assert not np.flatnonzero(jax.device_get(wrong(seen, made, tables))).tolist()
    group.connection.check()
