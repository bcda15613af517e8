"""Lowering: asks for the call's plan, and emits what that says."""

import functools
import logging
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jax_custom_ar._base import _compat, _native
from jax_custom_ar._base._errors import FallbackWarning
from jax_custom_ar._call._call import Call
from jax_custom_ar._peers import _connection
from jax_custom_ar._peers._places import Target
from jax_custom_ar._rules import _custom_call, _in_steps
from jax_custom_ar._rules._primitives import PRIMITIVES

logger = logging.getLogger("jax_custom_ar")

_warned: set[str] = set()


def _target(ctx: mlir.LoweringRuleContext, gpu: bool) -> Target:
    context = ctx.module_context.axis_context
    at_hand = not ctx.module_context.lowering_parameters.for_export
    if isinstance(context, _compat.SPMDAxisContext):
        return Target(gpu, context.mesh, tuple(context.manual_axes), at_hand=at_hand)
    return Target(gpu, devices=getattr(context, "num_devices", 1), at_hand=at_hand)


def _lower(gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call: Call) -> Any:
    target = _target(ctx, gpu)
    operands = call.one_rank(dict(zip(call.operands, ctx.avals_in, strict=True)))
    plan = target.plan(call, operands)
    if gpu and call.collective:
        logger.debug("%s of %s: %s", call.name, operands["x"], plan)
    if plan.warning and plan.warning not in _warned:
        _warned.add(plan.warning)
        warnings.warn(plan.warning, FallbackWarning, stacklevel=2)
    if plan.route == "kernel":
        _native.apply_environment()
        group = ""
        if call.ranks.world > 1:
            _connection.refuse_concurrent_scheduling()
            group = target.groups(call).key
        return _custom_call.emit(ctx, args, call, plan, group)

    def in_steps(*arrays: jax.Array) -> list[jax.Array]:
        if plan.route == "empty":
            return [jnp.zeros(result.shape, result.dtype) for result in ctx.avals_out]
        results = _in_steps.run(call, plan, dict(zip(call.operands, arrays, strict=True)))
        return [results[name] for name in call.results]

    return mlir.lower_fun(in_steps, multiple_results=True)(ctx, *args)


def register(platform: str) -> None:
    """Lowers to the kernels on `platform`."""
    for primitive in PRIMITIVES.values():
        mlir.register_lowering(primitive, functools.partial(_lower, True), platform=platform)


for _primitive in PRIMITIVES.values():
    mlir.register_lowering(_primitive, functools.partial(_lower, False))
register("cuda")
