"""`fuse` changes no meaning: random models under random transformations, against themselves.

Compared are values, dtypes, weak types, shardings, side effects and exceptions. A finite value must
stay so, and may move by what a few roundings of the inputs would move it. For a longer run, set
FUSE_SEEDS to a range such as 0:5000.
"""

import collections
import contextlib
import functools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_custom_ar as car
from tests.fuse.models import Style
from tests.fuse.programs import QUICKLY
from tests.support.unfused import BF16, F32, normal

pytestmark = pytest.mark.filterwarnings("ignore::jax_custom_ar.NothingFusedWarning")

N, W, LAYERS = 8, 4, 2
SEEDS = range(*map(int, os.environ.get("FUSE_SEEDS", "64").split(":")))

with_own_vjp = jax.custom_vjp(jnp.tanh)
with_own_vjp.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (2 * g * jnp.cos(x),))
with_own_jvp = jax.custom_jvp(jnp.tanh)
with_own_jvp.defjvps(lambda t, *_: t / 2)


def first_and_rest(fn, h, p):
    out, rest = fn(h, p)
    return (out.astype(F32) * jnp.linspace(-1, 2, N, dtype=F32)[None]).sum(), rest


def grad(fn):
    def of(h, p):
        (dh, dp), rest = jax.grad(first_and_rest, (1, 2), has_aux=True)(fn, h, p)
        return dh, (dp, rest)

    return of


def jvp(fn):
    def of(h, p):
        (out, rest), (tangent, more) = jax.jvp(lambda h: fn(h, p), (h,), (h / 2,))
        return tangent, (out, rest, [t for t in jax.tree.leaves(more) if t.dtype != jax.float0])

    return of


def vmap(fn):
    def of(h, p):
        out, rest = jax.vmap(fn, (0, None))(jnp.stack([h, h / 2]), p)
        return out[0], (out[1], rest)

    return of


def linear_transpose(fn):
    return lambda h, p: (jax.linear_transpose(lambda h: fn(h, p)[0], h)(h)[0], ())


def transposed_tangent(fn):
    def of(h, p):
        out, linear, rest = jax.linearize(lambda h: fn(h, p), h, has_aux=True)
        return jax.linear_transpose(linear, h)(jnp.ones_like(out))[0], rest

    return of


def checked(fn):
    def of(h, p):
        error, (out, rest) = checkify.checkify(fn, checkify.all_checks)(h, p)
        failed = [pred.any() for pred in error._pred.values()]
        return out, (rest, jnp.any(jnp.array([False, *failed])))

    return of


def scan(fn):
    return lambda h, p: lax.scan(lambda h, _: fn(h, p), h, length=2)


TRANSFORMS = [jax.jit, jax.checkpoint, grad, grad, jvp, vmap, transposed_tangent, checked, scan]


