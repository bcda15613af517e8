"""A scan as a record that can be edited, and the twins that it passes on."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_custom_ar._base import _compat
from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._fuse._gathers import gathering, may_need_gather
from jax_custom_ar._fuse._row_gathers import as_read
from jax_custom_ar._fuse._whole_arrays import widening
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._split import splits_columns, typed
from jax_custom_ar._fuse.overlap import run_overlapped
from jax_custom_ar._ir._graph import (
    Graph,
    shape,
    with_whole_columns,
)
from jax_custom_ar._ir._program import (
    Program,
    Step,
    Value,
    free_axes,
    variables,
)


@dataclasses.dataclass(frozen=True)
class Carry:
    first: Value  # outside
    input: Var  # inside
    output: Value  # inside
    last: Var  # outside


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan, and the steps around it. `constants` and `slices` give each input's value outside.

    `stacked` gives the body's output for each of the scan's other results. `replacing` holds the
    steps outside whose work is now done here, and `early` the carries that the body used to make.
    """

    step: Step
    steps: tuple[Step, ...]
    constants: dict[Var, Value]
    carries: tuple[Carry, ...]
    slices: dict[Var, Value]
    stacked: dict[Var, Value]
    as_traced: Program
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    replacing: dict[Step, list[Step]] = dataclasses.field(default_factory=dict)
    early: tuple[Var, ...] = ()

    @classmethod
    def of(cls, step: Step, body: Program) -> "Scan":
        constants, carries = _compat.scan_counts(step.params)
        given = list(zip(body.inputs, step.inputs, strict=True))
        made = list(zip(step.outputs, body.outputs, strict=True))
        carried = zip(given[constants:], made[:carries], strict=False)
        return cls(
            step,
            body.steps,
            dict(given[:constants]),
            tuple(Carry(first, var, output, last) for (var, first), (last, output) in carried),
            dict(given[constants + carries :]),
            dict(made[carries:]),
            body,
        )

    def replace(self, **changes: Any) -> "Scan":
        return dataclasses.replace(self, **changes)

    @property
    def body(self) -> Program:
        inputs = (*self.constants, *(carry.input for carry in self.carries), *self.slices)
        outputs = (*(carry.output for carry in self.carries), *self.stacked.values())
        body = self.as_traced.replace(inputs=inputs, steps=self.steps, outputs=outputs)
        return body.replace(loops=True, made=frozenset(self.slices)).pruned()

    def without_unused(self, used: set[Var]) -> "Scan":
        """Without the results that neither the body nor `used`, outside it, needs."""
        scan = self.replace(
            carries=tuple(c for c in self.carries if c.last in used),
            stacked={var: value for var, value in self.stacked.items() if var in used},
        )
        while True:
            read = scan.body.used()
            carries = tuple(c for c in self.carries if c.last in used or c.input in read)
            if len(carries) == len(scan.carries):
                return scan.replace(slices={k: v for k, v in self.slices.items() if k in read})
            scan = scan.replace(carries=carries)

    def outside(self) -> list[Step]:
        inputs = (*self.constants.values(), *(c.first for c in self.carries), *self.slices.values())
        outputs = (*(carry.last for carry in self.carries), *self.stacked)
        call = partial(self._call, self.body)
        return [
            *self.before,
            self.step.replace(inputs=inputs, outputs=outputs, call=call),
            *self.after,
        ]

    def _call(self, body: Program, *args: Any) -> list[Any]:
        start, count = len(self.constants), len(self.carries)

        def iteration(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = run_overlapped(body, *args[:start], *carry, *slices[: len(self.slices)])
            return results[:count], results[count:]

        options = {name: self.step.params[name] for name in ("length", "reverse", "unroll")}
        first, slices = [*args[start : start + count]], [*args[start + count :]]
        if not isinstance(options["length"], int):  # A symbolic one can come only from a shape.
            slices.append(jnp.zeros((options.pop("length"), 0)))
        carry, stacked = lax.scan(iteration, first, slices, **options)
        return [*carry, *stacked]

    def outside_of(self, twins: dict[Var, Var]) -> dict[Var, Var]:
        """The twins of the scan's results, from those of its carries."""
        last = {carry.input: carry.last for carry in self.carries}
        joined = {step.inputs[0]: step.outputs[0] for step in self.after}
        return {joined.get(last[v], last[v]): last[twin] for v, twin in twins.items() if v in last}


def _splits_columns(body: Program, like: Var) -> bool:
    """Whether types or a constraint say that the hidden axis of values such as `like` is split."""
    constrained = (shape(step.outputs[0]) for step in body.steps if splits_columns(step))
    return bool(typed(like)[-1]) or shape(like) in constrained


def with_early_rows_as_read(scan: Scan, shapes: Collection[Shape]) -> Scan:
    """Where a constraint shards an early norm, lets the call that makes the norm see that.

    XLA would gather the rows on their way into the carry.
    """
    body, before, steps, carries = Graph(scan.body), [*scan.before], [*scan.steps], []
    for carry in scan.carries:
        var, own = carry.input, variables([carry.first, carry.output])
        early = var in scan.early and shape(var) in shapes and free_axes(var.aval) == (False, True)
        readers = (step for y in body.copies(var) for step in body.users[y]) if early else ()
        constraint = next((step for step in readers if step.name == "sharding_constraint"), None)
        if constraint and own[1:] and not splits_columns(constraint):
            before += as_read(own[0], constraint)
            steps += as_read(own[1], constraint)
            carry = Carry(before[-1].outputs[0], var, steps[-1].outputs[0], carry.last)
        carries.append(carry)
    return scan.replace(before=(*before,), steps=(*steps,), carries=(*carries,))


def with_twins(scan: Scan, body: Graph, chains: Sequence[Chain]) -> tuple[Scan, dict[Var, Var]]:
    """Also passes what `chains` read and give with whole columns, and returns those twins."""
    chains = [chain for chain in chains if chain.has_norm and not chain.written]
    made = {var for chain in chains for var in chain.with_twins}
    read = {var: chain for chain in chains for var in variables(chain.operands.values())}
    twins, like = {}, scan.step
    before, steps, carries, slices = [*scan.before], [*scan.steps], [*scan.carries], {**scan.slices}
    for carry in scan.carries:
        is_result = not made.isdisjoint(variables([body.origin(carry.output)]))
        if is_result and _splits_columns(body.program, carry.input):
            before.append(widening(carry.first, scan.step))
            steps.append(widening(carry.output, like))
            (first,), (output,) = before[-1].outputs, steps[-1].outputs
            twins[carry.input] = Var(output.aval)
            carries.append(Carry(first, twins[carry.input], output, Var(output.aval)))
    for var, stacked in scan.slices.items():
        is_weight = var in read and len(shape(var)) == 1
        if is_weight and isinstance(stacked, Var) and may_need_gather(stacked, read[var]):
            before.append(gathering([(stacked, Var(with_whole_columns(stacked.aval)))], scan.step))
            twins[var] = Var(with_whole_columns(var.aval))
            slices[twins[var]] = before[-1].outputs[0]
    return scan.replace(
        before=(*before,), steps=(*steps,), carries=(*carries,), slices=slices
    ), twins
