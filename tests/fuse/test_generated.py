"""`fuse` never changes a result: random programs, with near misses, against themselves unfused."""

import functools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.models import POLICIES, Style
from tests.fuse.programs import compiled, exchanges
from tests.support.unfused import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")

# Square, so that a broadcast along the wrong axis still has a valid shape.
N, LAYERS = 8, 2
SEEDS = range(*map(int, os.environ.get("FUSE_SEEDS", "48").split(":")))
RANKS = ("shard_map", "unchecked", "vmap", "auto", "auto", "explicit")


def mean_square(z, axis=-1):
    return jnp.mean(z * z, axis, keepdims=True)


NORMS = [
    *[lambda z, g: z * lax.rsqrt(mean_square(z) + 0.1) * g] * 4,
    lambda z, g: (1 + g) * (z / jnp.sqrt(mean_square(z) + 0.1)),
    lambda z, g: jnp.einsum("...k,k->...k", z * lax.rsqrt(mean_square(z) + 0.2), g),
    lambda z, g: z * lax.rsqrt(mean_square(z) + (g**2).mean()),
    lambda z, g: z * lax.rsqrt(mean_square(z) + 0.1) * g + g,
    lambda z, g: jax.nn.standardize(z, epsilon=0.1) * g + g,
    lambda z, g: (
        (z - z.mean(-1, keepdims=True)) / jnp.sqrt(z.var(-1, keepdims=True) + 0.1) * g + 2 * g
    ),
    # Near misses.
    lambda z, g: (z - z.mean(0, keepdims=True)) * lax.rsqrt(z.var(-1, keepdims=True) + 0.1),
    lambda z, g: z * lax.rsqrt(mean_square(z, 0) + 0.1) * g,
    lambda z, g: z / (jnp.sqrt(mean_square(z)) + 0.1) * g,
    lambda z, g: z * lax.rsqrt(mean_square(z) + 0.1) * g * g,
    lambda z, g: (z - z.mean(-1, keepdims=True)) * lax.rsqrt(mean_square(z) + 0.1),
    lambda z, g: z * lax.rsqrt(mean_square(z) + 0.1) * z.mean(0),
]
# Each takes the sum, the layer's input and a vector.
BETWEEN = [
    *[lambda s, h, g: s] * 3,
    lambda s, h, g: s + g,
    lambda s, h, g: s * g,
    lambda s, h, g: s / 3,
    lambda s, h, g: s * h.mean(-1, keepdims=True),
    lambda s, h, g: checkpoint_name(s, "out"),
    lambda s, h, g: s + s,
    lambda s, h, g: s * s / 4,
    lambda s, h, g: (s + g) * g,
    lambda s, h, g: s + jnp.sin(s),
    lambda s, h, g: s - h / 2,
    lambda s, h, g: NORMS[0](s, g),
    lambda s, h, g: jnp.where(h > -1, s / 0.9, 0) * jnp.tanh(h).mean(-1, keepdims=True),
    lambda s, h, g: (s[:, None] + jnp.tanh(h)[:, None] * (1 + g))[:, 0],
    lambda s, h, g: jax.nn.softmax(s.reshape(len(s), 2, -1)).reshape(s.shape),
]
JOINS = [
    *[lambda s, h: h + s] * 4,
    lambda s, h: s,
    lambda s, h: 0.5 * h + s,
    lambda s, h: (h + s) + h,
    lambda s, h: h - s,
]

HEADS = [*NORMS[:3], *NORMS[4:7], *[lambda z, g: z] * 3, lambda z, g: NORMS[0](z + g, g), NORMS[9]]


