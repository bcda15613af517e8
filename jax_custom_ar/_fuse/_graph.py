"""Questions about a program's values: where one came from, and what it is a spelling of."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._fuse._program import Program, Step, Value, sums_in, variables

CAST = "convert_element_type"
_RELABELS = ("pvary", "name", "copy")


class Miss(Exception):
    """Why a chain cannot be fused."""


def shape(value: Value) -> tuple[int, ...]:
    return value.aval.shape  # type: ignore[attr-defined]


def dtype(value: Value) -> Any:
    return value.aval.dtype  # type: ignore[attr-defined]


def holds(wide: Any, narrow: Any) -> bool:
    """Whether every value of the dtype `narrow` is one of `wide`."""
    return narrow in FLOATS and wide in (narrow, jnp.float32)


def is_exact(step: Step) -> bool:
    """Whether the step only changes the type of its input."""
    if step.name == CAST:
        return holds(dtype(step.outputs[0]), dtype(step.inputs[0]))
    return step.name in _RELABELS


def is_rounding(step: Step) -> bool:
    """Whether the step gives its input back, up to rounding."""
    if step.name == CAST:
        return dtype(step.inputs[0]) in FLOATS and dtype(step.outputs[0]) in FLOATS
    return step.name in _RELABELS


def is_reshape(step: Step) -> bool:
    """Whether the step keeps its input's elements, and their order."""
    if step.name == "broadcast_in_dim":
        in_order = list(dims := step.params["broadcast_dimensions"]) == sorted(dims)
        return in_order and math.prod(shape(step.inputs[0])) == math.prod(shape(step.outputs[0]))
    return step.name == "squeeze" or (step.name == "reshape" and step.params["dimensions"] is None)


def is_layout(step: Step) -> bool:
    """Whether the step reshapes or broadcasts."""
    return is_reshape(step) or step.name == "broadcast_in_dim"


def _keeps_columns(step: Step) -> bool:
    if not is_layout(step):
        return is_exact(step)
    before, after = shape(step.inputs[0]), shape(step.outputs[0])
    last_stays = is_reshape(step) or len(after) - 1 in step.params["broadcast_dimensions"][-1:]
    return last_stays and before[-1:] == after[-1:]


class Graph:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.position = {step: index for index, step in enumerate(program.steps)}
        self._maker = {var: step for step in program.steps for var in step.outputs}
        self.users: dict[Var, list[Step]] = collections.defaultdict(list)
        for step in program.steps:
            for var in dict.fromkeys(variables(step.inputs)):
                self.users[var].append(step)

    def maker(self, value: Value, *names: str) -> Step | None:
        """The step that makes `value`, if it is one of `names` or none are given."""
        step = self._maker.get(value) if isinstance(value, Var) else None
        return step if step and (not names or step.name in names) else None

    def behind(self, value: Value, skips: Callable[[Step], bool]) -> Value:
        """Follows first inputs back through the steps that `skips` accepts."""
        while (step := self.maker(value)) and skips(step):
            value = step.inputs[0]
        return value

    def origin(self, value: Value) -> Value:
        """The earliest value that is exactly `value`. Flax subtracts a mean of zero."""
        return self.behind(value, lambda step: is_exact(step) or self.subtracts_zero(step))

    def subtracts_zero(self, step: Step) -> bool:
        if step.name != "sub" or shape(step.inputs[0]) != shape(step.outputs[0]):
            return False
        return self.constant(step.inputs[1]) == 0

    def constant(self, value: Value) -> float | None:
        """The one number that fills `value`, if it is known while tracing."""
        step = self.maker(value)
        if step is None:
            known = isinstance(value, Literal) and not shape(value) and dtype(value).kind != "c"
            return float(value.val) if known and isinstance(value, Literal) else None
        moves = is_layout(step) or step.name in _RELABELS
        casts = step.name in (CAST, "neg") and dtype(value) in FLOATS
        if not (moves or casts) or (number := self.constant(step.inputs[0])) is None:
            return None
        return float(np.asarray(-number if step.name == "neg" else number).astype(dtype(value)))

    def scalar(self, value: Value) -> Value | None:
        """The one-element array that `value` is a broadcast of."""
        base = self.behind(value, lambda step: is_exact(step) or is_layout(step))
        return base if math.prod(shape(base)) == 1 else None

    def vector(self, value: Value, columns: int) -> Value | None:
        """The array of one number a column that `value` repeats in every row."""
        base = self.behind(value, _keeps_columns)
        return base if shape(base)[-1:] == (columns,) == (math.prod(shape(base)),) else None

    def split_constant(self, step: Step) -> tuple[Value, float] | None:
        """The variable and the constant of a step on two inputs in either order."""
        for value, other in (step.inputs, step.inputs[::-1]):
            if (number := self.constant(other)) is not None:
                return value, number
        return None

    def needed_after(self, start: Step, values: Iterable[Value]) -> list[Step]:
        """The steps from `start` on that `values` depend on, in order."""
        found: set[Step] = set()
        pending = list(values)
        while pending:
            step = self.maker(pending.pop())
            if step and step not in found and self.position[step] >= self.position[start]:
                found.add(step)
                pending += step.inputs
        return sorted(found, key=self.position.__getitem__)

    def ready_before(self, start: Step, value: Value) -> bool:
        """Whether `value` can be had before `start`, with no effect or sum changing its turn."""
        return all(
            step.pure and not sums_in(step.eqn) for step in self.needed_after(start, [value])
        )
