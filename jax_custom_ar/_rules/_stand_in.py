"""A primitive for rewritten work, which keeps the work that it replaces.

It runs the rewrite, and is differentiated by a form that keeps the derivative's rules. Whatever
looks at the model's own operations gets the original: `checkify`, `jax_debug_nans` and
transposition. So does a place where XLA would do every exchange of the rewrite anyway.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from jax_custom_ar._base import _compat
from jax_custom_ar._call._call import Call
from jax_custom_ar._ir._graph import Miss
from jax_custom_ar._ir._program import STAND_IN
from jax_custom_ar._peers._places import Target
from jax_custom_ar._rules import _lowering

_Flat = Callable[..., Sequence[Any]]
_Traced = Callable[[], Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Others:
    """The other forms, each traced when it is first needed."""

    original: _Traced
    differentiable: _Traced
    decline: Callable[[Miss], None]

    def __repr__(self) -> str:
        return "..."


def _later(function: _Flat, args: Sequence[Any]) -> _Traced:
    types, context = [*map(jax.typeof, args)], _compat.tracing_context()

    @functools.cache
    def traced() -> Any:
        with context():
            return jax.make_jaxpr(lambda *own: [*function(*own)])(*types)

    return traced


def stand_in(
    rewrite: _Flat,
    original: _Flat,
    differentiable: _Flat,
    decline: Callable[[Miss], None] = lambda _: None,
) -> _Flat:
    """`rewrite`. All three take arrays, and give results of the same values and types.

    Args:
      decline: is told why, if the original is lowered.
    """

    def call(*args: Any) -> Sequence[Any]:
        others = _Others(_later(original, args), _later(differentiable, args), decline)
        return _stand_in_p.bind(*args, call_jaxpr=_later(rewrite, args)(), others=others)

    return call


def evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args)


def _eagerly(*args: Any, call_jaxpr: Any, others: _Others) -> list[Any]:
    debugs = jax.debug_nans.value or jax.debug_infs.value
    return evaluate(others.original() if debugs else call_jaxpr, *args)


def _transpose(cotangents: Any, *args: Any, call_jaxpr: Any, others: _Others) -> Any:
    linear = {i: a.aval for i, a in enumerate(args) if ad.is_undefined_primal(a)}
    given = {i: c for i, c in enumerate(cotangents) if not isinstance(c, ad.Zero)}

    def function(values: dict[int, Any]) -> dict[int, Any]:
        results = evaluate(others.original(), *(values.get(i, a) for i, a in enumerate(args)))
        return {i: results[i] for i in given}

    found: dict[int, Any] = jax.linear_transpose(function, linear)(given)[0] if given else {}
    return [found.get(i) for i in range(len(args))]


def _batch(axis: Any, args: Any, dims: Any, *, call_jaxpr: Any, others: _Others) -> Any:
    # A call may batch a result that the model does not, whose copies are then equal.
    with _compat.with_axis(axis):
        _, wanted = _compat.batch_jaxpr(others.original(), axis, dims)

    def batched(traced: _Traced, *arrays: Any) -> list[Any]:
        with _compat.with_axis(axis):
            jaxpr, found = _compat.batch_jaxpr(traced(), axis, dims)
        return [
            jax.lax.index_in_dim(result, 0, own, keepdims=False)
            if to is None and own is not None
            else _compat.match_axis(axis, own, to, result)
            for result, own, to in zip(evaluate(jaxpr, *arrays), found, wanted, strict=True)
        ]

    forms = (lambda: call_jaxpr), others.original, others.differentiable
    rewrite, original, differentiable = (functools.partial(batched, form) for form in forms)
    return stand_in(rewrite, original, differentiable, others.decline)(*args), wanted


def _why_xla(jaxpr: Any, target: Target) -> Iterator[str]:
    """For each exchange, why XLA would do it. Nothing stands for one that is ours, or may be."""
    for eqn in jaxpr.eqns:
        call, inner = eqn.params.get("call"), target
        if isinstance(call, Call) and call.collective:
            types = dict(zip(call.operands, (v.aval for v in eqn.invars), strict=True))
            plan = target.on_gpus(call, call.one_rank(types))
            if target.gpu:
                _lowering.warn(plan)
            yield "" if plan.ours or not call.ranks.is_auto else plan.reason
        elif "question" in eqn.params:
            yield ""
        elif eqn.primitive.name == "shard_map":
            manual = (*target.manual_axes, *eqn.params["newly_manual_axes"])
            inner = dataclasses.replace(target, mesh=eqn.params["mesh"], manual_axes=manual)
        reasons = [r for body in core.jaxprs_in_params(eqn.params) for r in _why_xla(body, inner)]
        hides = eqn.params.get("hides_any")
        yield from (
            [""] if hides and all(reasons) and hides(eqn.params["call_jaxpr"], inner) else reasons
        )


def _lower(
    gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call_jaxpr: Any, others: _Others
) -> Any:
    reasons = [*_why_xla(call_jaxpr.jaxpr, _lowering.target_of(ctx, gpu))]
    if reasons and all(reasons):
        others.decline(Miss(reasons[0]))
        call_jaxpr = others.original()
    return _compat.lower_in_place(ctx, *args, call_jaxpr=call_jaxpr)


_stand_in_p = core.Primitive(STAND_IN)
_compat.like_a_call(_stand_in_p)
_stand_in_p.def_impl(_eagerly)
_compat.differentiate_as(_stand_in_p, lambda params: params["others"].differentiable())
ad.primitive_transposes[_stand_in_p] = _transpose
_compat.fancy_primitive_batchers[_stand_in_p] = _batch
_compat.checkify_as(_stand_in_p, lambda params: params["others"].original())
_lowering.define(_stand_in_p, _lower)
