"""Functions of rows: those of real models, and seeded random ones."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_custom_ar._call._call import Call
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._row_call import RowCall
from jax_custom_ar._call._row_program import Instruction, RowProgram
from jax_custom_ar._rules import _row_call
from tests.support.oracle import BF16, F16, F32
from tests.support.ways import AXIS

E4M3 = jnp.float8_e4m3fn


def rms(x):
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def centred(x):
    return rms(x.astype(F32) - x.astype(F32).mean(-1, keepdims=True)).astype(x.dtype)


def by_head(x):
    return rms(x.reshape(*x.shape[:-1], -1, 16)).reshape(x.shape)


def int8(x):
    scale = jnp.abs(x.astype(F32)).max(-1, keepdims=True) / 127
    return jnp.round(x / scale).astype(jnp.int8) * scale


# Each takes the sum, the residual, two vectors of columns, two for each image, and a mask.
FORMS = {
    "llama": lambda y, r, g, b, s, t, keep: (rms(r + y) * g, r + y),
    "adaLN-Zero": lambda y, r, g, b, s, t, keep: centred(r + s * (y + b)) * (1 + t) + s,
    "LayerScale": lambda y, r, g, b, s, t, keep: centred(r + (y + b) * g) * g + b,
    "dropout": lambda y, r, g, b, s, t, keep: rms(r + jnp.where(keep, y / 0.9, 0)) * g,
    "drop path": lambda y, r, g, b, s, t, keep: centred(r + (y + b) * keep[:, :1, :1] / 0.9) * g,
    "padding": lambda y, r, g, b, s, t, keep: rms(jnp.where(keep[..., :1], r + y, 0)) * g,
    "stream": lambda y, r, g, b, s, t, keep: rms((r[:, :, None] + y[:, :, None])[:, :, 0]) * g,
    "two addends": lambda y, r, g, b, s, t, keep: centred(r + y + jnp.tanh(r)) * g + b,
    "heads": lambda y, r, g, b, s, t, keep: by_head(jax.nn.gelu(y + b)) * rms(r),
    "softmax": lambda y, r, g, b, s, t, keep: jax.nn.softmax(y.astype(F32), where=keep),
}


def form_operands(shape, dtype, seed=0):
    """What a form takes after the sum, which is `[images, rows, columns]`."""
    rng, by_image = np.random.default_rng(seed), (shape[0], 1, shape[-1])
    floats = (rng.standard_normal(s) for s in (shape, *[shape[-1:]] * 2, by_image, by_image))
    return [*(a.astype(F32).astype(dtype) for a in floats), rng.random(shape) < 0.8]


# The forms of a call that has totals, which only `fuse` makes.
HALVES = {
    "whole": {},
    "scatter": {"halves": "scatter", "dimension": 1},
    "rejoins": {"rejoins": True, "dimension": 1, "invariant": True},
}


def _program_with_totals(dtype, gathers):
    """With z the sum plus an operand: z less its row's largest, and the totals of z and z z."""
    kind = np.dtype(dtype).name
    steps = [
        ("sum", kind),
        ("input", kind, (), 1),
        ("add", kind, (0, 1)),
        ("reduce_max", kind, (2,), 0),
        ("sub", kind, (2, 3)),
        ("convert", "float32", (2,)),
        ("mul", "float32", (5, 5)),
        ("total", "float32", (5,), 1),
        ("gathered" if gathers else "result", kind, (4,), 1),
        ("total", "float32", (6,), 1),
    ]
    return RowProgram(tuple(Instruction(*step) for step in steps))


def collective(case, form):
    ranks = Collective.read((AXIS,), case.world, case.strategy)
    return dataclasses.replace(ranks, **HALVES[form])


def with_totals(case, form, x, r):
    plain = Call.read(x, collective(case, form), None)[0]
    call = RowCall.after(plain, _program_with_totals(x.dtype, form == "rejoins"))
    return [*_row_call.bind(call, {"x": x, "in0": r}).values()]


