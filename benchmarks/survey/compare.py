"""One model's process. It takes the model's name, its checkout and a file for the `Comparison`."""

import collections
import dataclasses
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

import jax_custom_ar as car
from benchmarks.survey.adapters import TOKEN_FACTOR, Program
from benchmarks.survey.catalogue import MODELS
from jax_custom_ar._fuse import _compiled


class Training(TypedDict):
    """What is known of a training step alone. An error is relative, in the Euclidean norm."""

    loss_error: float
    gradient_error: float  # of the one array of weights where it is largest
    worst_gradient: str  # that array
    activation_bytes: int  # of the collectives on the tensor axis, as are the next two
    bytes_ours: int  # the part of those that our calls exchange
    other_bytes: int  # of weights and their gradients
    memory: float  # XLA's arguments, results and temporaries with `fuse`, over that without
    compiling: float  # the same for the processor's time to trace and compile


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A step without and with `fuse`. In a loop, one collective stands for every iteration.

    Attributes:
      before, after: how many collectives of each kind the compiled program has.
      fused, missed: a line of the report for each sum.
      difference: the largest between the two results, which for a training step are gradients.
      magnitude: the largest in the result without `fuse`.
      before_norm: how many of `missed` a norm follows.
      report: all that `fuse` reports.
    """

    before: dict[str, int]
    after: dict[str, int]
    fused: list[str]
    missed: list[str]
    difference: float
    magnitude: float
    before_norm: int = 0
    report: str = ""
    training: Training | None = None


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


class _Run(NamedTuple):
    kinds: dict[str, int]
    result: dict[str, np.ndarray]  # by each leaf's path
    memory: int
    seconds: float


def _run(step: Any, args: tuple[Any, ...]) -> _Run:
    jax.clear_caches()
    start = time.process_time()  # which other work on the machine changes little
    program = step.lower(*args).compile()
    seconds = time.process_time() - start
    kinds = collections.Counter(c.kind for c in _compiled.collectives(program.as_text()))
    leaves = jax.tree.leaves_with_path(program(*args)[0])
    result = {jax.tree_util.keystr(path): np.asarray(leaf, np.float32) for path, leaf in leaves}
    # For CPUs, `peak_memory_in_bytes` leaves out the temporaries.
    sizes = program.memory_analysis()
    memory = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return _Run(dict(kinds), result, memory, seconds)


def _training(before: _Run, after: _Run, sites: Sequence[Any], axis: str) -> Training:
    def error(name: str) -> float:
        difference = np.linalg.norm(after.result[name] - before.result[name])
        return float(difference and difference / np.linalg.norm(before.result[name]))

    loss, *gradients = before.result
    worst = gradients[np.argmax([error(name) for name in gradients])]  # a NaN comes first
    sizes = {"ours": 0, "xla": 0, "other": 0}
    for site in sites:
        if axis in site.axes:
            kind = "other" if site.nbytes % TOKEN_FACTOR else site.exchanged_by
            sizes[kind] += site.nbytes * site.count
    return Training(
        loss_error=error(loss),
        gradient_error=error(worst),
        worst_gradient=worst.removeprefix("[1]"),
        activation_bytes=sizes["ours"] + sizes["xla"],
        bytes_ours=sizes["ours"],
        other_bytes=sizes["other"],
        memory=after.memory / before.memory,
        compiling=after.seconds / before.seconds,
    )


def compare(program: Program) -> Comparison:
    args = _varied(program.weights), *program.inputs
    step, axis = jax.jit(program.step), program.tensor_axis
    with jax.set_mesh(program.mesh):
        if axis:
            step.lower(*args)  # so that neither time has the imports of a first trace
        before, after = _run(step, args), _run(fused := car.fuse(step), args)
        report = fused.report(*args)
    # A loss would hide that every gradient is zero.
    wanted, got = (
        np.concatenate([*map(np.ravel, run.result.values())][bool(axis) :])
        for run in (before, after)
    )
    return Comparison(
        before.kinds,
        after.kinds,
        fused=[*map(str, report.fused)],
        missed=[*map(str, report.missed)],
        difference=float(abs(got - wanted).max()),
        magnitude=float(abs(wanted).max()),
        before_norm=sum(site.before_norm for site in report.missed),
        report=str(report),
        training=_training(before, after, report.collectives, axis) if axis else None,
    )


if __name__ == "__main__":
    name, checkout, path = sys.argv[1:]
    jax.config.update("jax_enable_compilation_cache", False)  # MaxText would use one
    comparison = compare(MODELS[name].build(Path(checkout)))
    Path(path).write_text(json.dumps(dataclasses.asdict(comparison)))
