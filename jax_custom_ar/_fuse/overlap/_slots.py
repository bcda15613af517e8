"""Chooses the matmuls that run beside each exchange. One exchange is under way at a time."""

import dataclasses
import functools
from collections.abc import Mapping

from jax_custom_ar._ir._graph import Graph
from jax_custom_ar._ir._program import Step
from jax_custom_ar._planner._overlap import Aside, Way
from jax_custom_ar._planner._waves import Matmul
from jax_custom_ar._rules._products import is_matmul, sizes_of

# A matmul's operands take memory while it waits for an exchange to run beside.
_MOST_CALLS_WAITED = 2
_EXPOSED_SHARE = 0.6


@dataclasses.dataclass(frozen=True)
class Slot:
    """An exchange, and the matmuls beside it. With none it is an ordinary call."""

    aside: Aside
    matmuls: tuple[Step, ...] = ()
    is_part: bool = False

    @functools.cached_property
    def beside(self) -> list[Matmul]:
        return [*map(sizes_of, self.matmuls)]

    @functools.cached_property
    def way(self) -> Way:
        return self.aside.best(self.beside) if self.matmuls else self.aside.usual

    @property
    def cost_us(self) -> float:
        """What the exchange adds to the program's time."""
        if self.matmuls:
            return self.way.cost_us(self.beside)
        return self.aside.part_in_turn_us if self.is_part else self.aside.in_turn_us

    @property
    def is_hidden(self) -> bool:
        """Whether enough runs beside it that no rows need to be cut for its sake."""
        return bool(self.matmuls) and (
            self.aside.forced or self.cost_us < self.aside.in_turn_us * _EXPOSED_SHARE
        )


def earlier_steps(graph: Graph) -> dict[Step, list[Step]]:
    """For each step, those that must come just before it."""
    found, last_effect = {}, list[Step]()
    for step in graph.program.steps:
        found[step] = [*filter(None, map(graph.maker, step.inputs))]
        if not step.pure:
            found[step] += last_effect
            last_effect = [step]
    return found


def slots_of(
    graph: Graph, exchanges: Mapping[Step, Aside], parts: Mapping[Step, int]
) -> dict[Step, Slot]:
    """`parts` says of an exchange how many there are of the call that it is part of."""
    steps, earlier = graph.program.steps, earlier_steps(graph)
    turns = {step: turn for turn, step in enumerate(s for s in steps if s in exchanges)}
    matmuls = dict.fromkeys(step for step in steps if is_matmul(graph, step))
    # The last exchange that a step needs, the matmuls that it needs since, and the first exchange
    # that needs it.
    after: dict[Step, int] = {}
    needs: dict[Step, set[Step]] = {}
    before = dict.fromkeys(steps, len(turns)) | turns
    for step in steps:
        after[step] = turns.get(step, max((after[s] for s in earlier[step]), default=-1))
        direct = ({s} if s in matmuls else needs[s] for s in earlier[step] if s not in turns)
        needs[step] = set().union(*direct)
    for step in reversed(steps):
        for other in earlier[step]:
            before[other] = min(before[other], before[step])
    free, slots = dict.fromkeys(sorted(matmuls, key=before.__getitem__)), {}
    for step, turn in turns.items():
        aside, waited = exchanges[step], parts.get(step, _MOST_CALLS_WAITED)
        choices = [Slot(aside, (), step in parts)]
        for matmul in (m for m in free if turn - waited <= after[m] < turn < before[m]):
            fewer = choices[-1]
            taken, more = fewer.matmuls, Slot(aside, (*fewer.matmuls, matmul), fewer.is_part)
            ready = all(m in taken or m not in free or before[m] <= turn for m in needs[matmul])
            # For the sake of a slower way it takes no matmul that a later exchange could use.
            # A gain of under 1 µs is rounding.
            needed = aside.usual.cost_us(more.beside) < aside.usual.cost_us(fewer.beside) - 1
            if ready and (needed or before[matmul] == turn + 1 or (aside.forced and not taken)):
                choices.append(more)
        slot = min(choices[1:] or choices, key=lambda own: own.cost_us)
        slots[step] = slot if aside.forced or slot.cost_us < choices[0].cost_us else choices[0]
        for matmul in slots[step].matmuls:
            del free[matmul]
    return slots
