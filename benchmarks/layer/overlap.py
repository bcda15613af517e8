"""A call beside independent work, whole and as a start and its finish."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_custom_ar as car
from benchmarks import programs
from benchmarks.layer.forms import WORLD, Layer

_AXIS = "ranks"


def _whole(x: Array, h: Array, w: Layer) -> tuple[Any, Array]:
    out = car.all_reduce_rms_norm(x, _AXIS, weight=w["first"], strategy="one_shot")
    norm, h = lax.optimization_barrier((out.norm, h))
    return lax.optimization_barrier((norm, (h @ w["down"].T) @ w["down"]))


def _in_two(x: Array, h: Array, w: Layer) -> tuple[Any, Array]:
    pending, h = car.all_reduce_start(x, _AXIS, before=h, strategy="one_shot")
    h = (h @ w["down"].T) @ w["down"]
    return car.all_reduce_rms_norm_finish(pending, after=h, weight=w["first"]).norm, h


def measure(layers: list[Layer], rows: int, rounds: int, trips: int) -> dict[str, programs.Time]:
    """A start's message is never held back, so its time is that of a link which the work hides."""
    x = jax.random.normal(jax.random.key(0), (WORLD, rows, len(layers[0]["first"])), jnp.bfloat16)

    def build(step: Callable[..., Any]) -> Callable[[], Any]:
        def on_rank(x: Array, h: Array, layers: list[Layer]) -> Any:
            def trip(_: int, state: Any) -> Any:
                for w in layers:
                    x, h = step(*state, w)
                    state = x, jnp.tanh(h)
                return state

            return lax.fori_loop(0, trips, trip, (x, h))

        program = jax.jit(jax.vmap(on_rank, (0, None, None), axis_name=_AXIS))
        return lambda: program(x, x[0], layers)

    runs = {"whole": build(_whole), "start and finish": build(_in_two)}
    return programs.race(runs, rounds, 2, trips * len(layers))
