"""Chooses the matmuls that run beside each exchange. One exchange is under way at a time."""

import dataclasses
from collections.abc import Mapping

from jax_custom_ar._ir._graph import Graph
from jax_custom_ar._ir._program import Step
from jax_custom_ar._planner._overlap import Aside
from jax_custom_ar._rules._products import is_matmul, matmul_us

# A matmul's operands take memory while it waits for an exchange to run beside.
_MOST_CALLS_WAITED = 2
_EXPOSED_SHARE = 0.6


@dataclasses.dataclass(frozen=True)
class Slot:
    """An exchange, and the matmuls beside it. With none it is an ordinary call."""

    aside: Aside
    matmuls: tuple[Step, ...] = ()

    @property
    def cost_us(self) -> float:
        """What the exchange adds to the program's time."""
        if not self.matmuls:
            return self.aside.in_turn_us
        return self.aside.cost_us(sum(map(matmul_us, self.matmuls)))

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
        aside, taken, us = exchanges[step], list[Step](), 0.0
        for matmul in free:
            if (
                not turn - parts.get(step, _MOST_CALLS_WAITED)
                <= after[matmul]
                < turn
                < before[matmul]
            ):
                continue
            ready = all(m in taken or m not in free or before[m] <= turn for m in needs[matmul])
            more = us + matmul_us(matmul)
            if ready and (aside.cost_us(more) < aside.cost_us(us) or (aside.forced and not taken)):
                taken, us = [*taken, matmul], more
        slot = Slot(aside, tuple(taken))
        slots[step] = slot if aside.forced or slot.cost_us < aside.in_turn_us else Slot(aside)
        for matmul in slots[step].matmuls:
            del free[matmul]
    return slots
