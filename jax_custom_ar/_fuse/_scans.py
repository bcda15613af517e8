"""Mends the chain that a scan's carry cuts in two.

A layer ends with a sum, and the next one starts with the norm of the carry. So each iteration also
computes the next one's norm, and carries that. The first norm comes before the scan. The last
iteration's is the model's final norm, if that has the same form.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_custom_ar._base import _compat
from jax_custom_ar._fuse._whole_arrays import widening
from jax_custom_ar._fuse.ir._graph import ADDS, Graph, Miss, dtype, is_rounding, shape
from jax_custom_ar._fuse.ir._program import Program, Step, Value, may_sum, renamed, variables
from jax_custom_ar._fuse.ir._run import run
from jax_custom_ar._fuse.match._fp8 import find_fp8
from jax_custom_ar._fuse.match._norms import Norm, Weight, find_norms

# What a norm reads of each layer's parameters is copied, so it may be at most this many rows.
_ROWS_COPIED = 4


@dataclasses.dataclass(frozen=True)
class Carry:
    first: Value  # outside
    input: Var  # inside
    output: Value  # inside
    last: Var  # outside


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan, and the steps around it. `constants` and `slices` give each input's value outside.

    `stacked` gives the body's output for each of the scan's other results.
    """

    step: Step
    steps: tuple[Step, ...]
    known: dict[Var, Any]
    constants: dict[Var, Value]
    carries: tuple[Carry, ...]
    slices: dict[Var, Value]
    stacked: dict[Var, Value]
    before: tuple[Step, ...] = ()

    @classmethod
    def of(cls, step: Step, body: Program) -> "Scan":
        constants, carries = _compat.scan_counts(step.params)
        given = list(zip(body.inputs, step.inputs, strict=True))
        made = list(zip(step.outputs, body.outputs, strict=True))
        carried = zip(given[constants:], made[:carries], strict=False)
        return cls(
            step,
            body.steps,
            body.constants,
            dict(given[:constants]),
            tuple(Carry(first, var, output, last) for (var, first), (last, output) in carried),
            dict(given[constants + carries :]),
            dict(made[carries:]),
        )

    def replace(self, **changes: Any) -> "Scan":
        return dataclasses.replace(self, **changes)

    @property
    def body(self) -> Program:
        inputs = (*self.constants, *(carry.input for carry in self.carries), *self.slices)
        outputs = (*(carry.output for carry in self.carries), *self.stacked.values())
        return Program(inputs, self.steps, outputs, self.known).pruned()

    def without_unused(self, used: set[Var]) -> "Scan":
        """Without the carries that neither the body nor `used`, outside it, needs."""
        scan = self.replace(carries=tuple(c for c in self.carries if c.last in used))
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
        return [*self.before, self.step.replace(inputs=inputs, outputs=outputs, call=call)]

    def _call(self, body: Program, *args: Any) -> list[Any]:
        start, count = len(self.constants), len(self.carries)

        def iteration(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = run(body, *args[:start], *carry, *slices)
            return results[:count], results[count:]

        options = {name: self.step.params[name] for name in ("length", "reverse", "unroll")}
        first, slices = [*args[start : start + count]], [*args[start + count :]]
        carry, stacked = lax.scan(iteration, first, slices, **options)
        return [*carry, *stacked]

    def with_twins(
        self, carried: Sequence[Var], sliced: Sequence[Var]
    ) -> tuple["Scan", dict[Var, Var]]:
        """Also passes each of these inputs with whole columns. Returns their twins too."""
        scan, twins = self, {}
        for carry in (carry for carry in self.carries if carry.input in carried):
            first, output = widening(carry.first, self.step), widening(carry.output, self.step)
            (made,), output = output.outputs, output.replace(checkpoints=())
            twins[carry.input] = Var(made.aval)
            twin = Carry(first.outputs[0], twins[carry.input], made, Var(made.aval))
            scan = scan.replace(
                before=(*scan.before, first),
                steps=(*scan.steps, output),
                carries=(*scan.carries, twin),
            )
        for var in (var for var in self.slices if var in sliced):
            whole = widening(self.slices[var], self.step)
            twins[var] = Var(widening(var, self.step).outputs[0].aval)
            scan = scan.replace(
                before=(*scan.before, whole), slices=scan.slices | {twins[var]: whole.outputs[0]}
            )
        return scan, twins


@dataclasses.dataclass(frozen=True)
class Head:
    """The part of a body that makes `results`, a norm among them, from the body's inputs."""

    norm: Norm
    weight: Weight | None
    results: tuple[Var, ...]
    steps: tuple[Step, ...]


def _read_results(graph: Graph, norm: Norm, weight: Weight | None) -> list[Var]:
    """The values of the norm that something reads, other than to round them."""
    results = norm.results[weight]
    read = [y for y in results if y in graph.outputs or not all(map(is_rounding, graph.users[y]))]
    firsts = (
        graph.behind(y, lambda s: is_rounding(s) and dtype(s.inputs[0]) == dtype(s.outputs[0]))
        for y in read
    )
    return list(dict.fromkeys(variables(firsts)))


def _added(graph: Graph, z: Var) -> list[Value]:
    """`z`, or the two values that it is the sum of."""
    add = graph.maker(z, *ADDS)
    return [graph.origin(value) for value in add.inputs] if add else [z]


def heads(scan: Scan, training: bool) -> Iterator[Head]:
    """Each norm of the carry that could be computed an iteration early."""
    graph, carried = Graph(scan.body), {carry.input for carry in scan.carries}
    for norm in find_norms(graph, {}):
        parts = _added(graph, norm.z)
        if not carried.issuperset(variables(parts)) or len(variables(parts)) < len(parts):
            continue
        weight = min(norm.results, key=lambda weight: weight is None)
        results = [norm.z] * (norm.z not in carried) + _read_results(graph, norm, weight)
        try:
            fp8 = None if training else find_fp8(graph, norm.results[weight])
            results += fp8.results if fp8 else ()
        except Miss:
            pass  # The cast stays where it is.
        steps = graph.upstream(results, lambda _: False)
        read = {var for step in steps for var in variables(step.inputs)} & scan.slices.keys()
        small = all(math.prod(shape(var)) <= _ROWS_COPIED * shape(norm.z)[-1] for var in read)
        if small and all(not step.eqn.effects and not may_sum(step.eqn) for step in steps):
            yield Head(norm, weight, tuple(results), tuple(steps))


@dataclasses.dataclass(frozen=True)
class Ending:
    """A norm after the scan that has a head's form. `results` gives the head's value for each."""

    results: dict[Var, Var]
    slices: dict[Var, Value]  # its weight, for the slice that is the head's


def ending(scan: Scan, head: Head, outer: Graph) -> Ending | None:
    inner = Graph(scan.body)
    last = {carry.input: carry.last for carry in scan.carries}
    parts = {last[var] for var in variables(_added(inner, head.norm.z))}
    own = [y for y in head.results if y in head.norm.results[head.weight]]
    for norm in find_norms(outer, {}):
        if {*variables(_added(outer, norm.z))} != parts or len(_added(outer, norm.z)) != len(parts):
            continue
        if not isinstance(norm.eps, float) or norm.eps != head.norm.eps:
            continue
        weight = min(norm.results, key=lambda weight: weight is None)
        slices: dict[Var, Value] = {}
        if weight and head.weight:
            ours, theirs = head.weight.vector, weight.vector
            same = dataclasses.replace(weight, vector=ours).__dict__ == head.weight.__dict__
            if (
                not isinstance(ours, Var)
                or ours not in scan.slices
                or not same
                or ours.aval != theirs.aval
            ):
                continue
            if outer.needed_after(scan.step, [theirs]) and not outer.ready_before(
                scan.step, theirs
            ):
                continue
            slices = {ours: theirs}
        elif weight or head.weight:
            continue
        theirs_read = _read_results(outer, norm, weight)
        results = {y: v for y in theirs_read for v in own if y.aval == v.aval}
        if len(parts) > 1 and norm.z.aval == head.norm.z.aval:
            results[norm.z] = head.norm.z
        if results:
            return Ending(results, slices)
    return None


def _ahead(reverse: bool, stacked: jax.Array, final: jax.Array | None = None) -> jax.Array:
    """Each iteration's slice, one iteration early. The last iteration gets `final`."""
    end = (stacked[-1:] if reverse else stacked[:1]) if final is None else final[None]
    return jnp.concatenate([end, stacked[:-1]] if reverse else [stacked[1:], end])


def rotated(scan: Scan, head: Head, end: Ending | None) -> tuple[Scan, dict[Var, Carry]]:
    """The scan with `head` an iteration early, and the carry that holds each of its results."""
    reverse, like = scan.step.params["reverse"], scan.step
    read = {var for step in head.steps for var in variables(step.inputs)}
    first: dict[Var, Value] = scan.constants | {c.input: c.first for c in scan.carries}
    following: dict[Var, Value] = {carry.input: carry.output for carry in scan.carries}
    before, slices = list(scan.before), dict(scan.slices)
    for var in (var for var in scan.known if var in read):
        first[var] = Var(var.aval)
        before.append(
            like.made_up("constant", partial(jnp.asarray, scan.known[var]), [], first[var])
        )  # type: ignore[arg-type]
    for var, stacked in ((var, v) for var, v in scan.slices.items() if var in read):
        one, ahead, sliced = Var(var.aval), Var(stacked.aval), Var(var.aval)
        final = [end.slices[var]] if end and var in end.slices else []
        before.append(
            like.made_up("first slice", lambda xs: xs[-1 if reverse else 0], [stacked], one)
        )
        before.append(like.made_up("shifted", partial(_ahead, reverse), [stacked, *final], ahead))
        first[var], following[var], slices[sliced] = one, sliced, ahead
    before += renamed(head.steps, first, checkpoints=like.checkpoints)
    tail = renamed(head.steps, following, checkpoints=())
    carries = {var: Carry(first[var], var, following[var], Var(var.aval)) for var in head.results}
    steps = [step for step in scan.steps if carries.keys().isdisjoint(step.outputs)]
    moved = scan.replace(
        steps=(*steps, *tail),
        carries=(*scan.carries, *carries.values()),
        slices=slices,
        before=tuple(before),
    )
    return moved, carries
