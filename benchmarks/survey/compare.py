"""One model's process. It takes the model's name, its checkout and a file for the `Comparison`."""

import collections
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_custom_ar as car
from benchmarks.survey.adapters import Program
from benchmarks.survey.catalogue import MODELS
from jax_custom_ar._fuse import _compiled


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A step without and with `fuse`. In a loop, one collective stands for every iteration.

    Attributes:
      before, after: how many collectives of each kind the compiled program has.
      fused, missed: a line of the report for each sum.
      difference: the largest between the two results.
      magnitude: the largest in the result without `fuse`.
      before_norm: how many of `missed` a norm follows.
    """

    before: dict[str, int]
    after: dict[str, int]
    fused: list[str]
    missed: list[str]
    difference: float
    magnitude: float
    before_norm: int = 0


def _varied(weights: Any) -> Any:
    """Norm weights start as ones and biases as zeros, which would hide the loss of either."""
    rng = np.random.default_rng(0)

    def vary(weight: jax.Array) -> jax.Array:
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            return weight
        values = np.array(weight, np.float32)
        if not values.size or np.ptp(values):
            return weight
        values += 0.2 * np.where(values, values, 1) * rng.uniform(-1, 1, values.shape)
        return jax.device_put(values.astype(weight.dtype), weight.sharding)

    return jax.tree.map(vary, weights)


def _run(step: Callable[..., Any], args: tuple[Any, ...]) -> tuple[dict[str, int], np.ndarray]:
    program = step.lower(*args).compile()  # type: ignore[attr-defined]
    kinds = collections.Counter(c.kind for c in _compiled.collectives(program.as_text()))
    leaves = jax.tree.leaves(program(*args)[0])
    return dict(kinds), np.concatenate([np.asarray(leaf, np.float32).ravel() for leaf in leaves])


def compare(program: Program) -> Comparison:
    args = _varied(program.weights), *program.inputs
    step = jax.jit(program.step)
    with jax.set_mesh(program.mesh):
        before, wanted = _run(step, args)
        after, got = _run(fused := car.fuse(step), args)
        report = fused.report(*args)
    sites = [*map(str, report.fused)], [*map(str, report.missed)]
    sizes = float(abs(got - wanted).max()), float(abs(wanted).max())
    return Comparison(before, after, *sites, *sizes, sum(s.before_norm for s in report.missed))


if __name__ == "__main__":
    name, checkout, path = sys.argv[1:]
    comparison = compare(MODELS[name].build(Path(checkout)))
    Path(path).write_text(json.dumps(dataclasses.asdict(comparison)))
