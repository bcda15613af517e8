"""Finds a cast of the norm to float8_e4m3fn, with a given scale or one for each row or group."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._fuse.match._statistics import keeps_rows
from jax_custom_ar._ir._graph import CAST, Graph, Miss, dtype, is_reshape, is_rounding, shape
from jax_custom_ar._ir._program import Step, Value, variables

LIMIT = 448.0
ROWS_FILLED = "codes for each row"  # a made-up step, on the norm and its rows' largest magnitudes
_NO_CLIP = "it does not follow a clip to -448..448, where the kernel saturates"
_ON_THE_WAY = ("mul", "div", "max", "min", "clamp")
# Other groups take the general kernel in some dtype, which is slower than a separate cast.
_GROUPS = (8, 16, 32, 64, 128)

_Skips = Callable[[Step], bool]


@dataclasses.dataclass(frozen=True)
class Fp8:
    """`codes` is the norm divided by `scale`, or multiplied by it if `inverse`.

    With `largest`, each row's largest magnitude, every row is instead scaled to fill the format.
    With `group` as well, that many columns take the place of a row. Both results have the norm's
    leading dimensions, and `codes` may have its columns cut into groups.
    With `floor`, the model raises `largest` to that at once, and so the call may give it raised.
    """

    codes: Var
    scale: Value | None = None
    inverse: bool = False
    largest: Var | None = None
    group: int | None = None
    floor: float = 0.0

    @property
    def results(self) -> tuple[Var, ...]:
        return (self.codes,) if self.largest is None else (self.codes, self.largest)


def _is_regrouped(value: Value, norm: Var) -> bool:
    """Whether `value` has the shape of `norm`, or that with its columns cut into groups."""
    *rows, columns = shape(norm)
    rest = shape(value)[len(rows) :]
    return (
        [*shape(value)[: len(rows)]] == rows and len(rest) in (1, 2) and math.prod(rest) == columns
    )


def _casts_after(graph: Graph, values: Sequence[Var], keeps: _Skips) -> list[Step]:
    pending, casts = list(values), set()
    seen = set(pending)
    while pending:
        for step in graph.users[pending.pop()]:
            if step.name in (CAST, ROWS_FILLED) and dtype(step.outputs[0]) == jnp.float8_e4m3fn:
                casts.add(step)
            elif (keeps(step) or step.name in _ON_THE_WAY) and step.outputs[0] not in seen:
                seen.add(step.outputs[0])
                pending.append(step.outputs[0])
    return sorted(casts, key=graph.position.__getitem__)


def _unclipped(graph: Graph, value: Value, keeps: _Skips) -> tuple[Value, bool]:
    """What was clipped, and whether that was to the format's range. Raises if to another."""
    bounds: dict[str, float | None] = {}
    while step := graph.maker(value := graph.behind(value, keeps), "max", "min", "clamp"):
        if step.name == "clamp" and not bounds:
            low, value, high = step.inputs
            bounds = {"max": graph.constant(low), "min": graph.constant(high)}
        elif (
            step.name in bounds or step.name == "clamp" or not (parts := graph.split_constant(step))
        ):
            break
        else:
            value, bounds[step.name] = parts
    if bounds and bounds != {"max": -LIMIT, "min": LIMIT}:
        raise Miss(_NO_CLIP)
    return value, bool(bounds)


def _unless_zero(graph: Graph, step: Step) -> Value | None:
    """The `s` of `s + (s == 0)` or `where(s == 0, 1, s)`."""
    if step.name == "add":
        kept, test = step.inputs[0], graph.behind(step.inputs[1], lambda s: s.name == CAST)
    elif step.name == "select_n" and graph.constant(step.inputs[-1]):
        test, kept = step.inputs[:2]
    else:
        return None
    equal = graph.maker(test, "eq")
    parts = graph.split_constant(equal) if equal else None
    return (
        kept if parts and parts[1] == 0 and graph.origin(parts[0]) is graph.origin(kept) else None
    )


class _RowScale(NamedTuple):
    """`max(largest, floor) ** power * factor`, where `largest` is each row's largest magnitude."""

    largest: Var
    power: int = 1
    factor: float = 1.0
    floor: float = 0.0


