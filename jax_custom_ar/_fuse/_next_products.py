"""Moves the products that read a call's norm into that call's step, for `_seams` to join."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Var

from jax_custom_ar._base import _config
from jax_custom_ar._fuse import _calls, _placement, _seams, _whole_arrays
from jax_custom_ar._fuse._asking import Answer, Outputs, ask
from jax_custom_ar._fuse._either import Either
from jax_custom_ar._fuse._placement import Placement
from jax_custom_ar._fuse.ir._graph import Graph, Miss, dtype, shape
from jax_custom_ar._fuse.ir._program import Program, Step
from jax_custom_ar._fuse.ir._run import run
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._products import Product, product_before, products_after
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner import _products
from jax_custom_ar._rules import _partitioner
from jax_custom_ar._rules._sharding import Layout


@dataclasses.dataclass(frozen=True)
class Spliced:
    """A call's step, in its parts. It has `placed` on explicit axes, and `either` on automatic."""

    job: _calls.Job
    outputs: Outputs
    scope: str
    placed: Sequence[Placement] = ()
    either: tuple[Either, Program] | None = None


@dataclasses.dataclass(frozen=True)
class _OnWholeArrays:
    """A call and the products that follow it. `norm` is the index of the result that they read."""

    call: Spliced
    norm: int
    products: Sequence[Product]

    def layouts(self, placed: Sequence[Placement], weights: Sequence[Any]) -> list[Layout]:
        """Those of the products, if each device can make its block from what it has."""
        rows, found = (*placed[0].rows, ()), []
        if math.prod(placed[0].block[:-1]) > _products.MOST_PREFETCHING_ROWS:
            raise Miss("it has too many rows")
        if placed[0].scattered is not None:
            raise Miss("it is a reduce-scatter")
        for product, weight in zip(self.products, weights, strict=True):
            summed = -1 if product.transposed else 0
            if weight is None or weight[summed] or {*sum(weight, ())} & {*sum(rows, ())}:
                raise Miss("a weight would have to be gathered")
            sides = (rows, weight) if product.side else (weight, rows)
            origins = (origin.items() for origin in _split.origins(product.step))
            found.append(tuple(sides[side][dim] for ((side, dim),) in origins))
        return found

    def on_device(self, placed: Sequence[Placement], *blocks: jax.Array) -> list[Any]:
        count = len(self.products)
        found: list[Any] = _placement.on_device(self.call.job, placed, *blocks[:-count])
        products = map(
            Product.of_blocks, self.products, [found[self.norm]] * count, blocks[-count:]
        )
        return [*(found[index] for index, _ in self.call.outputs), *products]

    def on_explicit_axes(self, weights: Sequence[jax.Array], *values: Any) -> list[jax.Array]:
        call, lying = self.call, [_split.typed(product.weight) for product in self.products]
        more = _whole_arrays.More(
            partial(_seams.joined, partial(self.on_device, call.placed)),
            weights,
            lying,
            self.layouts(call.placed, lying),
            [product.result.aval for product in self.products],
        )
        return _whole_arrays.on_explicit_axes(
            call.job, call.placed, call.outputs, *values, more=more
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Together:
    """The operands are the results of a call and of its products, its `Either`'s, and the weights.

    If they lie so that a device can do it all, that takes their place, and they are dead code.
    """

    work: _OnWholeArrays
    either: Either

    def __repr__(self) -> str:
        products = [(p.side, p.step.params["dimension_numbers"]) for p in self.work.products]
        return f"Together{self.either, self.work.norm, products}"

    @property
    def outputs(self) -> Outputs:
        return tuple((i, False) for i in range(len(self.either.outputs) + len(self.work.products)))

    def decline(self, miss: Miss) -> None:
        pass

    def answer(self, target: Target, layouts: list[Layout | None]) -> Answer:
        given, count = len(self.outputs), len(self.work.products)
        try:
            placed = self.either.placed(target, layouts[given:-count])
            products = self.work.layouts(placed, layouts[-count:])
            if products != layouts[given - count : given]:
                raise Miss("a product is laid out otherwise")
        except Miss:
            return range(given)
        own = self.either.blocks(placed)
        first = given + len(self.either.job.bundle.results)
        last = first + len(self.either.job.bundle.values)

        def on_device(*blocks: jax.Array) -> list[Any]:
            work = partial(self.work.on_device, placed)
            return _seams.joined(work, *blocks[first:last], *blocks[-count:])

        taken = [*[None] * given, *own.operands, *[None] * count]
        return _partitioner.Blocks(on_device, taken, [*own.results, *products])

    def identity(self, target: Target) -> object:
        settings = _config.matmuls(), _config.prefetch(), _config.dependent_launch()
        return self, self.either.identity(target), settings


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

    def products(results: Sequence[Any]) -> list[Any]:
        known = dict(zip((*step.outputs, *head.inputs), (*results, *sources), strict=True))
        return run(tail, *(known[var] for var in tail.inputs))

    return _on_automatic_axes(work, products, weights, *own)


def _neighbours(graph: Graph, job: _calls.Job) -> tuple[Product, Var, list[Product]] | None:
    """The product before a call, and a norm of it with those that follow, if they may all join."""
    chain, matmuls = job.bundle.first, _config.matmuls()
    term = chain.terms[0]
    simple = len(job.bundle.chains) == len(chain.terms) == 1 and not term.scaled
    idle = matmuls == "off" and not _config.prefetch()
    if job.training or idle or not simple or chain.fp8 or chain.apart or chain.scatters:
        return None
    first = (
        product_before(graph, term.inputs[0]) if chain.written else Product.of(graph, term.step, 1)
    )
    for norm in chain.norms if first and chain.dtype.itemsize == 2 else ():
        following = [*products_after(graph, norm)] if dtype(norm) == chain.dtype else []
        following = [p for p in following if chain.written or shape(p.rows) == shape(norm)]
        if first and following:
            # These are whole arrays' sizes, which no device's exceed.
            small = 2 * math.prod(shape(first.weight)) < _products.FEWEST_BYTES and matmuls != "on"
            tall = (
                math.prod(shape(norm)[:-1]) > _products.MOST_PREFETCHING_ROWS * jax.device_count()
            )
            return None if small or tall else (first, norm, following)
    return None


def _merged(graph: Graph, step: Step, call: Spliced, found: Any) -> Step | None:
    first, norm, following = found
    outputs = (*step.outputs, *(product.result for product in following))
    if call.job.bundle.first.written:
        part = graph.between((first.rows, *step.inputs[1:]), outputs)
        work = partial(_seams.joined, partial(run, part))
        return step.replace(inputs=part.inputs, outputs=outputs, call=work)
    whole = _OnWholeArrays(call, call.job.bundle.results.index(norm), following)
    try:
        if call.placed:
            whole.layouts(call.placed, [_split.typed(product.weight) for product in following])
    except Miss:
        return None
    head = graph.between((), [product.weight for product in following])
    head = head.replace(inputs=tuple(dict.fromkeys(product.source for product in following)))
    tail = graph.between(step.outputs, outputs[len(step.outputs) :])
    work = partial(_calls.scoped, call.scope, partial(_with_whole_arrays, whole, step, head, tail))
    return step.replace(inputs=(*step.inputs, *head.inputs), outputs=outputs, call=work)


def with_next_products(program: Program, before: Graph, calls: Mapping[Step, Spliced]) -> Program:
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
            taken.update(product.step for product in following)
            gone = {graph.maker(product.result) for product in following}
            steps = (merged if s is step else s for s in program.steps if s not in gone)
            program = program.replace(steps=tuple(steps)).pruned()
    return program
