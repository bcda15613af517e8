"""Lowering: asks for the call's plan, and emits what that says."""

import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh

from jax_custom_ar._base import _compat, _native
from jax_custom_ar._base._errors import FallbackWarning
from jax_custom_ar._call._arguments import Arrays, Types
from jax_custom_ar._call._call import Call
from jax_custom_ar._peers import _scheduling  # noqa: F401
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner._route import Place, Plan, route
from jax_custom_ar._rules import _automatic, _custom_call, _in_steps
from jax_custom_ar._rules._primitives import PRIMITIVES

logger = logging.getLogger("jax_custom_ar")

# Marks XLA's collectives where, off GPUs, they take the place of a kernel of ours.
IN_OUR_PLACE = "ours_on_gpus"

_rules: dict[Primitive, Callable[..., Any]] = {}
_warned: set[str] = set()


def target_of(ctx: mlir.LoweringRuleContext, gpu: bool) -> Target:
    context: Any = ctx.module_context.axis_context
    manual, count = tuple(getattr(context, "manual_axes", ())), getattr(context, "num_devices", 1)
    mesh: Mesh | AbstractMesh | None
    if isinstance(context, _compat.SPMDAxisContext):
        mesh = context.mesh
    elif getattr(context, "abstract_mesh", None) is not None:
        names, sizes = context.abstract_mesh.axis_names, context.abstract_mesh.axis_sizes
        mesh = Mesh(np.reshape(context.device_assignment, sizes), names)
    else:
        typed = (aval.sharding.mesh for aval in ctx.avals_in)  # type: ignore[attr-defined]
        mesh = next((mesh for mesh in typed if mesh.size == count > 1), None)
    at_hand = not ctx.module_context.lowering_parameters.for_export
    return Target(gpu, mesh, manual, count, at_hand)


def group_of(call: Call, target: Target) -> str:
    """The key of the ranks of a call that is about to become a kernel."""
    _native.apply_environment()
    if call.ranks.world == 1:
        return ""
    return target.groups(call).key


def launch(
    ctx: mlir.LoweringRuleContext, args: Sequence[Any], call: Call, plan: Plan, target: Target
) -> Sequence[Any]:
    """The custom call for a plan whose route is the kernel."""
    return _custom_call.emit(ctx, args, call, plan, group_of(call, target))


def warn(plan: Plan) -> None:
    if plan.warning and plan.warning not in _warned:
        _warned.add(plan.warning)
        warnings.warn(plan.warning, FallbackWarning, stacklevel=2)


def planned(target: Target, call: Call, operands: Types) -> tuple[Place, Plan]:
    """Where a call runs on one rank's `operands`, and how. The log and the user are told."""
    place = target.place(call, operands)
    plan = route(call.request(operands), place)
    if target.gpu and call.collective:
        logger.debug("%s of %s: %s", call.name, operands["x"], plan)
    warn(plan)
    return place, plan


def in_steps(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    call: Call,
    target: Target,
    run: Callable[[Arrays], Arrays],
) -> Sequence[Any]:
    """What `run` does with the call's operands, in the place of its kernel."""

    def steps(*arrays: jax.Array) -> list[jax.Array]:
        named = dict(zip(call.operands, arrays, strict=True))
        stands_in = not target.gpu and call.ranks.world > 1
        ours = stands_in and target.on_gpus(call, call.one_rank(named)).ours
        with set_xla_metadata(**{IN_OUR_PLACE: True} if ours else {}):
            results = run(named)
        return [results[name] for name in call.results]

    return mlir.lower_fun(steps, multiple_results=True)(ctx, *args)


def _lower(gpu: bool, ctx: mlir.LoweringRuleContext, *args: Any, call: Call) -> Any:
    target = target_of(ctx, gpu)
    operands = call.one_rank(dict(zip(call.operands, ctx.avals_in, strict=True)))
    place, plan = planned(target, call, operands)
    if plan.route == "kernel" and target.awaits_partitioner(call):
        return _automatic.lower(ctx, args, call, target, place)
    if plan.route == "kernel":
        return launch(ctx, args, call, plan, target)

    def run(arrays: Arrays) -> Arrays:
        if plan.route != "empty":
            return _in_steps.run(call, plan, arrays)
        types = zip(call.results, ctx.avals_out, strict=True)
        return {name: jnp.zeros(result.shape, result.dtype) for name, result in types}

    return in_steps(ctx, args, call, target, run)


def define(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Lowers `primitive` by `rule`, which is first told whether that is for NVIDIA GPUs."""
    _rules[primitive] = rule
    mlir.register_lowering(primitive, functools.partial(rule, False))
    mlir.register_lowering(primitive, functools.partial(rule, True), platform="cuda")


def register(platform: str) -> None:
    """Lowers to the kernels on another platform too."""
    for primitive, rule in _rules.items():
        mlir.register_lowering(primitive, functools.partial(rule, True), platform=platform)


for _primitive in PRIMITIVES.values():
    define(_primitive, _lower)
