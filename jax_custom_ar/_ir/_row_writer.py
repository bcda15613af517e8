"""Writes the row program for some steps that follow a sum, and says which arrays it reads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._call._row_program import ROW, Instruction, RowProgram
from jax_custom_ar._ir import _row_steps
from jax_custom_ar._ir._graph import CAST, PLACEMENTS, Graph, dtype, shape
from jax_custom_ar._ir._program import MATMULS, Step, Value, variables
from jax_custom_ar._ir._row_steps import REDUCTIONS, TOTAL, aligned, is_elementwise, is_view, size

# For each dimension of over one element: its size, and how many of the sum's elements lie between
# two of its own.
Strides = tuple[tuple[int, int], ...]
_DEEPEST_OPERAND = 24


def _strides(sizes: Shape, span: int) -> Strides:
    return tuple((n, span * math.prod(sizes[d + 1 :])) for d, n in enumerate(sizes) if n > 1)


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array that the program reads, and where its elements lie among the sum's."""

    value: Value
    strides: Strides

    def shape_over(self, frame: Shape) -> Shape:
        """The frame, with 1 for each dimension along which the operand stays the same."""

        def varies(size: int, step: int) -> bool:
            return any(step % (n * own) and own % (size * step) for n, own in self.strides)

        return tuple(n if varies(n, math.prod(frame[d + 1 :])) else 1 for d, n in enumerate(frame))

    def laid_over(self, array: Any, frame: Shape) -> jax.Array:
        """Its `array`, in that shape."""
        array, wanted = jnp.asarray(array, dtype(self.value)), self.shape_over(frame)
        if array.size == math.prod(wanted):
            return array.reshape(wanted)
        own, whole, outer = list[int](), list[int](), math.prod(frame)
        for n, stride in self.strides:
            own += 1, n
            whole += outer // (n * stride), n
            outer = stride
        spread = jnp.broadcast_to(array.reshape(*own, 1), (*whole, outer)).reshape(frame)
        return spread[tuple(map(slice, wanted))]


@dataclasses.dataclass(frozen=True)
class Start:
    """What a program starts from: `value`, which is a sum in `dtype` plus the `addends`."""

    value: Var
    dtype: Any
    addends: tuple[Value, ...] = ()


@dataclasses.dataclass(frozen=True)
class Rows:
    """A row program, and what it stands for.

    Attributes:
      steps: those that it computes, with the ones that only prepare its operands.
      shared: those of them that it computes again, though something else needs them too.
      results: each has the elements of the program's result at its place, in their order.
    """

    program: RowProgram
    operands: tuple[Operand, ...]
    results: tuple[Var, ...]
    places: tuple[int, ...]
    steps: frozenset[Step] = dataclasses.field(repr=False)
    shared: frozenset[Step] = dataclasses.field(repr=False)

    @property
    def operations(self) -> list[str]:
        """Of each result: "result", "gathered" or "total"."""
        stored = [*self.program.results.values()]
        return [stored[place].operation for place in self.places]

    def inputs(self, arrays: Sequence[Any], frame: Shape) -> dict[str, jax.Array]:
        """The program's inputs, from the arrays of its operands."""
        found = (o.laid_over(a, frame) for o, a in zip(self.operands, arrays, strict=True))
        return dict(zip(self.program.inputs, found, strict=True))


def _near(graph: Graph, start: Start, spans: Mapping[Var, int]) -> set[Step]:
    """The steps that prepare operands, as far back as a program looks."""
    own = filter(None, map(graph.maker, [*spans][1:]))
    values, found = [*start.addends, *(v for step in own for v in step.inputs)], set[Step]()
    for _ in range(_DEEPEST_OPERAND):
        steps = {s for v in variables(values) if v not in spans and (s := graph.maker(v))} - found
        found |= steps
        values = [value for step in steps if step.name not in MATMULS for value in step.inputs]
    return found


