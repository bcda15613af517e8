"""Our all-gather in the place of the partitioner's, before a matmul that needs all the rows.

The matmul stays XLA's, and reads a *twin* of its operand. A call that has just scattered those rows
gives the twin too. Otherwise an all-gather does, with the row program that leads to the operand.

On automatic axes a twin takes its sharding from its readers alone. Each matmul is there twice, on
the model's operand and on the twin, so XLA lays the program out as it would have. The partitioner's
callback then picks one, and the other is dead code.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Container, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var
from jax.sharding import NamedSharding, PartitionSpec

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._row_call import RowCall
from jax_custom_ar._fuse import _calls, _either, _placement
from jax_custom_ar._fuse._asking import Answer, Layouts, Outputs, ask, one_way
from jax_custom_ar._fuse._findings import Finding, Findings
from jax_custom_ar._fuse._whole_arrays import on_blocks
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._shares import Reading, Shared, find_readings, forms_of, program_for
from jax_custom_ar._ir._graph import Graph, Miss, dtype, mesh, shape
from jax_custom_ar._ir._program import Step, free_axes, variables
from jax_custom_ar._ir._row_writer import Rows
from jax_custom_ar._ir._run import apply
from jax_custom_ar._peers._places import Target
from jax_custom_ar._rules import _partitioner, _row_call
from jax_custom_ar._rules._dispatch import dispatch
from jax_custom_ar._rules._sharding import Layout, partition


def _on_device(strategy: str, cut: _split.Cut, rows: Rows | None, *blocks: jax.Array) -> list[Any]:
    x, *inputs = blocks
    ranks = _calls.half("gather", cut.axes, strategy)
    call, operands = Call.read(x, ranks, None)
    call = call.across(dimension=cut.dimension, invariant=True)
    if not rows:
        return [dispatch(call, operands)["sum"]]
    call = RowCall.after(call, rows.program.gathering(rows.program.results))
    return [
        *_row_call.bind(
            call, operands | dict(zip(rows.program.inputs, inputs, strict=True))
        ).values()
    ]


@dataclasses.dataclass(frozen=True)
class _Way:
    """One all-gather. It takes the operands from `first` on, in these layouts."""

    cut: _split.Cut
    rows: Rows | None
    first: int
    taken: Sequence[Layout]


@dataclasses.dataclass(frozen=True, eq=False)
class _Gather:
    """The operands are the model's value, and with `rows` that program's start and its inputs."""

    value: Var
    rows: Rows | None
    strategy: str
    label: str
    findings: Findings = dataclasses.field(repr=False)
    outputs: Outputs = ((0, "gathered"),)

    def way(self, found: Layouts, wanted: Layout | None) -> _Way:
        own, start, *inputs = *found, None
        if (
            self.rows
            and start
            and wanted
            and not start[-1]
            and (cut := _split.cut_between(start, wanted))
        ):
            shapes = (operand.shape_over(shape(self.value)) for operand in self.rows.operands)
            taken = [_split.where_it_varies(start, sizes) for sizes in shapes]
            pairs = zip(inputs, taken, strict=False)
            if all(a and (_split.is_in_place(a, b) or not any(b)) for a, b in pairs):
                return _Way(cut, self.rows, 1, [start, *taken])
        if (
            own
            and wanted
            and (cut := _split.cut_between(own, wanted))
            and dtype(self.value) in FLOATS
        ):
            return _Way(cut, None, 0, [own])
        raise _split.NoSum("its rows are not gathered")

    def decline(self, miss: Miss) -> None:
        self.findings.hear(miss)

    def answer(self, target: Target, layouts: Layouts, results: Layouts) -> Answer:
        try:
            way = self.way(layouts, results[0])
            sizes = (
                n // _split.count(a, target.free)
                for n, a in zip(shape(self.value), way.taken[0], strict=True)
            )
            block = jax.ShapeDtypeStruct((*sizes,), dtype(self.value))
            world = _split.count(way.cut.axes, target.free)
            ranks = _calls.half("gather", way.cut.axes, self.strategy, world)
            ranks = dataclasses.replace(ranks, dimension=way.cut.dimension)
            _either.check_plan(target, ranks, block, bool(way.rows))
        except Miss as miss:
            self.decline(miss)
            return [0]
        self.findings.hear_of_gather(way.cut.dimension, bool(way.rows))
        end = way.first + len(way.taken)
        work = partial(_on_device, self.strategy, way.cut, way.rows)
        taken = [*[None] * way.first, *way.taken, *[None] * (len(layouts) - end)]
        return _partitioner.Blocks(lambda *a: work(*a[way.first : end]), taken, [way.cut.joined])

    def identity(self, target: Target) -> object:
        return self, _either.settings(target, self.strategy)

    def operands(self, *args: Any) -> list[Any]:
        inputs = self.rows.inputs(args[2:], shape(self.value)).values() if self.rows else ()
        return [*map(jnp.asarray, args[:2]), *inputs]

    def on_automatic_axes(self, *args: Any) -> Sequence[Any]:
        return ask(self, *self.operands(*args))

    def on_explicit_axes(self, way: _Way, *args: Any) -> Sequence[Any]:
        work = partial(_on_device, self.strategy, way.cut, way.rows)
        arrays = self.operands(*args)[way.first :][: len(way.taken)]
        return on_blocks(work, mesh(self.value), way.taken, [way.cut.joined], arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class _OnTwinOrNot:
    """Gives a constant, from False, a matmul's result both ways, its operands and the twin."""

    reading: Reading
    outputs: Outputs = ((0, "same"),)

    def answer(self, target: Target, layouts: Layouts, results: Layouts) -> Answer:
        _, old, result, *operands, twin = layouts
        known = [own for own in operands if own is not None]
        with contextlib.suppress(Miss):
            if (
                result
                and old == result
                and known[1:]
                and self.reading.wanted(known, result, target.free) == twin
            ):
                return _partitioner.Blocks(lambda *_: [np.True_], [None] * len(layouts), [()])
        return [0]

    def decline(self, miss: Miss) -> None:
        """The gather is declined too, and says why."""

    def identity(self, target: Target) -> object:
        return self


