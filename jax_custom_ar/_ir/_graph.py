"""Questions about a program's values: where one came from, and what it is a spelling of."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._ir._program import PSUMS, Program, Step, Value, may_sum, variables

CAST = "convert_element_type"
PLACEMENTS = ("sharding_constraint", "reshard")
ADDS = ("add", "add_any")
_RELABELS = ("pvary", "name", "copy", *PLACEMENTS)


class Miss(Exception):
    """Why a chain cannot be fused."""


def shape(value: Value) -> tuple[int, ...]:
    return value.aval.shape  # type: ignore[attr-defined]


def dtype(value: Value) -> Any:
    return value.aval.dtype  # type: ignore[attr-defined]


def mesh(value: Value) -> Any:
    return value.aval.sharding.mesh  # type: ignore[attr-defined]


def with_whole_columns(aval: Any) -> Any:
    spec = aval.sharding.spec
    spec = spec.update(partitions=(*spec.partitions[:-1], None))
    return aval.update(sharding=aval.sharding.update(spec=spec))


def holds(wide: Any, narrow: Any) -> bool:
    """Whether every value of the dtype `narrow` is one of `wide`."""
    return narrow in FLOATS and wide in (narrow, jnp.float32)


def is_exact(step: Step) -> bool:
    """Whether the step only changes the type of its input."""
    if step.name == CAST:
        return holds(dtype(step.outputs[0]), dtype(step.inputs[0]))
    return step.name in _RELABELS and (
        step.name != "reshard" or mesh(step.inputs[0]) == mesh(step.outputs[0])
    )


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
        self.outputs = set(variables(program.outputs))
        for step in program.steps:
            for var in dict.fromkeys(variables(step.inputs)):
                self.users[var].append(step)

    @functools.cached_property
    def _normed(self) -> set[tuple[int, ...]]:
        sums = (step for step in self.program.steps if step.name == "reduce_sum")
        own = ((shape(step.inputs[0]), step.params.get("axes")) for step in sums)
        return {sizes for sizes, axes in own if sizes[2:] and axes == (len(sizes) - 1,)}

    def is_stream(self, value: Value) -> bool:
        """Whether it has the shape of a batch of sequences that is normed, and so is no weight."""
        return shape(value) in self._normed

    def maker(self, value: Value, *names: str) -> Step | None:
        """The step that makes `value`, if it is one of `names` or none are given."""
        step = self._maker.get(value) if isinstance(value, Var) else None
        return step if step and (not names or step.name in names) else None

    def has_one_use(self, value: Value) -> bool:
        return isinstance(value, Var) and len(self.users[value]) == 1 and value not in self.outputs

    def copies(self, value: Var) -> list[Var]:
        """`value`, and all that is made of it by rounding alone."""
        found = [value]
        for known in found:
            found += [step.outputs[0] for step in self.users[known] if is_rounding(step)]
        return found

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
        if step.name == "jit" and step.params["name"] == "_bernoulli":
            return 1.0 if self.constant(step.inputs[-1]) == 1 else None
        if step.name in ("sub", "gt") and not shape(value):  # as `jnp.var` counts
            a, b = map(self.constant, step.inputs)
            if a is None or b is None or dtype(step.inputs[0]) != jnp.float32:
                return None
            return float(a > b if step.name == "gt" else np.float32(a - b))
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

    def upstream(self, values: Iterable[Value], stop: Callable[[Var], bool]) -> list[Step]:
        """The steps that make `values` from those that `stop` accepts, in order."""
        found: set[Step] = set()
        pending = variables(values)
        while pending:
            value = pending.pop()
            if (step := self.maker(value)) and step not in found and not stop(value):
                found.add(step)
                pending += variables(step.inputs)
        return sorted(found, key=self.position.__getitem__)

    def between(self, given: Iterable[Value], outputs: Iterable[Var]) -> Program:
        """The part of the program that makes `outputs` from `given`, and what else it needs."""
        outputs = tuple(outputs)
        steps = self.upstream(outputs, set(variables(given)).__contains__)
        made = {var for step in steps for var in step.outputs}
        read = dict.fromkeys(v for step in steps for v in variables(step.inputs) if v not in made)
        return Program(tuple(read), tuple(steps), outputs, {})

    def needed_after(self, start: Step, values: Iterable[Value]) -> list[Step]:
        """The steps from `start` on that `values` depend on, in order."""
        first = self.position[start]
        return self.upstream(values, lambda value: self.position[self._maker[value]] < first)

    def ready_before(self, start: Step, value: Value) -> bool:
        """Whether `value` can be had before `start`, with no effect or sum changing its turn."""
        needed = self.needed_after(start, [value])
        return start not in needed and all(s.pure and not may_sum(s.eqn) for s in needed)

    def same_on_all_ranks(self, value: Value, psum: Step) -> bool:
        """Whether `value` is known to be the same over the axes of `psum`."""
        axes = set(psum.params["axes"])
        if psum.name != "psum" or all(isinstance(axis, int) for axis in axes):
            return axes.isdisjoint(value.aval.manual_axis_type.varying)  # type: ignore[attr-defined]
        return self.same_over(value, axes)

    def same_over(self, value: Value, axes: set[Any]) -> bool:
        """As `same_on_all_ranks`, without the help of types."""

        def summed(var: Var) -> bool:
            step = self.maker(var, *PSUMS)
            whole = step is not None and not step.params.get("axis_index_groups")
            return step is not None and whole and axes <= set(step.params["axes"])

        steps = self.upstream([value], summed)
        read = variables([value, *(v for step in steps for v in step.inputs)])
        inputs = (v for v in read if not self.maker(v) and v not in self.program.constants)
        alike = all(axes.isdisjoint(self.program.spread.get(var, axes)) for var in inputs)
        return alike and not any(step.eqn.effects for step in steps)