class Model:
    """A function of the stream and the parameters, which gives a new stream and other results."""

    def __init__(self, seed):
        self.pick = pick = random.Random(seed).choice
        self.ranks = pick(["shard_map", "vmap", "auto", "explicit"])
        self.mesh = Style("explicit" if self.ranks == "explicit" else "auto", shape=(1, W)).mesh()
        self.dtype = pick([F32, F32, BF16, jnp.float16])
        self.values = pick(["usual", "usual", "cancelling", "huge", "tiny", "zero_row"])
        self.linear = pick([False] * 7 + [True])
        # Each kind of value is mostly drawn with the parts of a model that it strains.
        self.norm_dtype = pick([jnp.float64, F32, *[F32] * 6 * (self.values != "huge")])
        self.eps = pick([0.0, 1e-6, *[1e-6] * 3 * (self.values != "zero_row")])
        self.activation = pick([jnp.tanh, jnp.tanh, with_own_vjp, with_own_jvp])
        self.factor = pick([None, None, 0.5, 16.0, "gain"])
        self.loop = pick(["unrolled", "scan", "indexed"])
        self.final = pick([False, True]) or self.values == "tiny"
        self.effect = pick(
            [*[None] * 4, "print", "ref", *["callback"] * 3 * (self.loop == "indexed")]
        )
        self.floor = pick([2.0**-30, 8.0, *[None, None, 0.0] * (self.values != "tiny")])
        self.stack = [pick(TRANSFORMS) for _ in range(pick([0, 1, 1, 2, 2, 3]))]
        self.stack = [linear_transpose] * (self.linear and not self.effect) + self.stack
        self.seen = collections.Counter()
        strategy = "deterministic" if self.ranks == "vmap" else pick(["auto", "auto", "two_shot"])
        self.fuse = functools.partial(car.fuse, strategy=strategy)

    def _typed(self, *spec):
        return NamedSharding(self.mesh, P(*spec)) if self.ranks == "explicit" else None

    def _norm(self, h, gain):
        if self.linear:
            return h
        z = h.astype(self.norm_dtype)
        z = z * lax.rsqrt(jnp.mean(z * z, -1, keepdims=True) + self.eps)
        return z.astype(h.dtype) * gain[None]

    def _sum(self, a, p):
        """With "cancelling", the parts of two ranks are near the ends of the dtype's range."""
        if self.ranks in ("auto", "explicit"):
            return jnp.matmul(a, p["down"], out_sharding=self._typed())
        part = a @ p["down"]
        if self.values == "cancelling" and not self.linear:
            sign = jnp.array([1, -1, 0, 0], a.dtype)[lax.axis_index("tp")]
            part = jnp.where(sign == 0, part, sign * (jnp.finfo(a.dtype).max / 4))
        return lax.psum(part, "tp")

    def _gain(self, i, p):
        def noted(i):
            self.seen[int(i)] = 1  # A pure callback may run any number of times.
            return np.ones((), self.dtype)

        gain = jnp.take(p["gains"], i, axis=0)
        if self.effect != "callback":
            return gain
        return gain * jax.pure_callback(noted, jax.ShapeDtypeStruct((), self.dtype), i)

    def _layer(self, h, gain, p):
        a = jnp.matmul(self._norm(h, gain), p["up"], out_sharding=self._typed(None, "tp"))
        s = self._sum(a if self.linear else self.activation(a), p)
        if self.effect == "print":
            jax.debug.callback(lambda: self.seen.update(["print"]))
        return h + (
            s * (gain[None] if self.factor == "gain" else self.factor) if self.factor else s
        )

    def _quantised(self, y):
        y = y.astype(F32)
        largest = abs(y).max(-1, keepdims=True)
        scale = (jnp.maximum(largest, self.floor) if self.floor else largest) / 448
        return (y / scale).astype(jnp.float8_e4m3fn), scale

    def _on_a_rank(self, h, p):
        if self.loop == "scan":
            h, _ = lax.scan(lambda h, gain: (self._layer(h, gain, p), None), h, p["gains"])
        elif self.loop == "indexed":
            h = lax.fori_loop(0, LAYERS, lambda i, h: self._layer(h, self._gain(i, p), p), h)
        for i in range(LAYERS * (self.loop == "unrolled")):
            h = self._layer(h, p["gains"][i], p)
        y = self._norm(h, p["final"]) if self.final else h
        quantises = self.final and self.floor is not None and not self.linear
        return y, self._quantised(y) if quantises else ()

    def __call__(self, h, p):
        specs = {name: P() for name in p} | {"up": P(None, "tp"), "down": P("tp")}
        if self.ranks == "shard_map":
            out, rest = jax.shard_map(self._on_a_rank, in_specs=(P(), specs), out_specs=P())(h, p)
        elif self.ranks == "vmap":
            own = p | {"up": p["up"].reshape(N, W, -1), "down": p["down"].reshape(W, -1, N)}
            dims = dict.fromkeys(p) | {"up": 1, "down": 0}
            out, rest = jax.vmap(self._on_a_rank, (None, dims), None, axis_name="tp")(h, own)
        else:
            out, rest = self._on_a_rank(h, p)
        if self.effect == "ref":
            ref = jax.new_ref(jnp.zeros_like(out))
            ref[...] += out
            out = ref[...]
        # One result is weakly typed, and one has no derivative in `h` but an infinite factor.
        return out, (rest, jnp.where(p["final"] > 1, 0.5, 0.25), p["final"] * 0)

    def program(self, fuse):
        fused = fuse(lambda h, p: self(h, p))

        def fn(h, p):
            out, (rest, weak, zero) = fused(h, p)
            return out, (rest, weak, lax.stop_gradient(zero) if grad in self.stack else zero**0.5)

        for transform in self.stack:
            fn = transform(fn)
        return fn

    def arguments(self, nudge=0):
        """With a `nudge`, each value is about one rounding away."""
        info = jnp.finfo(self.dtype)
        scales = {"huge": float(info.max) ** 0.75, "tiny": float(info.tiny) ** 0.4}
        h = normal(0, N, N).astype(np.float64) * scales.get(self.values, 1)
        h[0] *= self.values != "zero_row"
        p = {"up": normal(1, N, N) / 3, "down": normal(2, N, N) / 3}
        p |= {"gains": 1 + normal(3, LAYERS, N) / 4, "final": 1 + normal(4, N) / 4}
        p["final"] *= 2.0**-34 if self.values == "tiny" and self.dtype != jnp.float16 else 1

        def placed(a, *spec):
            a = a * (1 + bool(nudge) * float(info.eps) * np.sign(normal(nudge, *a.shape)))
            a = a.astype(self.dtype)
            return a if self.ranks == "vmap" else jax.device_put(a, P(*spec))

        specs = {"up": (None, "tp"), "down": ("tp",)}
        return placed(h), {name: placed(a, *specs.get(name, ())) for name, a in p.items()}

    @contextlib.contextmanager
    def settings(self):
        mesh = None if self.ranks == "vmap" else self.mesh
        with jax.set_mesh(mesh), jax.enable_x64(self.norm_dtype == jnp.float64):
            yield

    def outcome(self, fuse):
        """The compiled program, its results and its side effects, or else what was raised."""
        self.seen.clear()
        try:
            program = jax.jit(self.program(fuse), compiler_options=QUICKLY)
            results = jax.block_until_ready(program(*self.arguments()))
        except Exception as error:
            return None, error, None
        jax.effects_barrier()
        return program, results, dict(self.seen)