@dataclasses.dataclass(frozen=True)
class Random:
    """A random function of `(sum, *operands)`.

    An exact one uses only arithmetic that has one right answer, in any dtype, so that a jump after
    it cannot hide behind a tolerance. The others are smooth, and in float32.
    """

    seed: int
    exact: bool
    shape: tuple[int, int, int]
    dtype: object

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        shape = rng.choice(((2, 4, 64), (2, 4, 64), (4, 1, 1024), (1, 4, 37), (2, 2, 8)))
        return cls(seed, seed % 3 > 0, shape, rng.choice((BF16, F16, F32)))

    def operands(self):
        rng, (images, rows, columns) = np.random.default_rng(self.seed), self.shape
        shapes = (self.shape, (columns,), (images, 1, columns), (rows, 1), (images, rows, 1), ())
        kinds = (BF16, F16, F32, F32, E4M3, np.int8, np.int32, np.bool_)
        found = [np.asarray(3 * rng.standard_normal(shape), F32) for shape in shapes]
        return [(a > 0 if kind is np.bool_ else a.astype(kind)) for a, kind in
                zip(found, (kinds[i] for i in rng.integers(0, 8, 6)), strict=True)]  # fmt: skip

    def __call__(self, total, *operands):
        rng = random.Random(self.seed)
        values = [total if self.exact else total.astype(F32)]
        for _ in range(rng.randint(3, 9)):
            other = rng.choice([*values, *operands, rng.choice((0.5, -2.0, 3.0))])
            step = rng.choice(_EXACT if self.exact else _SMOOTH)
            kind = rng.choice((BF16, F16, F32)) if self.exact else F32
            a, b = values[-1].astype(kind), jnp.asarray(other).astype(kind)
            values.append(step(rng, a, b))
        return [values[-1], *rng.sample(values, 2)]


def _grouped(rng, reduce, v):
    """A reduction over a row, or over groups that are then spread again, or left as they are."""
    columns = v.shape[-1]
    size = rng.choice([n for n in (2, 4, 16, 128) if columns % n == 0] + [columns] * 2)
    groups = v.reshape(*v.shape[:-1], -1, size)
    found = reduce(groups, axis=-1, keepdims=True)
    return (
        found[..., 0] if size == columns else jnp.broadcast_to(found, groups.shape).reshape(v.shape)
    )


def _whole(v):
    """Small integers, whose sum is the same in any order."""
    return jnp.nan_to_num(jnp.round(jnp.clip(v, -8, 8))).astype(F32)


_EXACT = (
    lambda rng, a, b: a + b,
    lambda rng, a, b: b - a,
    lambda rng, a, b: a * b,
    lambda rng, a, b: rng.choice((jnp.maximum, jnp.minimum))(a, b),
    lambda rng, a, b: rng.choice((jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign))(a) + a,
    lambda rng, a, b: jnp.where(
        rng.choice((jnp.less, jnp.greater_equal, jnp.not_equal))(a, b), b, -a
    ),
    lambda rng, a, b: (a > b) ^ ((a <= 1) & ~(b == 0) | jnp.isfinite(b * 1e4)),
    lambda rng, a, b: (a * 40).astype(rng.choice((jnp.int8, jnp.int32, E4M3))),
    lambda rng, a, b: jnp.maximum(a.astype(jnp.int8) * 50 - b.astype(jnp.int8), 3),
    lambda rng, a, b: lax.clamp(*jnp.broadcast_arrays(-jnp.abs(b), a, b * 2 + 9)) ** 2,
    lambda rng, a, b: _grouped(rng, rng.choice((jnp.max, jnp.min)), a) - b,
    lambda rng, a, b: _grouped(rng, jnp.sum, _whole(a)) + _grouped(rng, jnp.sum, _whole(a * b)),
)
_SMOOTH = (
    lambda rng, a, b: a + b,
    lambda rng, a, b: jnp.tanh(a) * b,
    lambda rng, a, b: rng.choice((jax.nn.sigmoid, lax.erf, lax.erfc, jax.nn.silu))(a / 4 + b),
    lambda rng, a, b: rng.choice((jnp.exp, jnp.exp2, jnp.expm1))(-jnp.abs(a)) - b,
    lambda rng, a, b: rng.choice((jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt))(1 + jnp.abs(a)),
    lambda rng, a, b: b / (1 + a * a) + (2 + jnp.tanh(a)) ** rng.choice((-3, 5, 0.7)) / 50,
    lambda rng, a, b: _grouped(rng, jnp.mean, a) + a,
    lambda rng, a, b: a * lax.rsqrt(_grouped(rng, jnp.mean, a * a) + 1),
)