def _row_scale(graph: Graph, value: Value, is_norm: Callable[[Value], bool]) -> _RowScale | None:
    step = graph.maker(graph.behind(value, keeps_rows))
    if step is None:
        return None
    if step.name == "reduce_max":
        magnitude = graph.maker(graph.behind(step.inputs[0], is_rounding), "abs")
        last = tuple(step.params["axes"]) == (len(shape(step.inputs[0])) - 1,)
        fits = magnitude and last and is_norm(magnitude.inputs[0])
        return _RowScale(step.outputs[0]) if fits else None
    if (guarded := _unless_zero(graph, step)) is not None:
        return _row_scale(graph, guarded, is_norm)
    parts = graph.split_constant(step) if step.name in ("mul", "div", "max") else None
    if not parts or not parts[1] or not (found := _row_scale(graph, parts[0], is_norm)):
        return None
    (largest, power, factor, floor), number = found, parts[1]
    if dtype(step.outputs[0]) == jnp.float16:
        raise Miss("its scales are computed in float16, where small ones lose their precision")
    if step.name == "max":
        before = graph.between([largest], variables(parts[:1])).steps
        alone = all(map(graph.has_one_use, (largest, *(s.outputs[0] for s in before))))
        fits = power == 1 and factor > 0 and number / factor <= LIMIT and alone
        return found._replace(floor=max(floor, number / factor)) if fits else None
    if step.name == "mul":
        return found._replace(factor=factor * number)
    if parts[0] is step.inputs[0]:
        return found._replace(factor=factor / number)
    return found._replace(power=-power, factor=number / factor)


def _group(graph: Graph, largest: Var, aligned: Value, columns: int) -> int | None:
    """How many columns share each of `largest`, which is spread over the last axis of `aligned`."""
    reduction = graph.maker(largest)
    assert reduction is not None
    groups = shape(reduction.inputs[0])
    if groups != shape(aligned):
        raise Miss("its scales are not applied to the columns that they come from")
    if groups[-1] != columns and groups[-1] not in _GROUPS:
        raise Miss(f"its groups of {groups[-1]} columns are not a power of two from 8 to 128")
    return None if groups[-1] == columns else groups[-1]


def find_fp8(graph: Graph, norms: Sequence[Var]) -> Fp8 | None:
    """The first FP8 cast of any of `norms`, which are equal. Raises if it is not the kernel's."""

    def keeps(step: Step) -> bool:
        ends = (*step.inputs[:1], *step.outputs)
        regroups = is_reshape(step) and all(_is_regrouped(end, norms[0]) for end in ends)
        return regroups or is_rounding(step)

    def is_norm(value: Value) -> bool:
        value = graph.behind(value, lambda step: keeps(step) and step.outputs[0] not in norms)
        return isinstance(value, Var) and value in norms

    casts = _casts_after(graph, norms, keeps)
    if not casts:
        return None
    codes, columns = casts[0].outputs[0], shape(norms[0])[-1]
    if not _is_regrouped(codes, norms[0]):
        raise Miss("it is of a broadcast of the norm")
    if casts[0].name == ROWS_FILLED and is_norm(casts[0].inputs[0]):
        rows, largest = variables(casts[0].inputs)
        group, floor = _group(graph, largest, rows, columns), casts[0].params["floor"]
        return Fp8(codes, largest=largest, group=group, floor=floor)
    scaled, clipped = _unclipped(graph, casts[0].inputs[0], keeps)
    given = Fp8(codes) if is_norm(scaled) else None
    step = graph.maker(scaled, "mul", "div")
    for norm, other in [step.inputs] + [step.inputs[::-1]] * (step.name == "mul") if step else []:
        if step is None or not is_norm(norm):
            continue
        inverse = step.name == "mul"
        spread = graph.behind(other, keeps)  # `jnp.repeat` broadcasts to groups, and joins them
        if found := _row_scale(graph, spread, is_norm):
            largest, power, factor, floor = found
            gain = factor if inverse else 1 / factor
            if power == (-1 if inverse else 1) and math.isclose(gain, LIMIT, rel_tol=1e-6):
                aligned = spread if shape(other) == shape(norm) else norm
                group = _group(graph, largest, aligned, columns)
                return Fp8(codes, largest=largest, group=group, floor=floor)
        if (scale := graph.scalar(other)) is not None:
            given = Fp8(codes, scale, inverse)
    if given is None:
        raise Miss(
            "the norm is not scaled by one scalar, or each row or group by its largest "
            "magnitude / 448"
        )
    if not clipped:
        raise Miss(_NO_CLIP)
    return given
