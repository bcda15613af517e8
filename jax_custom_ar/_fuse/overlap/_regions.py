"""Overlap on explicit and automatic axes, where the program is not yet one device's.

A *region* is the calls and the matmuls from one attention to the next. Its results pass through a
placeholder that also takes every value inside it. XLA says how all of those are sharded, and gets
either one device's program for the region, arranged, or the old results.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Var

from jax_custom_ar._base import _compat, _config
from jax_custom_ar._fuse import _either
from jax_custom_ar._fuse._asking import Answer, Layouts, Outputs, ask, same
from jax_custom_ar._fuse.overlap._arrange import Arrangement, arrange
from jax_custom_ar._fuse.overlap._blocks import MOVE, Device, body_of, has_blocks
from jax_custom_ar._fuse.overlap._writer import written
from jax_custom_ar._ir._graph import CAST, PLACEMENTS, Graph, Miss, dtype, is_layout
from jax_custom_ar._ir._program import Program, Step, Value, from_jaxpr, renamed, variables
from jax_custom_ar._ir._run import run
from jax_custom_ar._peers._places import Target
from jax_custom_ar._rules import _aside
from jax_custom_ar._rules._partitioner import Blocks
from jax_custom_ar._rules._products import is_matmul

# Is shown each arrangement, and says whether it is to run.
Judge = Callable[[Arrangement], bool]


def _gathers_only_operands(program: Program) -> bool:
    """Whether no layout cost an all-gather, but for weights. XLA may know a better way."""
    made: set[Value] = set()
    for step in program.steps:
        reads = not made.isdisjoint(variables(step.inputs))
        if reads and MOVE in str(step.eqn.source_info.name_stack):
            return False
        if reads or step.name == "dot_general" or _aside.is_exchange(step):
            made.update(step.outputs)
    return True


@dataclasses.dataclass(frozen=True, eq=False)
class _Region:
    """The operands are the program's results, its inputs, and then its other values."""

    program: Program
    judge: Judge = dataclasses.field(repr=False)

    @property
    def values(self) -> list[Var]:
        made = (var for step in self.program.steps for var in step.outputs)
        return [*dict.fromkeys((*variables(self.program.outputs), *self.program.inputs, *made))]

    @property
    def outputs(self) -> Outputs:
        return same(len(self.program.outputs))

    def decline(self, miss: Miss) -> None:
        """Its calls then run in turn."""

    def identity(self, target: Target) -> object:
        steps, place = self.program.steps, {var: at for at, var in enumerate(self.values)}
        wiring = [[place[var] for var in variables(step.inputs)] for step in steps]
        asked = [
            step.params["question"].identity(target) for step in steps if "question" in step.params
        ]
        strategies = {"auto", *(c.ranks.strategy for s in steps for c in _calls_in(s))}
        settings = [_either.settings(target, strategy) for strategy in sorted(strategies)]
        return steps, wiring, asked, settings, _config.overlap(), self.judge.__name__

    def _on_device(self, target: Target, device: Device) -> Program:
        inputs = self.program.inputs
        blocks = (jax.ShapeDtypeStruct(device.block(v, device.layout(v)), dtype(v)) for v in inputs)
        with _compat.on_each_device(target.mesh):
            return from_jaxpr(jax.make_jaxpr(partial(device.run, self.program))(*blocks))

    def answer(self, target: Target, layouts: Layouts, results: Layouts) -> Answer:
        count, known = len(self.outputs), dict[Var, Any](zip(self.values, layouts, strict=True))
        if None in layouts:
            return range(count)
        with contextlib.suppress(Miss):
            device = Device(dataclasses.replace(target, overlaps=True), known)
            program = self._on_device(target, device)
            if _gathers_only_operands(program) and self.judge(
                found := arrange(program, target.on_each_device())
            ):
                arranged, end = written(found), count + len(self.program.inputs)
                taken = [own if count <= at < end else None for at, own in enumerate(layouts)]
                return Blocks(
                    lambda *a: run(arranged, *a[count:end]),
                    taken,
                    [*map(device.layout, self.program.outputs)],
                )
        # Each call has the last word on itself.
        for step in (step for step in self.program.steps if "question" in step.params):
            sides = ([*map(device.layout, side)] for side in (step.inputs, step.outputs))
            step.params["question"].answer(target, *sides)
        return range(count)


def _calls_in(step: Step) -> list[Any]:
    body = body_of(step)
    return [own.params["call"] for own in (body.steps if body else ()) if _aside.is_exchange(own)]


def _may_exchange(step: Step) -> bool:
    return "question" in step.params or bool(_calls_in(step))


def _regions(graph: Graph) -> Iterator[list[Step]]:
    """No path leaves one and comes back.

    A value's level counts how often a path to it has left a region. It is hot if it comes from a
    call or a matmul of that level.
    """
    levels: dict[Var, tuple[int, bool]] = {}
    hot: dict[int, list[Step]] = {}
    heavy: set[Step] = set()
    for step in graph.program.steps:
        level, is_hot = max(
            (levels.get(v, (0, False)) for v in variables(step.inputs)), default=(0, False)
        )
        if not has_blocks(step):
            level, is_hot = level + is_hot, False
        elif _may_exchange(step) or step.name in ("dot_general", "shard_map"):
            heavy.add(step)
        if is_hot or step in heavy:
            hot.setdefault(level, []).append(step)
        levels |= dict.fromkeys(step.outputs, (level, is_hot or step in heavy))
    for steps in hot.values():
        needed: set[Var] = set()
        kept = []
        for step in reversed(steps):
            if step in heavy or not needed.isdisjoint(step.outputs):
                needed.update(variables(step.inputs))
                kept.append(step)
        multiplies = any(is_matmul(graph, step) or step.name == "shard_map" for step in kept)
        if multiplies and kept[1:] and any(map(_may_exchange, kept)):
            yield kept[::-1]


def _prepared(graph: Graph, steps: Sequence[Step], taken: Container[Step]) -> list[Step]:
    """The steps outside that only lay out or widen its matmuls' operands, which those must see."""

    def is_elsewhere(var: Var) -> bool:
        step = graph.maker(var)
        if not step or step in taken or not has_blocks(step):
            return True
        return not (is_layout(step) or step.name in (CAST, "transpose", "mul", *PLACEMENTS))

    weights = (v for step in steps if step.name == "dot_general" for v in step.inputs)
    return graph.upstream(weights, is_elsewhere)


def with_placeholders(program: Program, judge: Judge) -> Program | None:
    """The program with one for each region, if it has any."""
    graph = Graph(program)
    swaps: dict[Step, list[Step]] = {}
    regions = [*_regions(graph)]
    taken = {step for own in regions for step in own}
    for own in regions:
        inside, names = set(own), dict[Var, Value]()
        made = (var for step in own for var in step.outputs)
        results = [v for v in made if v in graph.outputs or not inside.issuperset(graph.users[v])]
        steps = renamed(
            sorted({*_prepared(graph, own, taken), *own}, key=graph.position.__getitem__), names
        )
        fresh = {*names.values()}
        read = dict.fromkeys(v for step in steps for v in variables(step.inputs) if v not in fresh)
        region = _Region(
            Program(tuple(read), tuple(steps), tuple(names[v] for v in results), {}), judge
        )
        asking = Step(own[-1].eqn, tuple(region.values), tuple(results), partial(ask, region))
        swaps |= {step: [] for step in own} | {own[-1]: [*steps, asking]}
    steps = [new for step in program.steps for new in swaps.get(step, [step])]
    return program.replace(steps=tuple(steps)).in_order().pruned() if swaps else None
