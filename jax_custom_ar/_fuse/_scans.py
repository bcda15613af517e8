"""Mends the chain that a scan's carry cuts in two.

A layer ends with `h = residual + psum(x)`, and the next one starts with the norm of `h`. So the
scan carries `x` and `residual` instead, and each iteration starts with that sum. The first sums
zeros, and the last layer's sum comes after the scan, where the final norm can join it.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_custom_ar._api._fan_out import fan_out
from jax_custom_ar._base import _compat
from jax_custom_ar._fuse._graph import Graph, Miss, dtype, holds, shape
from jax_custom_ar._fuse._program import Program, Step, Value, variables
from jax_custom_ar._fuse._run import run
from jax_custom_ar._fuse._sums import (
    additions,
    check_operand,
    check_sum,
    is_sum,
    name_operands,
    stacked_dimension,
)
from jax_custom_ar._rules._transposes import retype, varying


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan as its `step`, whose values are in the order constants, carries, slices."""

    step: Step
    body: Program
    constants: int
    carries: int
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()

    @classmethod
    def of(cls, step: Step, body: Program) -> "Scan":
        return cls(step, body, *_compat.scan_counts(step.params))

    def steps(self, body: Program) -> list[Step]:
        return [*self.before, self.step.replace(call=partial(self._call, body)), *self.after]

    def _call(self, body: Program, *args: Any) -> list[Any]:
        end = self.constants + self.carries

        def iteration(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = run(body, *args[: self.constants], *carry, *slices)
            return results[: self.carries], results[self.carries :]

        options = {name: self.step.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(
            iteration, [*args[self.constants : end]], [*args[end:]], **options
        )
        return [*carry, *stacked]


@dataclasses.dataclass(frozen=True)
class Tail:
    """The `steps` that make carry number `index` from `inputs`, starting with a `psum`."""

    index: int
    steps: tuple[Step, ...]
    inputs: tuple[Value, ...]
    residual: int | None  # its place in `inputs`


def find_tail(scan: Scan, psum: Step) -> Tail | None:
    """How the result of `psum` becomes a carry, if it does. Raises if that cannot be put off."""
    graph = Graph(scan.body)
    for index, carry in enumerate(scan.body.outputs[: scan.carries]):
        for addition in additions(graph, carry, partial(is_sum, graph)):
            if addition.core is not psum.outputs[0] or not shape(carry):
                continue
            check_sum(psum)
            steps, inputs = (psum, *addition.steps), (psum.inputs[0], *addition.others)
            made = [step.outputs[0] for step in steps]
            leaving = [var for var in variables(scan.body.outputs) if var in made]
            if len(leaving) > 1 or any(u not in steps for var in made for u in graph.users[var]):
                raise Miss("its norm is in the scan's next iteration, but this one uses it too")
            operands = name_operands(graph, addition, psum, carry)
            for name, value in operands.items():
                check_operand(graph, psum, name, value)
            return Tail(index, steps, inputs, _first_holder(graph, psum, carry, inputs, operands))
    return None


def _first_holder(
    graph: Graph, psum: Step, carry: Value, inputs: Sequence[Value], operands: dict[str, Value]
) -> int | None:
    """Which input holds the initial carry: the residual, or with None, rank 0's part."""
    place = None
    if "residual" in operands:
        place = next(
            i for i, v in enumerate(inputs) if i and graph.origin(v) is operands["residual"]
        )
    elif psum.name == "psum" and stacked_dimension(psum) is None:
        raise Miss(
            "it is a scan's carry, whose first value is not known to be the same on all ranks"
        )
    holder = psum.outputs[0] if place is None else inputs[place]
    same_type = varying(holder.aval) == varying(carry.aval) and holds(dtype(holder), dtype(carry))
    if not same_type or (place is not None and shape(holder) != shape(carry)):
        raise Miss("it is part of a scan's carry, which has a wider type than its terms")
    return place


def _first_inputs(tail: Tail, strategy: str, carry: Any) -> list[Any]:
    """Inputs for which the tail gives exactly `carry`."""
    values = [retype(jnp.zeros(shape(value), dtype(value)), value.aval) for value in tail.inputs]
    psum, carry = tail.steps[0], jnp.asarray(carry)
    if tail.residual is not None:
        values[tail.residual] = retype(carry, tail.inputs[tail.residual].aval)
        return values
    total, axes = carry.astype(values[0].dtype).reshape(shape(psum.outputs[0])), psum.params["axes"]
    if (dimension := stacked_dimension(psum)) is None:
        part = jnp.where(
            lax.axis_index(axes) == 0, fan_out(total, axes, strategy=strategy), values[0]
        )
    else:
        part = lax.dynamic_update_index_in_dim(values[0], total, 0, dimension)
    return [part, *values[1:]]


def _copy(tail: Tail, inputs: Sequence[Var], result: Var, like: Step | None) -> tuple[Step, ...]:
    """The tail from other inputs to another result, under the checkpoints of `like`."""
    names = {id(old): new for old, new in zip(tail.inputs, inputs, strict=True)}
    names |= {id(step.outputs[0]): Var(step.outputs[0].aval) for step in tail.steps}
    names[id(tail.steps[-1].outputs[0])] = result
    return tuple(
        step.replace(
            inputs=tuple(names[id(value)] for value in step.inputs),
            outputs=(names[id(step.outputs[0])],),
            checkpoints=like.checkpoints if like else (),
        )
        for step in tail.steps
    )


def put_off(scan: Scan, tail: Tail, strategy: str) -> tuple[Scan, Step]:
    """The scan with `tail` at the start of the next iteration, and the `psum` that is now there."""

    def fresh() -> tuple[Var, ...]:
        return tuple(Var(value.aval) for value in tail.inputs)

    def swap(values: tuple, place: int, new: tuple) -> tuple:
        return values[:place] + new + values[place + 1 :]

    step, body, place = scan.step, scan.body, scan.constants + tail.index
    first, carried, last = fresh(), fresh(), fresh()
    # Outside the layer's checkpoint, so that the backward pass does not exchange it again.
    head = _copy(tail, carried, body.inputs[place], None)
    body = body.replace(
        inputs=swap(body.inputs, place, carried),
        steps=head + body.steps,
        outputs=swap(body.outputs, tail.index, tail.inputs),
    )
    start = step.replace(
        inputs=(step.inputs[place],), outputs=first, call=partial(_first_inputs, tail, strategy)
    )
    moved = Scan(
        step.replace(
            inputs=swap(step.inputs, place, first), outputs=swap(step.outputs, tail.index, last)
        ),
        body.pruned(),
        scan.constants,
        scan.carries + len(first) - 1,
        (*scan.before, start),
        (*_copy(tail, last, step.outputs[tail.index], step), *scan.after),
    )
    return moved, head[0]
