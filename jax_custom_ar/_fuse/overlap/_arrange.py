"""Decides where one device's program is cut into parts, and so what runs beside its exchanges."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from jax_custom_ar._fuse.overlap._parts import Stretch, stretch_around
from jax_custom_ar._fuse.overlap._slots import Slot, slots_of
from jax_custom_ar._fuse.report import _sources
from jax_custom_ar._fuse.report._records import Hidden
from jax_custom_ar._ir._graph import Graph, dtype, shape
from jax_custom_ar._ir._program import Program, Step
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner import _overlap
from jax_custom_ar._planner._overlap import Aside
from jax_custom_ar._rules import _aside
from jax_custom_ar._rules._products import is_matmul, sizes_of

_Planner = Callable[[Iterable[Step]], dict[Step, Aside]]


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """A program in which some rows are cut, and what runs beside each of its exchanges.

    Attributes:
      wholes: the exchanges as they were, with their plans.
      origins: for each step that takes a part, the one that took all the rows.
    """

    program: Program
    slots: dict[Step, Slot]
    wholes: dict[Step, Aside]
    origins: dict[Step, Step]

    @property
    def hides_any(self) -> bool:
        return any(slot.matmuls for slot in self.slots.values())

    def hidden(self) -> Iterator[Hidden]:
        def source(step: Step) -> str:
            return _sources.line(_sources.frames_of(step.eqn.source_info))

        by_whole: dict[Step, list[Slot]] = {step: [] for step in self.wholes}
        for step, slot in self.slots.items():
            by_whole[self.origins.get(step, step)].append(slot)
        for step, slots in by_whole.items():
            x, matmuls = step.inputs[0], [matmul for slot in slots for matmul in slot.matmuls]
            operand = f"{dtype(x)}[{','.join(map(str, shape(x)))}]"
            saving = self.wholes[step].in_turn_us - sum(slot.cost_us for slot in slots)
            if behind := tuple(dict.fromkeys(map(source, matmuls))):
                yield Hidden(source(step), operand, len(slots), behind, saving)


def _us(graph: Graph, steps: Iterable[Step], slots: Collection[Slot]) -> float:
    matmuls = (sizes_of(step).us() for step in steps if is_matmul(graph, step))
    on_device = sum(matmuls) + sum(slot.cost_us for slot in slots)
    return max(on_device, _overlap.HOST_US * sum(bool(slot.matmuls) for slot in slots))


def _best_parts(
    graph: Graph, stretch: Stretch, slots: Mapping[Step, Slot], plan: _Planner
) -> tuple[dict[Step, Step], int] | None:
    """The steps that take the stretch's place and the number of parts, if any are faster."""
    own, best = [slots[step] for step in stretch.steps if step in slots], None
    least = math.inf if own[0].aside.forced else _us(graph, stretch.steps, own)
    least = least * (1 - _overlap.LEAST_GAIN) - _overlap.memory_us(2 * stretch.copied_bytes(graph))
    for shares in (shares for shares in _overlap.SPLITS if stretch.pieces % sum(shares) == 0):
        steps = stretch.in_parts(shares, slots)
        alone, exchanges = Graph(Program((), tuple(steps), (), {})), plan(steps)
        found = slots_of(alone, exchanges, dict.fromkeys(exchanges, len(shares))).values()
        possible = len(exchanges) == len(own) * len(shares) and any(slot.matmuls for slot in found)
        if possible and (us := _us(alone, steps, found)) < least:
            least, best = us, (steps, len(shares))
    return best


def arrange(program: Program, target: Target) -> Arrangement:
    def plan(steps: Iterable[Step]) -> dict[Step, Aside]:
        found = (
            (s, target.aside(*_aside.call_of(s), True)) for s in steps if _aside.is_exchange(s)
        )
        return {step: aside for step, aside in found if aside}

    graph, wholes = Graph(program), plan(program.steps)
    slots = slots_of(graph, wholes, {})
    swaps: dict[Step, Iterable[Step]] = {}
    parts: dict[Step, int] = {}
    origins: dict[Step, Step] = {}
    tried: set[Step] = set()
    for step, slot in slots.items():
        if step in tried or slot.is_hidden:
            continue
        counts = sorted(map(sum, _overlap.SPLITS), reverse=True)
        found = (stretch_around(graph, step, count, wholes, swaps) for count in counts)
        if not (stretch := next(filter(None, found), None)):
            continue
        tried.update(stretch.steps)
        if best := _best_parts(graph, stretch, slots, plan):
            *others, last = stretch.steps
            swaps |= dict.fromkeys(others, ()) | {last: best[0]}
            parts |= dict.fromkeys(best[0], best[1])
            origins |= best[0]
    if swaps:
        steps = tuple(new for step in program.steps for new in swaps.get(step, [step]))
        program = program.replace(steps=steps).in_order().pruned()
        slots = slots_of(Graph(program), plan(program.steps), parts)
    in_turn = {step: Slot(aside) for step, aside in wholes.items()}
    forced = any(aside.forced for aside in wholes.values())
    if not forced and _us(Graph(program), program.steps, slots.values()) >= _us(
        graph, graph.program.steps, in_turn.values()
    ):
        return Arrangement(graph.program, in_turn, wholes, {})
    return Arrangement(program, slots, wholes, origins)
