"""Programs of many random calls, with ranks held up, that check each result on the device."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_custom_ar as car
from jax_custom_ar._measure.ranks import AXIS
from jax_custom_ar._measure.results import DTYPES

_COLUMNS = (8, 64, 1000, 2880, 4096, 4096, 4099, 7168, 8192, 16384)
# How many calls a rank has made, and how many of them were wrong.
Counts = tuple[jax.Array, jax.Array]


def _scramble(value: Any) -> jax.Array:
    value = (value ^ value >> 15) * np.uint32(0x85EBCA6B)
    return (value ^ value >> 13) * np.uint32(0xC2B2AE35) >> 16


def busy(value: jax.Array, rounds: Any) -> jax.Array:
    """The float32 scalar `value`, after a loop on the device that the compiler cannot remove."""
    spun = lax.fori_loop(0, rounds, lambda _, v: jnp.sin(v), value + rounds)
    return jnp.where(spun < -2, spun, value)


@dataclasses.dataclass(frozen=True)
class Draw:
    """`kind` is "sum", "norm", "fp8", "halves" for a reduce-scatter and an all-gather, "pair" for
    two starts with a call beside them, or "matmuls" for a norm with a matmul on either side."""

    strategy: str
    sharded: bool
    shape: tuple[int, int]
    dtype: str
    kind: str

    @classmethod
    def overlapping(cls, rng: random.Random, most_elements: int) -> list[Self]:
        """The two kinds that run beside other work."""
        pair = dataclasses.replace(cls.random(rng, "one_shot", False, most_elements), kind="pair")
        shape = rng.randint(1, 16), 1024 if most_elements >= 16 * 1024 else 64
        return [pair, cls("one_shot", False, shape, rng.choice(("bfloat16", "float16")), "matmuls")]

    @classmethod
    def random(cls, rng: random.Random, strategy: str, sharded: bool, most_elements: int) -> Self:
        columns = rng.choice([c for c in _COLUMNS if c <= most_elements])
        rows = round(min(256, most_elements // columns) ** rng.random())
        lossy = strategy == "fp8_wire"
        kind = rng.choice(("sum", "norm", "fp8", "halves")[sharded : 3 + (sharded and not lossy)])
        return cls(strategy, sharded, (rows, columns), rng.choice(DTYPES), kind)

    def is_wrong(self, step: jax.Array, offset: Any) -> jax.Array:
        """Makes call `step`, with `offset` added to this rank's values, and checks its results.

        A call's values have one magnitude a rank, so every route sums them exactly, even in FP8.
        Their signs depend on the place and the step, so stale or misplaced data shows.
        """
        rows, columns = self.shape
        rank, world = lax.axis_index(AXIS).astype(np.uint32), lax.axis_size(AXIS)

        def signs(first_row: Any = 0, count: int = rows) -> jax.Array:
            row = first_row + lax.broadcasted_iota(np.uint32, (count, columns), 0)
            place = row * columns + lax.broadcasted_iota(np.uint32, (count, columns), 1)
            return jnp.where(row < rows, 1.0 - 2 * (_scramble(place + (step << 12)) & 1), 0)

        def magnitude(rank: Any) -> jax.Array:
            return 1 + _scramble(16 * step + rank) % 16

        def differs(got: Any, want: jax.Array) -> jax.Array:
            # Only float32 is fine enough to show the rounding of a norm or of an FP8 scale.
            return ~jnp.all(abs(got.astype(np.float32) - want) <= 1e-6 * abs(want))

        x = (signs() * (magnitude(rank) + offset)).astype(self.dtype)
        total = sum(map(magnitude, range(world)))
        if self.kind == "sum":
            return differs(car.all_reduce(x, AXIS, strategy=self.strategy), signs() * total)
        if self.kind == "halves":
            how: dict[str, Any] = {"tiled": True, "strategy": self.strategy}
            share = car.reduce_scatter(jnp.pad(x, ((0, -rows % world), (0, 0))), AXIS, **how)
            return differs(car.all_gather(share, AXIS, **how)[:rows], signs() * total)
        if self.kind == "pair":
            how = {"strategy": self.strategy}
            first, own = car.all_reduce_start(x, AXIS, before=x, **how)
            # XLA's CPU runtime drops barriers, so a ticket's bits must seem to matter.
            own = jnp.where(first._ticket**2 % 4 == 2, 0, own)
            second, own = car.all_reduce_start(-own, AXIS, before=own, **how)
            between = car.all_reduce(2 * own, AXIS, **how)
            sums = -car.finish(second, after=between), car.finish(first), between / 2
            return differs(jnp.stack(sums), signs() * total)
        if self.kind == "matmuls":
            mirror = jnp.eye(columns, dtype=self.dtype)[::-1]
            between, after = car.matmul_all_reduce_rms_norm(
                x, mirror, AXIS, then=mirror, strategy=self.strategy, eps=0.0
            )
            return differs(after, signs()) | differs(between.residual, signs()[:, ::-1] * total)
        quant = car.FP8(0.5) if self.kind == "fp8" else None
        out: Any = car.all_reduce_rms_norm(
            x, AXIS, strategy=self.strategy, shard_residual=self.sharded, eps=0.0, quant=quant
        )
        kept = len(out.residual)
        norm = out.quant.astype(np.float32) / 2 if quant else out.norm
        residual = signs(rank * kept * self.sharded, kept) * total
        return differs(norm, signs()) | differs(out.residual, residual)


def program_of(draws: Sequence[Draw], rounds: int, repeats: int) -> Callable[..., Counts]:
    """Rounds of: one rank is held up, and then all `draws` run `repeats` times."""

    def calls(_: int, counts: Counts) -> Counts:
        step, wrong = counts
        for i, draw in enumerate(draws):
            # Each call waits for the last one's check, or XLA's CPU runtime would overlap them.
            wrong += draw.is_wrong(step + i, wrong < 0)
        return step + len(draws), wrong

    def one_round(_: int, counts: Counts) -> Counts:
        step, wrong = counts
        late = _scramble(step) % lax.axis_size(AXIS) == lax.axis_index(AXIS)
        wrong = busy(wrong, jnp.where(late, _scramble(step + 1) % 4, 0).astype(np.int32))
        return lax.fori_loop(0, repeats, calls, (step, wrong))

    return lambda *counts: lax.fori_loop(0, rounds, one_round, counts)
