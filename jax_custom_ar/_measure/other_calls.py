"""The calls that are not an all-reduce of one array, each beside its spelling in `lax`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_custom_ar as car
from jax_custom_ar._measure.ranks import AXIS, Ranks
from jax_custom_ar._measure.workloads import WrongResult, gaussian, relative_error

LEAVES = 64
_TOLERANCE = 0.02
Step = Callable[..., Any]


class Pair(NamedTuple):
    """`reads` names the arrays of `inputs` that both take. Ours also takes a strategy."""

    reads: tuple[str, ...]
    ours: Step
    xla: Step


def inputs(world: int, rows: int, columns: int, names: Iterable[str]) -> dict[str, Any]:
    """Every rank's arrays of these names, for a message of `rows`, which the ranks can share."""

    def drawn(seed: int, *shape: int) -> np.ndarray:
        return gaussian((world, *shape), "bfloat16", seed)

    makers: dict[str, Callable[[], Any]] = {
        "x": lambda: drawn(1, rows, columns),
        "share": lambda: drawn(2, rows // world, columns),
        "residual": lambda: drawn(3, rows // world, columns),
        "weight": lambda: drawn(4, columns),
        "leaves": lambda: np.array_split(drawn(1, rows * columns), LEAVES, axis=1),
        "heads": lambda: [drawn(5, rows, columns // 4), drawn(6, rows, columns // 16)],
    }
    return {name: makers[name]() for name in names}


def _unit(v: jax.Array, total: Callable[[jax.Array], jax.Array] = lambda own: own) -> jax.Array:
    wide = v.astype(jnp.float32)
    return wide * lax.rsqrt(total(jnp.mean(wide * wide, -1, keepdims=True)) + 1e-6)


def _norm(x: jax.Array, a: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    z = x + a["residual"]
    return (_unit(z) * a["weight"].astype(jnp.float32)[None]).astype(z.dtype), z


def _norm_then_gather(a: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    y, z = _norm(a["share"], a)
    return lax.all_gather(y, AXIS, tiled=True), z


def _fused(call: Callable[..., car.NormOutput], x: str) -> Step:
    def step(a: dict[str, Any], **how: str) -> Any:
        out = call(a[x], AXIS, residual=a["residual"], weight=a["weight"], **how)
        return out.norm, out.residual

    return step


PAIRS = {
    "reduce_scatter": Pair(
        ("x",),
        lambda a, **how: car.reduce_scatter(a["x"], AXIS, tiled=True, **how),
        lambda a: lax.psum_scatter(a["x"], AXIS, tiled=True),
    ),
    "reduce_scatter_rms_norm": Pair(
        ("x", "residual", "weight"),
        _fused(car.reduce_scatter_rms_norm, "x"),
        lambda a: _norm(lax.psum_scatter(a["x"], AXIS, tiled=True), a),
    ),
    "all_gather": Pair(
        ("share",),
        lambda a, **how: car.all_gather(a["share"], AXIS, tiled=True, **how),
        lambda a: lax.all_gather(a["share"], AXIS, tiled=True),
    ),
    "rms_norm_all_gather": Pair(
        ("share", "residual", "weight"), _fused(car.rms_norm_all_gather, "share"), _norm_then_gather
    ),
    "sharded_rms_norm": Pair(
        ("heads",),
        lambda a, **_: car.sharded_rms_norm(a["heads"], AXIS),
        lambda a: [_unit(v, lambda own: lax.pmean(own, AXIS)).astype(v.dtype) for v in a["heads"]],
    ),
    "leaves": Pair(
        ("leaves",),
        lambda a, **how: car.all_reduce(a["leaves"], AXIS, **how),
        lambda a: lax.psum(a["leaves"], AXIS),
    ),
}


def check(ranks: Ranks, step: Step, reference: Step, arrays: dict[str, Any]) -> None:
    """Raises unless `step` gives what `reference` does under `vmap`, which needs no link."""

    def results(on: Ranks, run: Step) -> list[dict[int, np.ndarray]]:
        found = jax.jit(on.map(lambda own, _: run(own)))(on.put(arrays), None)
        return [on.fetch(array) for array in jax.tree.leaves(found)]

    pairs = zip(results(ranks, step), results(Ranks(ranks.world), reference), strict=True)
    error = np.max(
        [relative_error(got[rank], wanted[rank]) for got, wanted in pairs for rank in got]
    )
    if not error <= _TOLERANCE:
        raise WrongResult(f"a result is off by {error:.2g}")
