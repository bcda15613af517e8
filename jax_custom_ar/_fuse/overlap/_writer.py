"""Writes an arranged program: each start, the matmuls beside it, and its finish.

Where starts, epilogues and matmuls take parts of the rows, they work inside the whole arrays, which
then need not be cut up or put together.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

from jax.extend.core import Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._call._call import Call
from jax_custom_ar._fuse.overlap._arrange import Arrangement
from jax_custom_ar._fuse.overlap._parts import PART, WHOLE, is_view
from jax_custom_ar._fuse.overlap._slots import Slot, earlier_steps
from jax_custom_ar._ir._graph import Graph, dtype, shape
from jax_custom_ar._ir._program import Program, Step, Value
from jax_custom_ar._rules import _aside, _primitives
from jax_custom_ar._rules._products import Product, is_matmul
from jax_custom_ar._rules._transposes import retype
from jax_custom_ar._rules._windows import Placing, Window

_EPILOGUE = "epilogue"
_ALIGNMENT = 16


def _sum(call: Call, x: Any) -> list[Any]:
    return [_primitives.bind(call, {"x": x})["sum"]]


def _as_planned(graph: Graph, step: Step, slot: Slot) -> list[Step]:
    """The exchange, and then its epilogue if that runs apart, as it does for a part in turn."""
    call, (x, *operands) = step.params["call"], step.inputs
    if not ((slot.matmuls or slot.is_part) and slot.way.epilogue_us):
        residual = dict(zip(call.operands, step.inputs, strict=True)).get("residual")
        # XLA would copy one that is read again.
        free = call.in_place and residual is not None and graph.has_one_use(residual)
        return [step.replace(eqn=step.eqn.replace(params={"call": call.replace(in_place=free)}))]
    typed: Any = x.aval
    kind, local = typed.manual_axis_type, call.replace(collective=None)
    total = Var(typed.update(manual_axis_type=kind.update(varying=kind.varying - {*call.axes})))
    alone = call.sum_alone().replace(sums_in_place=graph.has_one_use(x))
    results = dict(zip(call.results, step.outputs, strict=True))
    outputs = tuple(results.pop(name) for name in local.results)
    return [
        Step(step.eqn.replace(params={"call": alone}), (x,), (total,), partial(_sum, alone)),
        Step(step.eqn, (total, *operands), outputs, reads_as=(_EPILOGUE, {"call": local})),
        # With nothing to add, the residual is the sum.
        *(step.made_up("copy", partial(retype, like=v.aval), [total], v) for v in results.values()),
    ]


class _Windows:
    """The parts that are taken as windows, each with the whole array and its place in that.

    Attributes:
      written: the wholes whose parts are made in them.
    """

    def __init__(self, graph: Graph, started: Container[Step]) -> None:
        self._graph, self._started = graph, started
        self._places: dict[Value, tuple[Value, Window]] = {}
        self.written: set[Value] = set()
        for step in (step for step in graph.program.steps if step.name in (PART, WHOLE)):
            cuts = step.name == PART
            (whole,), parts = (step.inputs, step.outputs) if cuts else (step.outputs, step.inputs)
            firsts = step.params["firsts"]
            aligned = all(first * dtype(whole).itemsize % _ALIGNMENT == 0 for first in firsts)
            if firsts and aligned and dtype(whole) in FLOATS and (cuts or self._stays(step)):
                for part, first in zip(parts, firsts, strict=True):
                    self._places[part] = whole, Window(first, math.prod(shape(part)))
                self.written.update(() if cuts else [whole])

    def _stays(self, whole: Step) -> bool:
        """Whether only calls of ours make and read its parts."""
        graph = self._graph

        def is_placed(step: Step | None) -> bool:
            return step is not None and (step.name == _EPILOGUE or step in self._started)

        def is_taken(var: Any) -> bool:
            return var not in graph.outputs and all(
                step is whole
                or is_placed(step)
                or (is_view(step) and is_taken(step.outputs[0]))
                or (is_matmul(graph, step) and Product.of(graph, step).takes_as_stored(var))
                for step in graph.users[var]
            )

        return all(is_placed(graph.maker(part)) and is_taken(part) for part in whole.inputs)

    def place_of(self, value: Value) -> tuple[Value, Window] | None:
        origin = self._graph.behind(value, is_view)
        return self._places.get(origin) if isinstance(origin, Var) else None

    def whole_of(self, value: Value) -> Value:
        return (self.place_of(value) or [value])[0]

    def is_written(self, value: Value) -> bool:
        place = self.place_of(value)
        return place is not None and place[0] in self.written and not self._is_cut(value)

    def _is_cut(self, value: Value) -> bool:
        return bool(self._graph.maker(self._graph.behind(value, is_view), PART))


class _Writer:
    """A ticket passes through the steps whose order matters. XLA places all others."""

    def __init__(self, program: Program, started: Container[Step]) -> None:
        self._graph = Graph(program)
        self._earlier, self._windows = earlier_steps(self._graph), _Windows(self._graph, started)
        self._written: set[Step] = set()
        self._latest: dict[Value, Var] = {}  # of each whole whose parts are being made
        self._spare = 0  # the multiprocessors of the exchange that is under way
        self._ticket = Var(_aside.TICKET)
        self.steps = [program.steps[0].made_up("ticket", _aside.first_ticket, [], self._ticket)]

    def write(self, steps: Iterable[Step]) -> None:
        """Those that are not written yet, after all that they need."""
        needed, pending = set[Step](), [*steps]
        while pending:
            if (step := pending.pop()) not in needed and step not in self._written:
                needed.add(step)
                pending += self._earlier[step]
        for step in sorted(needed, key=self._graph.position.__getitem__):
            self._write(step)
        self._written |= needed

    def _write(self, step: Step) -> None:
        in_whole = any(map(self._windows.is_written, step.inputs))
        if step.name == _EPILOGUE:
            self._write_epilogue(step)
        elif is_matmul(self._graph, step) and (self._spare or in_whole):
            self._write_product(step)
        elif step.name == WHOLE and in_whole:
            (whole,) = step.outputs
            self.steps.append(step.made_up("copy", lambda x: x, [self._latest.pop(whole)], whole))
        elif not in_whole:
            self.steps.append(step)

    def _in_turn(
        self, like: Step, work: Callable[..., Any], inputs: Iterable[Value], outputs: Iterable[Var]
    ) -> None:
        """A step of `work`, which takes a ticket after these and gives one."""
        earlier, self._ticket = self._ticket, Var(_aside.TICKET)
        self.steps.append(Step(like.eqn, (*inputs, earlier), (*outputs, self._ticket), work))

    def _read(self, value: Value, as_stored: bool = True) -> tuple[Value, Window | None]:
        """The array that holds it now, and its window in that."""
        if not (as_stored and (place := self._windows.place_of(value))):
            return value, None
        return self._latest.get(place[0], place[0]), place[1]

    def _write_product(self, step: Step) -> None:
        product = Product.of(self._graph, step)
        sides, windows = zip(
            *(self._read(v, product.takes_as_stored(v)) for v in step.inputs), strict=True
        )
        self._in_turn(step, partial(product, self._spare, windows), sides, step.outputs)

    def _placed(self, step: Step) -> tuple[Placing, list[Value]]:
        """A call's windows, and the arrays that it takes: its operands', and then the rests."""
        call: Call = step.params["call"]
        read = dict(zip(call.operands, map(self._read, step.inputs), strict=True))
        made = zip(call.results, map(self._windows.place_of, step.outputs), strict=True)
        places = {name: place for name, place in made if place}
        rests = {
            n: self._latest[whole] for n, (whole, _) in places.items() if whole in self._latest
        }
        placing = Placing(
            {name: window for name, (_, window) in read.items() if window},
            {name: window for name, (_, window) in places.items()},
            {name: whole.aval for name, (whole, _) in places.items()},
            [*rests],
        )
        return placing, [*(value for value, _ in read.values()), *rests.values()]

    def _made(self, step: Step) -> list[Var]:
        """The arrays that hold a call's results from now on."""
        for whole, _ in filter(None, map(self._windows.place_of, step.outputs)):
            self._latest[whole] = Var(whole.aval)
        return [self._read(var)[0] for var in step.outputs]  # type: ignore[misc]

    def _write_epilogue(self, step: Step) -> None:
        placing, inputs = self._placed(step)
        given = *_aside.call_of(step), _aside.results_of(step, placing), placing
        self._in_turn(step, partial(_aside.locally, *given), inputs, self._made(step))

    def write_beside(self, exchange: Step, slot: Slot, waiting: Sequence[Step]) -> None:
        """`waiting` are steps that are ready, and should be put off no longer."""
        self.write(self._earlier[exchange])
        plan, (placing, inputs) = slot.way.plan, self._placed(exchange)
        buffers = [*map(Var, _aside.buffers_of(exchange, placing, [v.aval for v in inputs]))]
        self._in_turn(exchange, partial(_aside.fork, exchange, plan, placing), inputs, buffers)
        # Steps beside it may write other parts of its arrays, and the finish takes what they leave.
        read = [exchange.inputs[place] for place in _aside.only_read(exchange, placing)]
        held = {**dict(enumerate(exchange.outputs)), **dict(enumerate(read, -len(read) - 1))}
        shared = {at: own for at, own in held.items() if self._windows.is_written(own)}
        for at, value in shared.items():
            self._latest[self._windows.whole_of(value)] = buffers[at]
        self._spare = plan.multiprocessors
        self.write([*waiting, *slot.matmuls])
        self._spare = 0
        given: list[Value] = [*buffers]
        for at, value in shared.items():
            given[at] = self._read(value)[0]
        self._in_turn(exchange, partial(_aside.join, exchange, plan), given, self._made(exchange))
        self._written.add(exchange)


def written(arrangement: Arrangement) -> Program:
    program, graph = arrangement.program, Graph(arrangement.program)
    swaps = {step: _as_planned(graph, step, slot) for step, slot in arrangement.slots.items()}
    steps = tuple(new for step in program.steps for new in swaps.get(step, [step]))
    started = {swaps[step][0] for step, slot in arrangement.slots.items() if slot.matmuls}
    writer, waiting = _Writer(program.replace(steps=steps), started), list[Step]()
    for step, slot in arrangement.slots.items():
        exchange, *epilogue = swaps[step]
        if slot.matmuls:
            writer.write_beside(exchange, slot, waiting)
            waiting = epilogue
    writer.write(steps)
    return program.replace(steps=tuple(writer.steps)).pruned()
