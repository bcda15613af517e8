"""Follows a sum forwards, for as long as its rows are treated independently."""

import dataclasses
import heapq
from collections.abc import Callable, Collection

from jax.extend.core import Var

from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._ir import _row_steps
from jax_custom_ar._ir._graph import Graph, Miss, shape
from jax_custom_ar._ir._program import Step, Value, variables
from jax_custom_ar._ir._row_steps import TOTAL


@dataclasses.dataclass
class Growth:
    """The steps that could run with a sum.

    Attributes:
      spans: of the sum, and then of each step's result in the program's order.
      refused: why each step that reads one of those is not among them.
      replaced: steps that other calls compute in their own way. Those read `read` instead.
    """

    graph: Graph
    spans: dict[Var, int]
    refused: dict[Step, str] = dataclasses.field(default_factory=dict)
    replaced: Collection[Step] = ()
    read: Collection[Var] = ()

    @property
    def steps(self) -> list[Step]:
        return [step for var in [*self.spans][1:] if (step := self.graph.maker(var))]

    @property
    def results(self) -> list[Var]:
        """The values that something else reads."""
        own = {*self.steps}

        def is_read(var: Var) -> bool:
            others = (step for step in self.graph.users[var] if step not in own)
            # One number a row costs little, and spares a collective if no call is made after all.
            counts = (step not in self.replaced or self.spans[var] != 1 for step in others)
            return var in self.read or any(counts)

        return [var for var in self.spans if var in self.graph.outputs or is_read(var)]

    @property
    def stored(self) -> list[Var]:
        """The same, from before any step that would only make them larger or relabel them."""
        own = {step for step in self.steps if _row_steps.is_free_to_read(step)}
        firsts = {*variables(self.graph.behind(var, own.__contains__) for var in self.results)}
        return [var for var in self.spans if var in firsts]

    @property
    def finest_frame(self) -> Shape:
        """Of the shapes that the rows take, the one that lets the most operands stay small."""
        first, *others = (shape(var) for var, span in self.spans.items() if span == 1)
        frames = first, *(sizes for sizes in others if sizes[-1:] == first[-1:])
        return max(frames, key=lambda sizes: sum(n > 1 for n in sizes))

    @property
    def computes(self) -> bool:
        return not all(map(_row_steps.is_free_to_read, self.steps))

    def needed_for(self, results: Collection[Var]) -> dict[Var, int]:
        """The spans of those values, and of all that they are made from."""
        start = next(iter(self.spans))
        steps = self.graph.upstream(results, lambda var: var is start or var not in self.spans)
        return {var: self.spans[var] for var in (start, *(step.outputs[0] for step in steps))}

    def operands(self, step: Step) -> list[Value]:
        return [v for v in step.inputs if not (isinstance(v, Var) and v in self.spans)]

    def drop(self, steps: Collection[Step], reason: str) -> None:
        """Leaves them out, with all that needs them."""
        gone: set[Var] = set()
        for step in self.steps:
            if step in steps or not gone.isdisjoint(variables(step.inputs)):
                gone.add(step.outputs[0])
                del self.spans[step.outputs[0]]
        self.refused |= dict.fromkeys(steps, reason)


def _depends(graph: Graph, values: Collection[Value], start: Var) -> bool:
    """Whether any of `values` is made from `start`."""
    first = min(graph.position[user] for user in graph.users[start])
    steps = graph.needed_after(graph.program.steps[first], values)
    return any(start in variables(step.inputs) for step in steps)


def grow(
    graph: Graph, start: Var, is_free: Callable[[Step], bool] = lambda _: True, totals: int = 0
) -> Growth:
    """All that can run with the sum `start`, of the steps that are free.

    Args:
      totals: how many sums over the rows it may end in.
    """
    growth = Growth(graph, {start: 1})
    pending = sorted(graph.position[user] for user in graph.users[start])
    while pending:
        step = graph.program.steps[heapq.heappop(pending)]
        if step in growth.refused or not growth.spans.keys().isdisjoint(step.outputs):
            continue
        own = enumerate(step.inputs)
        spans = {i: growth.spans[v] for i, v in own if isinstance(v, Var) and v in growth.spans}
        try:
            if not is_free(step):
                raise Miss("another call has it")
            if TOTAL in spans.values():
                raise Miss("it reads a sum over the rows")
            if totals and _row_steps.is_total(step, start):
                _row_steps.check_operation(step)
                span, totals = TOTAL, totals - 1
            else:
                span = _row_steps.span_after(step, spans, start)
            if _depends(graph, growth.operands(step), start):
                raise Miss("it also reads what the rows have become outside the call")
        except Miss as miss:
            growth.refused[step] = str(miss)
            continue
        growth.spans[step.outputs[0]] = span
        for user in graph.users[step.outputs[0]] if span != TOTAL else ():
            heapq.heappush(pending, graph.position[user])
    return growth