class Generated:
    def __init__(self, seed):
        self.pick = pick = random.Random(seed).choice
        self.ranks = pick(RANKS)
        self.whole = self.ranks in ("auto", "explicit")
        self.mesh = Style("explicit" if self.ranks == "explicit" else "auto").mesh()
        self.rows, self.columns = (
            pick([None, "dp"]),
            pick([None, None, "tp"]) if self.whole else None,
        )
        self.stored = pick([None, None, "dp"]) if self.whole and self.rows else None
        self.halves = [self._half() for _ in range(pick([1, 1, 2]))]
        self.final, self.loop = pick(NORMS), pick(["unrolled", "scan", "scan", "reversed"])
        self.collects = pick([None, None, "output", "norm"])
        policies = (functools.partial(jax.checkpoint, policy=p) for p in POLICIES.values())
        self.wrap = pick([*[lambda f: f] * 3, jax.jit, *policies])
        self.derivative = pick([None, None, "outside", "inside"])
        # What follows each of the matmuls whose results are split by head.
        self.heads = [pick(HEADS) for _ in range(pick([0, 2, 3]) * bool(self.columns))]

    def fuse(self, fn):
        return car.fuse(fn, strategy="deterministic" if self.ranks == "vmap" else "auto")

    def _typed(self, *spec):
        return NamedSharding(self.mesh, P(*spec)) if self.ranks == "explicit" else None

    def _by_head(self, y, w, g):
        """Something of the shape of `y`, from matmuls over its split columns."""
        w = jnp.stack([w, -w * w], 1)
        w = jax.reshard(w, P("tp")) if self.ranks == "explicit" else w
        for index, after in enumerate(self.heads):
            spec = self.rows, "tp"
            z = jnp.einsum("bh,hnd->bnd", y, w + index / 8, out_sharding=self._typed(*spec))
            z = z if self.ranks == "explicit" else lax.with_sharding_constraint(z, P(*spec))
            own = jax.reshard(g, P()) if self.ranks == "explicit" else g
            halves = jnp.sin(after(z, own + index)).reshape(N, 2, 2, N // 2).sum(2)
            yield halves.reshape(N, N) / 4

    def _half(self):
        norm, between, join = (
            self.pick(NORMS),
            (self.pick(BETWEEN), self.pick(BETWEEN[:8])),
            self.pick(JOINS),
        )
        branches, mapped, placed = self.pick([1, 1, 2]), self.pick([0, 0, 1]), self.pick([0, 1])
        twice = self.pick([0, 0, 0, 1]) and self.ranks in ("unchecked", "vmap")

        def summed(a, w):
            if not self.whole:
                return lax.psum(a @ w, "tp")
            if mapped:
                specs = {"in_specs": (P(self.rows, "tp"), P("tp")), "out_specs": P(self.rows)}
                w = jax.reshard(w, P("tp")) if self.ranks == "explicit" else w
                return jax.shard_map(lambda a, w: lax.psum(a @ w, "tp"), mesh=self.mesh, **specs)(
                    a, w
                )
            return jnp.matmul(a, w, out_sharding=self._typed(self.rows, self.columns))

        def half(h, up, down, g):
            y = norm(h, g)
            if twice:
                return y + lax.psum(y, "tp") / 2, y
            a = jnp.tanh(jnp.matmul(y, up, out_sharding=self._typed(self.rows, "tp")))
            a = sum(self._by_head(y, down, g), a) if self.heads else a
            s = summed(a, down) if branches == 1 else summed(a, down) + summed(a * a, down)
            if self.ranks == "explicit":
                s = jax.reshard(s, P(self.rows, self.columns))
            elif self.whole and placed:
                s = lax.with_sharding_constraint(s, P(self.rows, self.columns))
            return join(between[1](between[0](s, h, g), h, g), h), y

        return half

    def model(self, h, up, down, g):
        def layer(h, parameters):
            for half in self.halves:
                h, y = half(h, *parameters)
            return h, {None: None, "output": h, "norm": y}[self.collects]

        layer, kept = self.wrap(layer), []
        if self.loop == "unrolled":
            for index in range(LAYERS):
                h, extra = layer(h, (up[index], down[index], g[index]))
                kept.append(extra)
        else:
            h, kept = lax.scan(layer, h, (up, down, g), reverse=self.loop == "reversed")
        extras = (x.sum(0) if x.ndim > 2 else x for x in jax.tree.leaves(kept))
        return sum(extras, self.final(h, 2 - g[0]))

    def specs(self):
        stored = self.stored
        return (
            P(self.rows, self.columns),
            P(None, stored, "tp"),
            P(None, "tp", stored),
            P(None, self.columns),
        )

    def forward(self, *args):
        if self.whole:
            return self.model(*args)
        if self.ranks == "vmap":
            h, up, down, g = args
            parts = up.reshape(LAYERS, N, 2, -1), down.reshape(LAYERS, 2, -1, N)
            return jax.vmap(self.model, (None, 2, 1, None), axis_name="tp")(h, *parts, g)[0]
        checked = self.ranks == "shard_map"
        return jax.shard_map(
            self.model, in_specs=self.specs(), out_specs=P(self.rows), check_vma=checked
        )(*args)

    def program(self, fuse):
        def loss(*args):
            # Terms of both signs can cancel until only their rounding is left to compare.
            out = self.forward(*args)
            return (jnp.sin(out) ** 2).sum(), out

        if self.derivative == "inside":
            return fuse(jax.value_and_grad(loss, (0, 1, 2, 3), has_aux=True))
        if self.derivative == "outside":
            return jax.value_and_grad(fuse(loss), (0, 1, 2, 3), has_aux=True)
        return fuse(self.forward)

    def arguments(self):
        matrices = (normal(seed, LAYERS, N, N) / 3 for seed in (1, 2))
        arrays = normal(0, N, N), *matrices, 1 + normal(3, LAYERS, N) / 4
        return arrays if self.ranks == "vmap" else jax.device_put(arrays, self.specs())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program_gives_what_it_gave(seed):
    generated = Generated(seed)
    with jax.set_mesh(None if generated.ranks == "vmap" else generated.mesh):
        args = generated.arguments()
        before, after = (
            compiled(generated.program(f), *args, merged=False)
            for f in (lambda f: f, generated.fuse)
        )
        want = before(*args)
        assert all(np.isfinite(array).all() for array in jax.tree.leaves(want))
        assert_close(after(*args), want, 2e-4)
    # Where the hidden axis is split, gathers move out of loops, which a count of the text misses.
    if not generated.columns:
        assert exchanges(after).total() <= exchanges(before).total()


def test_the_draws_do_fuse():
    def fuses(seed):
        generated = Generated(seed)
        with jax.set_mesh(None if generated.ranks == "vmap" else generated.mesh):
            traced = jax.make_jaxpr(generated.fuse(generated.forward))(*generated.arguments())
        return any(word in str(traced) for word in ("all_reduce_rms_norm", "'weight'", "'in0'"))

    assert 8 <= sum(map(fuses, range(24))) < 24
