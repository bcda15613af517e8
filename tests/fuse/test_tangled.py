"""Random programs with no layers, in which any step may read any earlier value."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.models import Style
from tests.fuse.programs import compiled
from tests.fuse.test_generated import SEEDS
from tests.support.unfused import assert_close, normal, rms_norm

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")

N, STEPS = 8, 14
OPERATIONS = [
    *[lambda a, b: a + b] * 3,
    *[lambda a, b: rms_norm(a, eps=0.1)] * 2,
    lambda a, b: jnp.tanh(a) * b,
    lambda a, b: a - b.mean(-1, keepdims=True),
    lambda a, b: a * jnp.tanh(b[0]),
    lambda a, b: checkpoint_name(a, "kept"),
    lambda a, b: a.reshape(2, -1, N).reshape(N, N),
    lambda a, b: a - b.mean(0),
    lambda a, b: a.T,
]


def tangled(seed, way, seen):
    def program(x, w):
        pick, values = random.Random(seed), [x]
        for index in range(STEPS):
            a, b = pick.choice(values[-3:]), pick.choice(values)
            if index == 0 or pick.random() < 0.25:
                inner = jnp.tanh(a @ w.T)
                whole = P() if way == "explicit" else None
                total = jnp.matmul(inner, w, out_sharding=whole)
                values.append(lax.psum(total, "tp") if way == "psum" else total)
            else:
                values.append(pick.choice(OPERATIONS)(a, b))
            if way == "psum" and pick.random() < 0.1:
                jax.debug.callback(lambda _, index=index: seen.add(index), b)
        return [values[-1], *pick.sample(values, 2)]

    if way == "psum":
        return jax.shard_map(program, in_specs=(P(), P("tp")), out_specs=P())
    return program


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_tangled_program_gives_what_it_gave(seed):
    way, before, after = random.Random(seed).choice(["psum", "auto", "explicit"]), set(), set()
    with jax.set_mesh(Style("explicit" if way == "explicit" else "auto", shape=(1, 2)).mesh()):
        args = jax.device_put([normal(0, N, N), normal(1, N, N) / 3], [P(), P("tp")])
        fused = car.fuse(tangled(seed, way, after), strategy="deterministic")
        wanted = compiled(tangled(seed, way, before), *args)(*args)
        assert_close(compiled(fused, *args)(*args), wanted, 1e-4)
    jax.effects_barrier()
    assert after == before