class _Writer:
    """`sources` are whole arrays that it reads anyway, so it computes what is made of them."""

    def __init__(
        self,
        graph: Graph,
        start: Start,
        spans: Mapping[Var, int],
        is_free: Callable[[Step], bool],
        sources: Collection[Var] = (),
    ) -> None:
        self.graph, self.start, self.spans, self.sources = graph, start, spans, sources
        self.near = {*filter(is_free, _near(graph, start, spans))}
        self.columns = shape(start.value)[-1]
        self.instructions = [Instruction("sum", str(start.dtype))]
        self.operands: list[Operand] = []
        self.steps: set[Step] = set()
        self.inner = functools.cache(self._inner)
        self.is_private = functools.cache(self._is_private)
        self.is_at_hand = functools.cache(self._is_at_hand)
        self.is_derived = functools.cache(self._is_derived)
        self._outer: dict[tuple[Var, Strides], int] = {}

    def emit(self, instruction: Instruction) -> int:
        """Equal instructions are one, unless they are buffers."""
        if instruction.operation in ("input", "result") or instruction not in self.instructions:
            self.instructions.append(instruction)
            return len(self.instructions) - 1
        return self.instructions.index(instruction)

    def _as(self, kind: str, value: int) -> int:
        same = self.instructions[value].dtype == kind
        return value if same else self.emit(Instruction("convert", kind, (value,)))

    def _inner(self, var: Var) -> int:
        """The instruction of a value that is made from the sum."""
        if var is self.start.value:
            total = 0
            for addend in self.start.addends:
                sizes = (1,) * (len(shape(var)) - len(shape(addend))) + shape(addend)
                own = self.outer(addend, _within(sizes, shape(var), _strides(shape(var), 1)))
                both = self._as("float32", total), self._as("float32", own)
                total = self.emit(Instruction("add", "float32", both))
            return self._as(str(dtype(var)), total)
        step = self.graph.maker(var)
        assert step is not None
        self.steps.add(step)
        if is_elementwise(step):
            return self._elementwise(step, _strides(shape(var), self.spans[var]))
        value = self.inner(variables(step.inputs)[0])
        if self.spans[var] == TOTAL:
            return self._as("float32", value)
        if step.name not in REDUCTIONS or is_view(step):
            return value
        return self._reduction(step, value, self.spans[var])

    def _reduction(self, step: Step, value: int, span: int) -> int:
        group = ROW if span == self.columns else span
        return self.emit(Instruction(step.name, str(dtype(step.outputs[0])), (value,), group))

    def _elementwise(self, step: Step, strides: Strides) -> int:
        def read(value: Value) -> int:
            if isinstance(value, Var) and value in self.spans:
                return self.inner(value)
            return self.outer(value, _within(aligned(step, value), shape(step.outputs[0]), strides))

        return _row_steps.elementwise(self.emit, step, tuple(map(read, step.inputs)))

    def outer(self, value: Value, strides: Strides) -> int:
        """The instruction of a value that does not depend on the sum."""
        if (number := self.graph.constant(value)) is not None:
            return self.emit(_row_steps.constant(number, str(dtype(value))))
        if not isinstance(value, Var):
            return self._input(value, strides)
        if (value, strides) not in self._outer:
            found = self._through_maker(value, strides)
            self._outer[value, strides] = self._input(value, strides) if found is None else found
        return self._outer[value, strides]

    def _input(self, value: Value, strides: Strides) -> int:
        self.operands.append(Operand(value, strides))
        wide = any(stride % self.columns for _, stride in strides)
        return self.emit(Instruction("input", str(dtype(value)), (), int(wide)))

    def _through_maker(self, value: Var, strides: Strides) -> int | None:
        derived = self.is_derived(value)
        step = self.graph.maker(value) if derived else self._opened(value)
        if step is None:
            return None
        source = step.inputs[0]
        if is_view(step):
            if [n for n in shape(source) if n > 1] != [n for n, _ in strides]:
                return None
            found = self.outer(source, strides)
        elif step.name == "broadcast_in_dim":
            found = self.outer(source, _within(aligned(step, source), shape(value), strides))
        elif not (derived or _widens(step) or (self.is_private(value) and self.is_at_hand(value))):
            return None
        elif is_elementwise(step):
            found = self._elementwise(step, strides)
        elif self._reduces_rows(step) and not any(own % self.columns for _, own in strides):
            row = self.outer(source, (*strides, (self.columns, 1)))
            found = self._reduction(step, row, self.columns)
        else:
            return None
        self.steps.add(step)
        return found

    def _reduces_rows(self, step: Step) -> bool:
        sizes = shape(step.inputs[0])
        return tuple(step.params["axes"]) == (len(sizes) - 1,) and sizes[-1] == self.columns

    def _opened(self, value: Value) -> Step | None:
        """The step that makes an operand, if the program could compute that."""
        step = self.graph.maker(value)
        return step if step in self.near and step and _may_prepare(step) else None

    def _is_derived(self, var: Var, depth: int = _DEEPEST_OPERAND) -> bool:
        """Whether it is made, row by row, of sources and of small arrays."""
        step = self.graph.maker(var)
        if not (self.sources and depth and step and _may_prepare(step)):
            return False
        if step.name in REDUCTIONS and not (is_view(step) or self._reduces_rows(step)):
            return False
        inputs = variables(step.inputs)
        others = [v for v in inputs if not (v in self.sources or self.is_derived(v, depth - 1))]
        smallest = (self.graph.behind(v, _row_steps.is_free_to_read) for v in others)
        return others != inputs and all(size(v) < size(self.start.value) for v in smallest)

    def _is_private(self, var: Var) -> bool:
        """Whether nothing but the program needs it."""

        def is_ours(user: Step) -> bool:
            made = user.outputs[0] if user.outputs else None
            return made in self.spans or bool(made and self._opened(made) and self.is_private(made))

        return var not in self.graph.outputs and all(map(is_ours, self.graph.users[var]))

    def _is_at_hand(self, var: Var) -> bool:
        """Whether it takes no kernel of XLA's, which could as well do what follows it."""
        step = self.graph.maker(var)
        if step is None or step.name in MATMULS or not self.is_private(var):
            return True
        inputs = (value for value in step.inputs if isinstance(value, Var))
        return self._opened(var) is not None and all(map(self.is_at_hand, inputs))