def _on_twin(reading: Reading, operands: Sequence[Any], twin: jax.Array, **params: Any) -> Any:
    own, operands = reading.matmul.inputs[reading.side], [*operands]
    operands[reading.side] = twin.reshape(shape(own)).astype(dtype(own))
    return apply(reading.matmul, operands, **params)[0]


def _on_twin_by_types(reading: Reading, *args: Any) -> list[Any]:
    sharding = reading.matmul.outputs[0].aval.sharding  # type: ignore[attr-defined]
    return [_on_twin(reading, args[:2], args[2], out_sharding=sharding)]


def _on_twin_or_not(step: Step, readings: Sequence[Reading], *args: Any) -> list[Any]:
    operands, twins = args[:2], args[2:]
    (result,) = step.call(*operands) if step.call else apply(step, operands)
    pairs = zip(operands, readings[0].matmul.inputs, strict=True)
    own = [one_way(x.astype(dtype(value)), forward=True) for x, value in pairs]
    for reading, twin in zip(readings, twins, strict=True):
        new = _on_twin(reading, own, twin)
        (chosen,) = ask(_OnTwinOrNot(reading), np.False_, result, new, *operands, twin)
        result = lax.select(chosen, one_way(new, forward=False), result)
    return [result]


def _by_xla(like: Any, x: jax.Array, *_: Any) -> list[jax.Array]:
    return [jax.reshard(x, like.sharding)]


def as_read(value: Var, constraint: Step) -> list[Step]:
    """Steps that give `value` under the constraint, by way of its twin."""
    copy = constraint.made_up("copy", lambda x: x, [value], Var(value.aval), as_read=True)
    return [copy, constraint.replace(inputs=copy.outputs, outputs=(Var(value.aval),))]


