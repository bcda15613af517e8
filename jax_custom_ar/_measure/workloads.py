"""What gets timed: random inputs, our call, XLA's code for it, and a check in NumPy."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

import jax_custom_ar as car
from jax_custom_ar._call._quant import Quant
from jax_custom_ar._measure.ranks import AXIS, Ranks
from jax_custom_ar._measure.timing import Case

Arrays = dict[str, Any]
# One rank's call: its own operands and the common ones, to its results.
Step = Callable[[Arrays, Arrays], Arrays]
# Each result's parts, by rank.
Fetched = dict[str, dict[int, np.ndarray]]

EPS = 1e-6
EXPERTS = 8
QUANTS: dict[str, Quant | None] = {
    "sum": None,
    "norm": None,
    "fp8": car.FP8(0.02),
    "nvfp4": car.NVFP4(0.004),
    "dynamic_fp8": car.DynamicFP8(),
    "mxfp8": car.MXFP8(),
}
# Relative errors on Gaussian rows: e4m3 gives 2.7%, e2m1 10%, and FP8 on the wire under 5.5%.
_ROUNDING = {"bfloat16": 0.015, "float16": 0.002, "float32": 1e-5}
_QUANT_ERROR = {"fp8": 0.035, "nvfp4": 0.12, "dynamic_fp8": 0.035, "mxfp8": 0.035}
_WIRE_ERROR = 0.055
_CHECKED_ROWS = 16
# Primes, so that rows seldom start at the same value. The steps are from the last dimension on.
_POOL, _STEPS = 1_000_003, (1, 67, 10_007, 100_003)
_F32 = jnp.float32


class WrongResult(Exception):
    """A contender did not compute what it was to be timed on."""


@functools.cache
def _pool(dtype: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_POOL, np.float32).astype(jnp.dtype(dtype))


@functools.lru_cache(maxsize=8)
def gaussian(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    """Standard normal values. Rows are overlapping views, as gigabytes take seconds to fill."""
    steps, start, pool = np.flip(_STEPS[: len(shape)]), seed * 104_729 % _POOL, _pool(dtype)
    values = np.tile(pool, (start + np.dot(shape, steps)) // _POOL + 1)[start:]
    return as_strided(values, shape, steps * values.itemsize, writeable=False)


@dataclasses.dataclass(frozen=True)
class Workload:
    """One call's shape and options. `pattern` is a key of `QUANTS`; "sum" is a plain all-reduce."""

    pattern: str
    world: int
    rows: int
    columns: int
    dtype: str = "bfloat16"
    source: str = "plain"
    keep_norm: bool = False
    sandwich: bool = False
    float32_residual: bool = False
    shard_residual: bool = False

    def __str__(self) -> str:
        flags = [name for name, value in vars(self).items() if value is True]
        words = [self.pattern, *flags, *{self.source} - {"plain"}]
        return f"{' '.join(words)} {self.dtype}[{self.rows}, {self.columns}] W={self.world}"

    @property
    def case(self) -> Case:
        return Case(self.pattern, self.world, self.rows, self.columns, self.dtype)

    @property
    def quant(self) -> Quant | None:
        return QUANTS[self.pattern]

    @property
    def nbytes(self) -> int:
        """The size of one rank's message."""
        return self.rows * self.columns * jnp.dtype(self.dtype).itemsize

    def own(self) -> Arrays:
        """The `[world, ...]` operands that every call of a chain reads."""
        world, rows, columns = self.world, self.rows, self.columns
        if self.source == "plain":
            return {"x": gaussian((world, rows, columns), self.dtype, 1)}
        rng = np.random.default_rng(1)
        weights = rng.uniform(0.1, 0.6, (world, rows, EXPERTS)).astype(np.float32)
        if self.source == "expert_sum":
            x = gaussian((world, EXPERTS, rows, columns), self.dtype, 1)
            return {"x": x, "weights": weights.transpose(0, 2, 1).copy()}
        order = np.stack([rng.permutation(rows * EXPERTS) for _ in range(world)])
        x = gaussian((world, EXPERTS * rows, columns), self.dtype, 1)
        return {"x": x, "weights": weights, "indices": order.reshape(weights.shape).astype("i4")}

    def common(self) -> Arrays:
        names = ("weight", "pre_weight") if self.sandwich else ("weight",)
        draws = np.random.default_rng(2).uniform(0.5, 1.5, (len(names), self.columns))
        return dict(zip(names, draws.astype(jnp.dtype(self.dtype)), strict=True))

    def carried(self) -> Arrays:
        """The `[world, ...]` operands that each call hands to the next."""
        if self.pattern == "sum":
            return {}
        return {"residual": self._on_ranks(self._residual())}

    def _residual(self) -> np.ndarray:
        dtype = "float32" if self.float32_residual else self.dtype
        return gaussian((self.rows, self.columns), dtype, 3)

    def _on_ranks(self, residual: np.ndarray) -> np.ndarray:
        if not self.shard_residual:
            return np.broadcast_to(residual, (self.world, *residual.shape))
        padded = np.pad(residual, ((0, -self.rows % self.world), (0, 0)))
        return padded.reshape(self.world, -1, self.columns)

    def tolerance(self, result: str, lossy: bool = False) -> float:
        """The relative error that a right result stays under."""
        quantised = _QUANT_ERROR[self.pattern] if result == "quant" else 0
        return _ROUNDING[self.dtype] + lossy * _WIRE_ERROR + quantised

    def check(self, results: Fetched, calls: int, lossy: bool = False) -> float:
        """The worst relative error after `calls` chained calls, on a sample of every rank's rows.

        Args:
          results: what the last call gave.
          calls: how often the sum has been added to the residual.
          lossy: whether the sum travelled as FP8.
        """
        rows = np.unique(np.linspace(0, self.rows - 1, _CHECKED_ROWS).astype(int))
        worst = 0.0
        for name, wanted in self._expected(rows, calls).items():
            limit = self.tolerance(name, lossy)
            for rank, part in results[name].items():
                if name == "residual" and self.shard_residual:
                    mine = rows // len(part) == rank
                    error = relative_error(part[rows[mine] % len(part)], wanted[mine])
                elif name == "quant":
                    scales = results["scales"][rank][rows] if "scales" in results else None
                    error = relative_error(self.dequantized(part[rows], scales), wanted)
                else:
                    error = relative_error(part[rows], wanted)
                if not error <= limit:
                    raise WrongResult(
                        f"{name} on rank {rank} is off by {error:.2g}, over the {limit:.2g} allowed"
                    )
                worst = max(worst, error)
        return worst

    def _expected(self, rows: np.ndarray, calls: int) -> Arrays:
        own, common = self.own(), {k: v.astype(float) for k, v in self.common().items()}
        x = own["x"]
        if self.source == "plain":
            total = x[:, rows].astype(float).sum(0)
        elif self.source == "expert_sum":
            total = np.einsum(
                "wem,wemh->mh", own["weights"][..., rows], x[:, :, rows].astype(float)
            )
        else:
            picked = np.stack([a[i[rows]] for a, i in zip(x, own["indices"], strict=True)])
            total = np.einsum("wme,wmeh->mh", own["weights"][:, rows], picked.astype(float))
        if self.pattern == "sum":
            return {"sum": total}

        def norm(v: np.ndarray, weight: np.ndarray) -> np.ndarray:
            return v / np.sqrt(np.mean(v * v, -1, keepdims=True) + EPS) * weight

        if self.sandwich:
            total = norm(total, common["pre_weight"])
        z = self._residual()[rows].astype(float) + calls * total
        outputs = ["quant"] * bool(self.quant) + ["norm"] * (self.keep_norm or not self.quant)
        return {"residual": z} | dict.fromkeys(outputs, norm(z, common["weight"]))

    def dequantized(self, codes: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
        values = codes.astype(np.float32) * getattr(self.quant, "scale", 1)
        if scales is None:
            return values
        return values * np.repeat(scales.astype(np.float32), self.columns // scales.shape[1], 1)


def relative_error(got: np.ndarray, wanted: np.ndarray) -> float:
    if not wanted.size:
        return 0.0
    return math.sqrt(
        np.sum((got.astype(float) - wanted.astype(float)) ** 2) / np.sum(wanted.astype(float) ** 2)
    )


def run_once(ranks: Ranks, work: Workload, step: Step) -> Fetched:
    own, common = ranks.put(work.own() | work.carried()), ranks.put(work.common(), common=True)
    return {name: ranks.fetch(a) for name, a in jax.jit(ranks.map(step))(own, common).items()}


def _source(work: Workload, own: Arrays) -> Any:
    if work.source == "expert_sum":
        return car.ExpertSum(own["x"], own["weights"])
    if work.source == "expert_gather":
        return car.ExpertGather(own["x"], own["indices"], own["weights"])
    return own["x"]


def _xla_source(work: Workload, own: Arrays) -> jax.Array:
    x = own["x"]
    if work.source == "expert_sum":
        return (own["weights"][..., None] * x.astype(_F32)).sum(0).astype(x.dtype)
    if work.source == "expert_gather":
        picked = x.at[own["indices"]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return (own["weights"][..., None] * picked.astype(_F32)).sum(1).astype(x.dtype)
    return x


def fused(work: Workload, strategy: str = "auto", xla_source: bool = False) -> Step:
    """Our one call. With `xla_source`, XLA sums the experts first."""

    def step(own: Arrays, common: Arrays) -> Arrays:
        x = _xla_source(work, own) if xla_source else _source(work, own)
        if work.pattern == "sum":
            return {"sum": car.all_reduce(x, AXIS, strategy=strategy)}
        options: Arrays = dict(common, residual=own["residual"], eps=EPS, quant=work.quant)
        options["keep_norm"] = work.keep_norm
        if work.world == 1:
            out = car.rms_norm(x, **options)
        else:
            options["shard_residual"] = work.shard_residual
            out = car.all_reduce_rms_norm(x, AXIS, strategy=strategy, **options)
        return {name: value for name, value in vars(out).items() if value is not None}

    return step


def unfused(work: Workload, strategy: str | None = None) -> Step:
    """XLA's code for the same formula, after `psum` or, given a strategy, our plain all-reduce."""

    def step(own: Arrays, common: Arrays) -> Arrays:
        x = _xla_source(work, own)
        if work.world > 1:
            x = car.all_reduce(x, AXIS, strategy=strategy) if strategy else lax.psum(x, AXIS)
        if work.pattern == "sum":
            return {"sum": x}
        if work.sandwich:
            x = xla_rms_norm(x, common["pre_weight"], x.dtype)
        z = x + own["residual"]
        y = xla_rms_norm(z, common["weight"], x.dtype)
        return {"residual": z} | ({"norm": y} if work.keep_norm else {}) | _xla_quantize(work, y)

    return step


def xla_rms_norm(v: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    v = v.astype(_F32)
    return (v * lax.rsqrt(jnp.mean(v * v, -1, keepdims=True) + EPS) * weight).astype(dtype)


def _xla_quantize(work: Workload, y: jax.Array) -> Arrays:
    """As a model would write it, with no fixed order of sums to slow XLA down."""
    if work.quant is None:
        return {"norm": y}
    fmt, gain = work.quant.format, 1 / getattr(work.quant, "scale", 1)

    def narrow(values: jax.Array, dtype: Any) -> jax.Array:
        largest = float(jnp.finfo(dtype).max)
        return jnp.clip(values, -largest, largest).astype(dtype)

    if fmt.kind == "fp8":
        return {"quant": narrow(y.astype(_F32) * gain, fmt.code_dtype)}
    blocks = y.astype(_F32).reshape(work.rows, fmt.blocks(work.columns), -1) * gain
    scales = jnp.abs(blocks).max(-1) / float(jnp.finfo(fmt.code_dtype).max)
    if fmt.kind == "mxfp8":
        scales = ((scales.view(jnp.int32) + 0x7FFFFF) >> 23).astype(jnp.uint8).view(fmt.scale_dtype)
    elif fmt.kind == "nvfp4":
        scales = narrow(scales, fmt.scale_dtype)
    scales = lax.optimization_barrier(scales)  # Or XLA drops their rounding, and stores both.
    divisor = scales.astype(_F32)[..., None]
    codes = narrow(blocks * jnp.where(divisor > 0, 1 / divisor, 0), fmt.code_dtype)
    return {"quant": codes.reshape(y.shape), "scales": scales}