def _may_prepare(step: Step) -> bool:
    return _row_steps.has_operation(step) and step.name not in PLACEMENTS


def _widens(step: Step) -> bool:
    return step.name == CAST and dtype(step.inputs[0]).itemsize <= dtype(step.outputs[0]).itemsize


def _within(own: Shape, result: Shape, strides: Strides) -> Strides:
    """The strides of an input of the shape `own`, in a result that has these."""
    sizes = (n for n, whole in zip(own, result, strict=True) if whole > 1)
    return tuple(stride for n, stride in zip(sizes, strides, strict=True) if n > 1)


def write(
    graph: Graph,
    start: Start,
    spans: Mapping[Var, int],
    results: Sequence[Var],
    is_free: Callable[[Step], bool] = lambda _: True,
    merges: bool = False,
) -> Rows:
    """The program that gives `results`. `spans` has the values that it may make from the sum.

    Args:
      is_free: whether it may also take over a step that prepares an operand.
      merges: whether equal results are stored once.
    """
    rows = _write(_Writer(graph, start, spans, is_free), results, merges)
    whole = {v for v in variables(o.value for o in rows.operands) if size(v) == size(start.value)}
    if not whole:
        return rows
    # A backward pass reads a norm's input, and also what the forward pass has made of that.
    leaner = _write(_Writer(graph, start, spans, is_free, whole), results, merges)
    return rows if leaner.program.why_too_large() else leaner


def _write(writer: _Writer, results: Sequence[Var], merges: bool) -> Rows:
    spans = writer.spans
    for var in spans:  # In order, so that no recursion is deep.
        writer.inner(var)
    stored: dict[object, int] = {}
    places = []
    for var in results:
        span = ROW if spans[var] == writer.columns > 1 else spans[var]
        result = Instruction("result", str(dtype(var)), (writer.inner(var),), span)
        if spans[var] == TOTAL:
            result = result._replace(operation="total", dtype="float32", number=1)
        if (key := result if merges else var) not in stored:
            stored[key] = len(stored)
            writer.emit(result)
        places.append(stored[key])
    program = RowProgram(tuple(writer.instructions))
    made = ((step, step.outputs[0]) for step in writer.steps if step.outputs[0] not in spans)
    shared = frozenset(
        s for s, var in made if writer.is_derived(var) and not writer.is_private(var)
    )
    steps = frozenset(writer.steps)
    return Rows(program, (*writer.operands,), (*results,), (*places,), steps, shared)
