"""The primitives of a call that its caller starts, and finishes later.

A start gives its call's results, the other buffers of its exchange, and a ticket. A finish gives
those results back. Wherever the exchange cannot run on the side stream, and under `grad` and
`vmap`, the start is the whole call and the finish does nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._ir._graph import Graph, is_reshape
from jax_custom_ar._ir._program import Step, from_jaxpr, variables
from jax_custom_ar._ir._run import run
from jax_custom_ar._planner._route import Plan
from jax_custom_ar._rules import _aside, _lowering
from jax_custom_ar._rules._products import Product, is_matmul
from jax_custom_ar._rules._stand_in import evaluate
from jax_custom_ar._rules._windows import NO_WINDOWS


@dataclasses.dataclass(eq=False, repr=False)
class Started:
    """One start of the work in `jaxpr`, and how far the program has come with it."""

    jaxpr: Any
    source: str
    bound: bool = False  # If lowering comes before this, it is of the start alone, outside `jit`.
    finished: bool = False

    def __post_init__(self) -> None:
        self.program = from_jaxpr(self.jaxpr)
        self.exchange, self._places = self._last_exchange()

    def __repr__(self) -> str:
        return "..."

    def _last_exchange(self) -> tuple[Step | None, list[int]]:
        """The exchange whose results are all of the work's, and the place of each among its own."""
        graph = Graph(self.program)

        def is_free(step: Step) -> bool:
            return is_reshape(step) or step.name == "pvary"

        origins = [graph.behind(value, is_free) for value in self.program.outputs]
        step, *others = {*map(graph.maker, origins)} or [None]
        if others or not step or not _aside.is_exchange(step):
            return None, []
        places = [step.outputs.index(var) for var in variables(origins)]
        return (step, places) if len({*places}) == len(places) else (None, [])

    def order(self) -> list[int]:
        """The places among the exchange's buffers of what the start gives."""
        count = len(_aside.buffers_of(self.exchange)) if self.exchange else 0
        return [*self._places, *(at for at in range(count) if at not in self._places)]

    def further_types(self) -> list[Any]:
        """Those of what the start gives beyond the results."""
        buffers = _aside.buffers_of(self.exchange) if self.exchange else []
        return [*(buffers[at] for at in self.order()[len(self._places) :]), _aside.TICKET]

    def plan(self, ctx: mlir.LoweringRuleContext, gpu: bool) -> Plan | None:
        call = _aside.call_of(self.exchange) if self.exchange and self.bound and gpu else None
        aside = call and _lowering.target_of(ctx, gpu).aside(*call)
        return aside.usual.plan if aside else None


def start(started: Started, *args: Any) -> list[Any]:
    *given, ticket = _start_p.bind(*args, started=started)
    given.append(_finished_p.bind(ticket, started=started))
    started.bound = True
    return given


def finish(started: Started, *given: Any) -> list[Any]:
    started.finished = True
    return _finish_p.bind(*given, started=started)


def beside(started: Started, jaxpr: Any, *args: Any) -> list[Any]:
    """The work of `jaxpr`, whose matmuls leave the exchange its multiprocessors."""
    return _beside_p.bind(*args, call_jaxpr=jaxpr, started=started)


def _whole(started: Started, *args: Any) -> list[Any]:
    unused = (ad.zeros_like_aval(aval) for aval in started.further_types())
    return [*evaluate(started.jaxpr, *args), *unused]


def _forked(started: Started, plan: Plan, *args: Any) -> list[Any]:
    program, step = started.program, started.exchange
    assert step is not None
    operands = run(program.replace(outputs=step.inputs).pruned(), *args)
    *buffers, ticket = _aside.fork(step, plan, NO_WINDOWS, *operands, _aside.first_ticket())
    given = [buffers[at] for at in started.order()]
    for at, aval in enumerate(started.jaxpr.out_avals):
        given[at] = given[at].reshape(aval.shape)
    return [*given, ticket]


def _joined(started: Started, plan: Plan, *given: Any) -> list[Any]:
    assert started.exchange is not None
    by_place = dict(zip(started.order(), given[:-1], strict=True))
    buffers = [by_place[at] for at in sorted(by_place)]
    results = _aside.join(started.exchange, plan, *buffers, given[-1])
    return [results[at] for at in started.order()[: len(started.jaxpr.out_avals)]]


