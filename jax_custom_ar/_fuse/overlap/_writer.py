"""Writes an arranged program: each start, the matmuls beside it, and its finish.

A sum's epilogue follows the finish. Where it and its readers take parts of the rows, they work
inside the whole arrays, which then need not be cut up or put together.
"""

import math
from collections.abc import Callable, Iterable, Sequence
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
from jax_custom_ar._rules._aside import Window
from jax_custom_ar._rules._products import Product, is_matmul
from jax_custom_ar._rules._transposes import retype

_EPILOGUE = "epilogue"
_ALIGNMENT = 16


def _sum(call: Call, x: Any) -> list[Any]:
    return [_primitives.bind(call, {"x": x})["sum"]]


def _as_planned(graph: Graph, step: Step, slot: Slot, is_part: bool) -> list[Step]:
    """The exchange, and then its epilogue if that runs apart. For one part it does if for any."""
    call, (x, *operands) = step.params["call"], step.inputs
    if not ((slot.matmuls or is_part) and slot.aside.epilogue_us):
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

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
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

        def is_taken(var: Any) -> bool:
            return var not in graph.outputs and all(
                step is whole
                or step.name == _EPILOGUE
                or (is_view(step) and is_taken(step.outputs[0]))
                or (is_matmul(graph, step) and Product.of(graph, step).takes_as_stored(var))
                for step in graph.users[var]
            )

        return all(graph.maker(part, _EPILOGUE) and is_taken(part) for part in whole.inputs)

    def place_of(self, value: Value) -> tuple[Value, Window] | None:
        origin = self._graph.behind(value, is_view)
        return self._places.get(origin) if isinstance(origin, Var) else None

    def is_written(self, value: Value) -> bool:
        place = self.place_of(value)
        return place is not None and place[0] in self.written and not self._is_cut(value)

    def _is_cut(self, value: Value) -> bool:
        return bool(self._graph.maker(self._graph.behind(value, is_view), PART))


class _Writer:
    """A ticket passes through the steps whose order matters. XLA places all others."""

    def __init__(self, program: Program) -> None:
        self._graph = Graph(program)
        self._earlier, self._windows = earlier_steps(self._graph), _Windows(self._graph)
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

    def _write_epilogue(self, step: Step) -> None:
        call: Call
        call, types = _aside.call_of(step)
        read = dict(zip(call.operands, map(self._read, step.inputs), strict=True))
        results: dict[str, tuple[Any, Window | None]] = {}
        rests: dict[str, Var] = {}
        outputs = []
        for name, var in zip(call.results, step.outputs, strict=True):
            whole, window = self._windows.place_of(var) or (var, None)
            if whole in self._latest:
                rests[name] = self._latest[whole]
            if window:
                self._latest[whole] = Var(whole.aval)
            results[name] = whole.aval, window
            outputs.append(self._latest.get(whole, var))
        windows = {name: window for name, (_, window) in read.items() if window}
        work = partial(_aside.locally, call, types, windows, results, [*rests])
        self._in_turn(
            step, work, [*(value for value, _ in read.values()), *rests.values()], outputs
        )

    def write_beside(self, exchange: Step, slot: Slot, waiting: Sequence[Step]) -> None:
        """`waiting` are steps that are ready, and should be put off no longer."""
        plan, buffers = slot.aside.plan, [*map(Var, _aside.buffers_of(exchange))]
        self.write(self._earlier[exchange])
        self._in_turn(exchange, partial(_aside.fork, exchange, plan), exchange.inputs, buffers)
        self._spare = plan.multiprocessors
        self.write([*waiting, *slot.matmuls])
        self._spare = 0
        self._in_turn(exchange, partial(_aside.join, exchange, plan), buffers, exchange.outputs)
        self._written.add(exchange)


def written(arrangement: Arrangement) -> Program:
    program, graph = arrangement.program, Graph(arrangement.program)
    swaps = {
        step: _as_planned(graph, step, slot, step in arrangement.origins)
        for step, slot in arrangement.slots.items()
    }
    steps = tuple(new for step in program.steps for new in swaps.get(step, [step]))
    writer, waiting = _Writer(program.replace(steps=steps)), list[Step]()
    for step, slot in arrangement.slots.items():
        exchange, *epilogue = swaps[step]
        if slot.matmuls:
            writer.write_beside(exchange, slot, waiting)
            waiting = epilogue
    writer.write(steps)
    return program.replace(steps=tuple(writer.steps)).pruned()
