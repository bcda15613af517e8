"""Finds `clip(norm / scale, -448, 448).astype(float8_e4m3fn)`."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._fuse._graph import CAST, Graph, Miss, dtype, is_rounding, shape
from jax_custom_ar._fuse._program import Step, Value

LIMIT = 448.0
_ON_THE_WAY = ("mul", "div", "max", "min", "clamp")


@dataclasses.dataclass(frozen=True)
class Fp8:
    """`codes` is the norm divided by `scale`, or multiplied by it if `inverse`."""

    codes: Var
    scale: Value | None
    inverse: bool


def _casts_after(graph: Graph, values: Sequence[Var]) -> list[Step]:
    pending, casts = list(values), set()
    seen = set(pending)
    while pending:
        for step in graph.users[pending.pop()]:
            if step.name == CAST and dtype(step.outputs[0]) == jnp.float8_e4m3fn:
                casts.add(step)
            elif (is_rounding(step) or step.name in _ON_THE_WAY) and step.outputs[0] not in seen:
                seen.add(step.outputs[0])
                pending.append(step.outputs[0])
    return sorted(casts, key=graph.position.__getitem__)


def _unclipped(graph: Graph, value: Value) -> Value:
    bounds: dict[str, float | None] = {}
    while step := graph.maker(value := graph.behind(value, is_rounding), "max", "min", "clamp"):
        if step.name == "clamp" and not bounds:
            low, value, high = step.inputs
            bounds = {"max": graph.constant(low), "min": graph.constant(high)}
        elif (
            step.name in bounds or step.name == "clamp" or not (parts := graph.split_constant(step))
        ):
            break
        else:
            value, bounds[step.name] = parts
    if bounds != {"max": -LIMIT, "min": LIMIT}:
        raise Miss("it does not follow a clip to -448..448, where the kernel saturates")
    return value


def find_fp8(graph: Graph, norms: Sequence[Var]) -> Fp8 | None:
    """The first FP8 cast of any of `norms`, which are equal. Raises if it is not the kernel's."""
    casts = _casts_after(graph, norms)
    if not casts:
        return None
    codes = casts[0].outputs[0]
    if shape(codes) != shape(norms[0]):
        raise Miss("it is of a broadcast of the norm")

    def is_norm(value: Value) -> bool:
        value = graph.behind(value, lambda step: is_rounding(step) and step.outputs[0] not in norms)
        return isinstance(value, Var) and value in norms

    scaled = _unclipped(graph, casts[0].inputs[0])
    if is_norm(scaled):
        return Fp8(codes, None, False)
    if step := graph.maker(scaled, "mul", "div"):
        for norm, other in [step.inputs] + [step.inputs[::-1]] * (step.name == "mul"):
            if is_norm(norm) and (scale := graph.scalar(other)) is not None:
                return Fp8(codes, scale, step.name == "mul")
    raise Miss("the norm is not scaled by one scalar")