def _lower_finished(ctx: mlir.LoweringRuleContext, ticket: Any, *, started: Started) -> Any:
    if started.bound and not started.finished:
        raise ValueError(
            f"the start at {started.source} is never finished; pass what it returned to a finish"
        )
    return [ticket]


def _lower_start(gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, started: Started) -> Any:
    plan = started.plan(ctx, gpu)
    work = functools.partial(_forked, started, plan) if plan else functools.partial(_whole, started)
    return mlir.lower_fun(work, multiple_results=True)(ctx, *args)


def _lower_finish(gpu: bool, ctx: mlir.LoweringRuleContext, *given: Any, started: Started) -> Any:
    if not (plan := started.plan(ctx, gpu)):
        return given[: len(ctx.avals_out)]
    work = functools.partial(_joined, started, plan)
    return mlir.lower_fun(work, multiple_results=True)(ctx, *given)


def _lower_beside(
    gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call_jaxpr: Any, started: Started
) -> Any:
    if not (started.finished and (plan := started.plan(ctx, gpu))):
        return _compat.lower_in_place(ctx, *args, call_jaxpr=call_jaxpr)
    graph = Graph(from_jaxpr(call_jaxpr))

    def product(step: Step, *sides: Any) -> list[Any]:
        work = Product.of(graph, step)
        return work(plan.multiprocessors, (None, None), *sides, _aside.first_ticket())[:1]

    steps = (
        step.replace(call=functools.partial(product, step)) if is_matmul(graph, step) else step
        for step in graph.program.steps
    )
    work = functools.partial(run, graph.program.replace(steps=tuple(steps)))
    return mlir.lower_fun(work, multiple_results=True)(ctx, *args)


def _start_types(*_: Any, started: Started) -> tuple[list[Any], Any]:
    return [*started.jaxpr.out_avals, *started.further_types()], started.jaxpr.effects


def _whole_jaxpr(started: Started) -> Any:
    return jax.make_jaxpr(functools.partial(_whole, started))(*started.jaxpr.in_avals)


def _as_plain_work(primitive: Primitive, jaxpr_of: Callable[[dict[str, Any]], Any]) -> None:
    """Outside `jit`, and under every transformation, it is `jaxpr_of(parameters)`."""

    def batch(axis: Any, args: Any, dims: Any, **params: Any) -> Any:
        with _compat.with_axis(axis):
            jaxpr, found = _compat.batch_jaxpr(jaxpr_of(params), axis, dims)
        return evaluate(jaxpr, *args), found

    primitive.def_impl(lambda *args, **params: evaluate(jaxpr_of(params), *args))
    _compat.differentiate_as(primitive, jaxpr_of)
    _compat.checkify_as(primitive, jaxpr_of)
    _compat.fancy_primitive_batchers[primitive] = batch


def _results(given: Sequence[Any], started: Started) -> list[Any]:
    return [*given[: len(started.jaxpr.out_avals)]]


def _identity_jaxpr(started: Started) -> Any:
    types = *started.jaxpr.out_avals, *started.further_types()
    return jax.make_jaxpr(lambda *given: _results(given, started))(*types)


def _batch_finish(given: Any, dims: Any, *, started: Started) -> Any:
    return _results(given, started), _results(dims, started)


_start_p, _finish_p = Primitive("start"), Primitive("finish")
_start_p.multiple_results = _finish_p.multiple_results = True
_start_p.def_effectful_abstract_eval(_start_types)
_as_plain_work(_start_p, lambda params: _whole_jaxpr(params["started"]))
_lowering.define(_start_p, _lower_start)

_finish_p.def_impl(lambda *given, started: _results(given, started))
_finish_p.def_abstract_eval(lambda *given, started: _results(given, started))
_compat.differentiate_as(_finish_p, lambda params: _identity_jaxpr(params["started"]))
batching.primitive_batchers[_finish_p] = _batch_finish
_lowering.define(_finish_p, _lower_finish)

_beside_p = Primitive("beside")
_compat.like_a_call(_beside_p)
_as_plain_work(_beside_p, lambda params: params["call_jaxpr"])
_lowering.define(_beside_p, _lower_beside)

# Passes a ticket on, if its start has a finish. Unlike the start, it outlasts transformations.
_finished_p = Primitive("finished_later")
_finished_p.def_impl(lambda ticket, started: ticket)
_finished_p.def_abstract_eval(lambda ticket, started: ticket)
batching.defvectorized(_finished_p)
mlir.register_lowering(_finished_p, _lower_finished)