class RowGathers:
    """One program's twins, by the value that each stands for.

    `inlined` says whether XLA sees the program and the one around it as one.

    Attributes:
      findings: of the all-gathers that `step_for` has made.
    """

    def __init__(
        self, graph: Graph, inlined: bool, shared: Shared, strategy: str, salt: str
    ) -> None:
        self._graph, self._shared, self._strategy, self._salt = graph, shared, strategy, salt
        self._inlined = inlined
        self.twins: dict[Var, Var] = {}
        self.findings: dict[Var, Findings] = {}
        self._readings: dict[Var, list[Reading]] = {}  # by the matmul's result
        self._first_readers: dict[Var, Step] = {}
        readings = [*find_readings(graph, shared)]
        multiplied = {own.value for own in readings if _split.gives_rows(graph, own.matmul)}
        for reading in readings:
            if self.may_be_shared(reading.value, saved=reading.value not in multiplied):
                continue
            try:
                aval = self._type_of_twin(reading)
            except Miss:
                continue
            if self.twins.setdefault(reading.value, Var(aval)).aval == aval:
                self._readings.setdefault(reading.matmul.outputs[0], []).append(reading)
                self._first_readers.setdefault(reading.value, reading.matmul)
        for step in graph.program.steps:
            for value in variables(step.inputs) if step.params.get("as_read") else ():
                self.twins.setdefault(value, Var(value.aval))
                self._first_readers.setdefault(value, step)

    def may_be_shared(self, value: Var, saved: bool = False) -> bool:
        """Whether XLA could gather it once for a forward and a backward pass that are fused apart.

        Args:
          saved: whether only weights' gradients read it here.
        """
        forms = forms_of(self._graph, value)
        leaves = not self._graph.outputs.isdisjoint(self._graph.copies(forms[-1]))
        return self._inlined and (leaves or (saved and not self._graph.maker(forms[-1])))

    @staticmethod
    def _type_of_twin(reading: Reading) -> Any:
        aval: Any = reading.value.aval
        if free_axes(aval)[1]:
            return aval
        step = reading.matmul
        if (
            aval.sharding.spec.unreduced
            or aval.sharding.spec.reduced
            or mesh(step.outputs[0]) != mesh(reading.value)
        ):
            raise Miss("its type has more than a layout")
        layouts = [*map(_split.typed, step.inputs)], _split.typed(step.outputs[0])
        wanted = reading.wanted(*layouts, mesh(reading.value).shape)
        if not _split.cut_between(_split.typed(reading.value), wanted):
            raise Miss("its rows are not gathered")
        return aval.update(sharding=aval.sharding.update(spec=partition(wanted)))

    def with_whole_columns(self, outputs: Outputs, call: Callable[..., Any], *args: Any) -> Any:
        """The results of a call on automatic axes. Under FSDP a weight would split its twins'."""

        def held(twin: jax.Array) -> jax.Array:
            typed = jax.typeof(twin).sharding.mesh
            own = self._shared[twin.shape] if typed.empty else typed
            spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (twin.ndim - 1), None)
            return lax.with_sharding_constraint(twin, NamedSharding(own, spec))

        pairs = zip(call(*args), outputs, strict=True)
        return [held(x) if form == "gathered" else x for x, (_, form) in pairs]

    def reading(self, step: Step, without: Container[Var] = ()) -> Step:
        """`step` on twins, if it is a matmul that may need those of other values than these."""
        if step.params.get("as_read"):
            return step.replace(inputs=(*(self.twins[var] for var in variables(step.inputs)),))
        readings = self._readings.get(step.outputs[0], []) if step.outputs else []
        if not (readings := [own for own in readings if own.value not in without]):
            return step
        as_called = (step.inputs[own.side] is not own.matmul.inputs[own.side] for own in readings)
        readings = [
            dataclasses.replace(r, as_called=flag)
            for r, flag in zip(readings, as_called, strict=True)
        ]
        if (
            free_axes(step.outputs[0].aval)[0]
            and readings[0].as_called
            and _split.typed(readings[0].value)[-1]
        ):
            return step
        call: Callable[..., Any] = partial(_on_twin_or_not, step, readings)
        if free_axes(step.outputs[0].aval)[0]:
            readings, call = readings[:1], partial(_on_twin_by_types, readings[0])
        return step.replace(
            inputs=(*step.inputs, *(self.twins[r.value] for r in readings)), call=call
        )

    def step_for(self, value: Var, given: Collection[Var]) -> Step:
        """The all-gather that gives the value's twin. `given` is what other calls make."""
        start, rows = program_for(self._graph, value, given) or (value, None)
        like, twin = self._first_readers[value], self.twins[value]
        label = f"{self._salt}gather {[*self.twins].index(value)}"
        findings = self.findings[value] = Findings([[Finding.of_gather(like)]], label)
        gather = _Gather(value, rows, self._strategy, label, findings)
        inputs = (value, start, *(operand.value for operand in rows.operands)) if rows else (value,)

        work: Callable[..., Any] = partial(
            self.with_whole_columns, gather.outputs, gather.on_automatic_axes
        )
        if free_axes(value.aval)[0]:
            try:
                own = [
                    _placement.typed_operand(o, shape(value))
                    for o in (rows.operands if rows else ())
                ]
                way = gather.way([*map(_split.typed, inputs[:2]), *own], _split.typed(twin))
                findings.hear_of_gather(way.cut.dimension, bool(way.rows))
                work = partial(gather.on_explicit_axes, way)
            except Miss as miss:
                findings.hear(miss)
                work = partial(_by_xla, twin.aval)
        work = partial(_calls.scoped, findings.scope_for(self._strategy), work)
        return Step(like.eqn, inputs, (twin,), work)