def assert_same_meaning(got, want, nudged, precision):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    others = zip(*map(jax.tree.leaves, nudged), strict=True)
    arrays = zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), others, strict=True)
    for (path, a), b, near in arrays:
        label = jax.tree_util.keystr(path)
        assert jax.typeof(a) == jax.typeof(b), label
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), label
        steps = 2**-3 if a.dtype == jnp.float8_e4m3fn else 8 * precision * (a.dtype != bool)
        a, b, near = (np.asarray(x).astype(np.float64) for x in (a, b, near))
        finite = np.isfinite(b) & np.isfinite(near).all(0)
        moved = abs(near[:, finite] - b[finite]).max(initial=0)
        bound = 8 * moved + steps * abs(b[finite]).max(initial=0)
        np.testing.assert_allclose(a[finite], b[finite], 0, bound, equal_nan=False, err_msg=label)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_transformed_model_means_what_it_meant(seed):
    model = Model(seed)
    with model.settings():
        program, want, effects = model.outcome(lambda fn: fn)
        _, got, fused_effects = model.outcome(model.fuse)
        if isinstance(got, Exception) and type(got) is not type(want):
            raise got
        if program is None:
            assert type(got) is type(want), f"only the unfused model raises {want!r}"
            return
        assert fused_effects == effects
        nudged = [program(*model.arguments(nudge)) for nudge in (1, 2, 3)]
        assert_same_meaning(got, want, nudged, float(jnp.finfo(model.dtype).eps))


def test_the_draws_run_and_are_rewritten():
    def is_rewritten(model):
        with model.settings(), contextlib.suppress(Exception):
            traced = str(jax.make_jaxpr(model.program(model.fuse))(*model.arguments()))
            return "all_reduce" in traced or "fused_" in traced or "rewritten" in traced
        return False

    assert sum(is_rewritten(Model(seed)) for seed in range(24)) >= 16
