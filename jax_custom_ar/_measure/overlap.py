"""Checks and times prefill layers under `fuse`, with their exchanges in turn and beside matmuls."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_custom_ar as car
from jax_custom_ar._base import _config, _native
from jax_custom_ar._measure.clocks import Stopwatch
from jax_custom_ar._measure.ranks import AXIS, Ranks
from jax_custom_ar._measure.workloads import WrongResult, gaussian, relative_error, xla_rms_norm

IN_TURN, HIDDEN, BY_XLA = "in turn", "beside matmuls", "without fuse"
_LAYERS, _TOLERANCE = 4, 0.02
_Step = Callable[..., Any]


def _layers(own: tuple[jax.Array, ...], x: jax.Array) -> jax.Array:
    """They share their weights. Reversing the rows stands for attention, which needs them all."""
    qkv, out, up, down = own
    for _ in range(_LAYERS):
        for first, second, order in (qkv, out, -1), (up, down, 1):
            inner = jnp.tanh(xla_rms_norm(x, jnp.ones(x.shape[-1], x.dtype), x.dtype) @ first)
            x += lax.psum((inner[::-1] if order < 0 else inner) @ second, AXIS)
    return x


def _weights(world: int, columns: int) -> tuple[np.ndarray, ...]:
    """In the proportions of a Llama's, where the gate is a part of the MLP's features."""
    heads, features = (max(n // world // 128, 1) * 128 for n in (columns, 5 * columns))
    shapes = (columns, heads), (heads, columns), (columns, features), (features, columns)
    drawn = (gaussian((world, *shape), "bfloat16", seed) for seed, shape in enumerate(shapes))
    return tuple((w * w.shape[1] ** -0.5).astype(w.dtype) for w in drawn)


def layer_us(
    ranks: Ranks, rows: int, columns: int, rounds: int, with_psum: bool
) -> dict[str, float]:
    """The median of a layer each way. Raises WrongResult unless all agree with the first."""
    own = ranks.put(_weights(ranks.world, columns))
    x = ranks.put(gaussian((rows, columns), "bfloat16", 4), common=True)

    def compiled(setting: str, wrap: Callable[[_Step], _Step]) -> Any:
        with _config.overridden(OVERLAP=setting):
            return jax.jit(ranks.map(wrap(_layers), check_vma=True)).lower(own, x).compile()

    def fused(step: _Step) -> _Step:
        return car.fuse(step, strategy="two_shot")

    programs = {IN_TURN: compiled("0", fused), HIDDEN: compiled("1", fused)}
    if with_psum:
        programs[BY_XLA] = compiled("0", lambda step: step)
    if _native.START_TARGET not in programs[HIDDEN].as_text():
        raise WrongResult("no exchange runs beside a matmul")
    results = {name: ranks.fetch(program(own, x)) for name, program in programs.items()}
    for name, by_rank in results.items():
        error = np.max([relative_error(got, results[IN_TURN][r]) for r, got in by_rank.items()])
        if not error <= _TOLERANCE:
            raise WrongResult(f"the result {name} differs from that {IN_TURN} by {error:.2g}")

    def watch(program: Any) -> Stopwatch:
        def run(long: bool, times: int) -> Any:
            return [program(own, x) for _ in range(times * long)][-1:]

        return Stopwatch(run, ranks, 4, _LAYERS, host_clock=True)

    watches = {name: watch(program) for name, program in programs.items()}
    samples = [{name: own.sample()["host"] for name, own in watches.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in watches}
