"""Writes the row program for some steps that follow a sum, and says which arrays it reads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._call._row_program import ROW, Instruction, RowProgram
from jax_custom_ar._ir import _row_steps
from jax_custom_ar._ir._graph import CAST, PLACEMENTS, Graph, Miss, dtype, shape
from jax_custom_ar._ir._program import MATMULS, Step, Value, variables
from jax_custom_ar._ir._row_steps import REDUCTIONS, aligned, is_elementwise, is_view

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
      results: each has the elements of the program's result at its place, in their order.
    """

    program: RowProgram
    operands: tuple[Operand, ...]
    results: tuple[Var, ...]
    places: tuple[int, ...]
    steps: frozenset[Step] = dataclasses.field(repr=False)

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
    def __init__(
        self, graph: Graph, start: Start, spans: Mapping[Var, int], is_free: Callable[[Step], bool]
    ) -> None:
        self.graph, self.start, self.spans = graph, start, spans
        self.near = {*filter(is_free, _near(graph, start, spans))}
        self.columns = shape(start.value)[-1]
        self.instructions = [Instruction("sum", str(start.dtype))]
        self.operands: list[Operand] = []
        self.steps: set[Step] = set()
        self.inner = functools.cache(self._inner)
        self.is_private = functools.cache(self._is_private)
        self.is_at_hand = functools.cache(self._is_at_hand)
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
        step = self._opened(value)
        if step is None:
            return None
        source = step.inputs[0]
        if is_view(step):
            if [n for n in shape(source) if n > 1] != [n for n, _ in strides]:
                return None
            found = self.outer(source, strides)
        elif step.name == "broadcast_in_dim":
            found = self.outer(source, _within(aligned(step, source), shape(value), strides))
        elif not (_widens(step) or (self.is_private(value) and self.is_at_hand(value))):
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
        if step is None or step.name in PLACEMENTS or step not in self.near:
            return None
        try:
            _row_steps.check_operation(step)
        except Miss:
            return None
        return step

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
    writer = _Writer(graph, start, spans, is_free)
    for var in spans:  # In order, so that no recursion is deep.
        writer.inner(var)
    stored: dict[object, int] = {}
    places = []
    for var in results:
        span = ROW if spans[var] == writer.columns > 1 else spans[var]
        result = Instruction("result", str(dtype(var)), (writer.inner(var),), span)
        if (key := result if merges else var) not in stored:
            stored[key] = len(stored)
            writer.emit(result)
        places.append(stored[key])
    program = RowProgram(tuple(writer.instructions))
    return Rows(program, (*writer.operands,), (*results,), (*places,), frozenset(writer.steps))
