"""Moves the matmuls that read a call's norm into that call's step, for `_matmul_calls` to join."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Var

from jax_custom_ar._base import _config
from jax_custom_ar._fuse import _calls, _matmul_calls, _placement, _whole_arrays
from jax_custom_ar._fuse._asking import Answer, Layouts, Outputs, ask, same
from jax_custom_ar._fuse._either import Either
from jax_custom_ar._fuse._placement import Placement
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._matmuls import Matmul, matmul_before, matmuls_after
from jax_custom_ar._ir._graph import Graph, Miss, dtype, shape
from jax_custom_ar._ir._program import Program, Step
from jax_custom_ar._ir._run import run
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner import _matmuls
from jax_custom_ar._rules import _partitioner
from jax_custom_ar._rules._sharding import Layout


@dataclasses.dataclass(frozen=True)
class Spliced:
    """A call's step, in its parts. It has `placed` on explicit axes, and `either` on automatic."""

    job: _calls.Job
    outputs: Outputs
    avals: Sequence[Any]
    scope: str
    placed: Sequence[Placement] = ()
    either: tuple[Either, Program] | None = None


@dataclasses.dataclass(frozen=True)
class _OnWholeArrays:
    """A call and the matmuls that follow it. `norm` is the index of the result that they read."""

    call: Spliced
    norm: int
    matmuls: Sequence[Matmul]

    def layouts(self, placed: Sequence[Placement], weights: Sequence[Any]) -> list[Layout]:
        """Those of the matmuls' results, if each device can make its block from what it has."""
        rows, found = (*placed[0].rows, ()), []
        if math.prod(placed[0].block[:-1]) > _matmuls.MOST_PREFETCHING_ROWS:
            raise Miss("it has too many rows")
        if placed[0].scattered is not None:
            raise Miss("it is a reduce-scatter")
        for matmul, weight in zip(self.matmuls, weights, strict=True):
            summed = -1 if matmul.transposed else 0
            if weight is None or weight[summed] or {*sum(weight, ())} & {*sum(rows, ())}:
                raise Miss("a weight would have to be gathered")
            sides = (rows, weight) if matmul.side else (weight, rows)
            origins = (origin.items() for origin in _split.origins(matmul.step))
            found.append(tuple(sides[side][dim] for ((side, dim),) in origins))
        return found

    def on_device(self, placed: Sequence[Placement], *blocks: jax.Array) -> list[Any]:
        count = len(self.matmuls)
        found: list[Any] = _placement.on_device(self.call.job, placed, *blocks[:-count])
        following = map(Matmul.of_blocks, self.matmuls, [found[self.norm]] * count, blocks[-count:])
        return [*(found[index] for index, _ in self.call.outputs), *following]

    def on_explicit_axes(self, weights: Sequence[jax.Array], *values: Any) -> list[jax.Array]:
        call, weight_layouts = self.call, [_split.typed(matmul.weight) for matmul in self.matmuls]
        more = _whole_arrays.More(
            partial(_matmul_calls.joined, partial(self.on_device, call.placed)),
            weights,
            weight_layouts,
            self.layouts(call.placed, weight_layouts),
            [matmul.result.aval for matmul in self.matmuls],
        )
        return _whole_arrays.on_explicit_axes(
            call.job, call.placed, call.outputs, call.avals, *values, more=more
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Together:
    """The operands are the results of a call and of its matmuls, its `Either`'s, and the weights.

    If their shardings let a device do it all, that takes their place, and they are dead code.
    """

    work: _OnWholeArrays
    either: Either

    @property
    def outputs(self) -> Outputs:
        return same(len(self.either.outputs) + len(self.work.matmuls))

    def decline(self, miss: Miss) -> None:
        pass

    def answer(self, target: Target, layouts: Layouts, results: Layouts) -> Answer:
        given, count = len(self.outputs), len(self.work.matmuls)
        try:
            placed = self.either.placed(target, layouts[given:-count], results[:-count])
            following = self.work.layouts(placed, layouts[-count:])
            if following != layouts[given - count : given]:
                raise Miss("a matmul's result is sharded otherwise")
        except Miss:
            return range(given)
        own = self.either.blocks(placed)
        first = given + len(self.either.job.bundle.results)
        last = first + len(self.either.job.bundle.values)

        def on_device(*blocks: jax.Array) -> list[Any]:
            work = partial(self.work.on_device, placed)
            return _matmul_calls.joined(work, *blocks[first:last], *blocks[-count:])

        taken = [*[None] * given, *own.operands, *layouts[-count:]]
        return _partitioner.Blocks(on_device, taken, [*own.results, *following])

    def identity(self, target: Target) -> object:
        settings = _config.matmuls(), _config.prefetch(), _config.dependent_launch()
        return self.either.identity(target), self.work.norm, self.work.matmuls, settings


def _on_automatic_axes(
    work: _OnWholeArrays, tail: Callable[..., Sequence[Any]], weights: Sequence[Any], *args: Any
) -> Any:
    assert work.call.either is not None
    either, original = work.call.either
    operands = _whole_arrays.operands_of(either, original, *args)
    results = ask(either, *operands)
    return ask(_Together(work, either), *results, *tail(results), *operands, *weights)


def _with_whole_arrays(
    work: _OnWholeArrays, step: Step, head: Program, tail: Program, *args: Any
) -> Any:
    own, sources = args[: len(step.inputs)], args[len(step.inputs) :]
    weights = run(head, *sources)
    if not work.call.either:
        return work.on_explicit_axes(weights, *own)

    def matmuls(results: Sequence[Any]) -> list[Any]:
        known = dict(zip((*step.outputs, *head.inputs), (*results, *sources), strict=True))
        return run(tail, *(known[var] for var in tail.inputs))

    return _on_automatic_axes(work, matmuls, weights, *own)


def _neighbours(graph: Graph, job: _calls.Job) -> tuple[Matmul, Var, list[Matmul]] | None:
    """The matmul before a call, and a norm of it with those that follow, if they may all join."""
    chain, setting = job.bundle.first, _config.matmuls()
    term = chain.terms[0]
    simple = len(job.bundle.chains) == len(chain.terms) == 1 and not term.scaled
    idle = setting == "off" and not _config.prefetch()
    if idle or not simple or chain.fp8 or chain.scatters:
        return None
    first = (
        matmul_before(graph, term.inputs[0]) if chain.written else Matmul.of(graph, term.step, 1)
    )
    for norm in chain.norms if first and chain.dtype.itemsize == 2 else ():
        following = [*matmuls_after(graph, norm)] if dtype(norm) == chain.dtype else []
        following = [p for p in following if chain.written or shape(p.rows) == shape(norm)]
        if first and following:
            # These are whole arrays' sizes, which no device's exceed.
            small = 2 * math.prod(shape(first.weight)) < _matmuls.FEWEST_BYTES and setting != "on"
            tall = math.prod(shape(norm)[:-1]) > _matmuls.MOST_PREFETCHING_ROWS * jax.device_count()
            return None if small or tall else (first, norm, following)
    return None


def _merged(graph: Graph, step: Step, call: Spliced, found: Any) -> Step | None:
    first, norm, following = found
    outputs = (*step.outputs, *(matmul.result for matmul in following))
    if call.job.bundle.first.written:
        part = graph.between((first.rows, *step.inputs[1:]), outputs)
        work = partial(_matmul_calls.joined, partial(run, part))
        return step.replace(inputs=part.inputs, outputs=outputs, call=work)
    whole = _OnWholeArrays(call, call.job.bundle.results.index(norm), following)
    try:
        if call.placed:
            whole.layouts(call.placed, [_split.typed(matmul.weight) for matmul in following])
    except Miss:
        return None
    head = graph.between((), [matmul.weight for matmul in following])
    head = head.replace(inputs=tuple(dict.fromkeys(matmul.source for matmul in following)))
    tail = graph.between(step.outputs, outputs[len(step.outputs) :])
    work = partial(_calls.scoped, call.scope, partial(_with_whole_arrays, whole, step, head, tail))
    return step.replace(inputs=(*step.inputs, *head.inputs), outputs=outputs, call=work)


def with_next_matmuls(program: Program, before: Graph, calls: Mapping[Step, Spliced]) -> Program:
    """`program` has the calls, and `before` is what it was without them."""
    taken = {step for call in calls.values() for step in call.job.bundle.sums}
    for step, call in calls.items():
        if step not in program.steps or not (found := _neighbours(before, call.job)):
            continue
        first, norm, following = found
        graph = Graph(program)
        following = [p for p in following if p.step not in taken and graph.maker(p.result)]
        free = not call.job.bundle.first.written or first.step not in taken
        if free and following and (merged := _merged(graph, step, call, (first, norm, following))):
            taken.update(matmul.step for matmul in following)
            gone = {graph.maker(matmul.result) for matmul in following}
            steps = (merged if s is step else s for s in program.steps if s not in gone)
            program = program.replace(steps=tuple(steps)).pruned()
    return program
