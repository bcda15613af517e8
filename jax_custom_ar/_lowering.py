"""Lowering: one custom call on NVIDIA GPUs, and plain JAX with the same arithmetic elsewhere."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import Mesh

from jax_custom_ar import (
    _compat,
    _composed,
    _connection,
    _custom_call,
    _driver,
    _native,
    _planning,
    _reference,
    _setup,
)
from jax_custom_ar._errors import FallbackWarning
from jax_custom_ar._groups import Groups
from jax_custom_ar._plan import choose
from jax_custom_ar._primitives import PRIMITIVES
from jax_custom_ar._spec import Arrays, Spec, message_shape, one_rank
from jax_custom_ar._topology import Topology

logger = logging.getLogger("jax_custom_ar")

_Context = mlir.LoweringRuleContext
_warned: set[str] = set()
# A workspace has room for one row of every rank if those rows are at most this part of it.
_WIDEST_ROW_SHARE = 12


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _trace(ctx: _Context, args: Sequence[Any], spec: Spec, fn: Callable[[Arrays], Arrays]) -> Any:
    def flat(*arrays: jax.Array) -> list[jax.Array]:
        results = fn(dict(zip(spec.operands, arrays, strict=True)))
        return [results[name] for name in spec.results]

    return mlir.lower_fun(flat, multiple_results=True)(ctx, *args)


def _compose(ctx: _Context, args: Sequence[Any], spec: Spec, reduce: _composed.Reduce) -> Any:
    run = _composed.run if spec.stacked is None else _composed.run_stacked
    return _trace(ctx, args, spec, lambda operands: run(spec, operands, reduce))


def _operands(ctx: _Context, spec: Spec) -> dict[str, jax.ShapeDtypeStruct]:
    return one_rank(spec, dict(zip(spec.operands, ctx.avals_in, strict=True)))


def _is_empty(ctx: _Context, spec: Spec) -> bool:
    return any(isinstance(n, int) and n == 0 for n in message_shape(spec, _operands(ctx, spec)))


def _lower_plain(ctx: _Context, *args: Any, spec: Spec) -> Any:
    if _is_empty(ctx, spec):
        types = dict(zip(spec.results, ctx.avals_out, strict=True))
        return _trace(
            ctx, args, spec, lambda _: {k: jnp.zeros(a.shape, a.dtype) for k, a in types.items()}
        )
    if not spec.collective:
        return _trace(ctx, args, spec, lambda operands: _reference.local(spec, operands))
    islands: _composed.Islands = ()
    if topology := _planning.declared(spec.world):
        plan = choose(topology, _planning.request(spec, _operands(ctx, spec)))
        islands = topology.islands if plan.exchange == "fp8_wire_islands" else ()
    return _compose(ctx, args, spec, _composed.default_reduce(spec, islands))


def _mesh(ctx: _Context) -> Any:
    context = ctx.module_context.axis_context
    return context.mesh if isinstance(context, _compat.SPMDAxisContext) else None


def _local_devices(ctx: _Context) -> list[jax.Device]:
    """This process's devices that the program is most likely to run on."""
    if ctx.module_context.lowering_parameters.for_export:
        return []
    mesh = _mesh(ctx)
    return list(mesh.local_devices) if isinstance(mesh, Mesh) else [_connection.default_device()]


def _obstacle(ctx: _Context) -> str:
    """Why no kernel of ours can be used here, or nothing."""
    context = ctx.module_context.axis_context
    if isinstance(context, _compat.SPMDAxisContext):
        automatic = [a for a in context.mesh.axis_names if a not in context.manual_axes]
        if context.manual_axes and automatic:
            return f"the shard_map leaves the axes {automatic} automatic, so a rank has no known id"
    reasons = (_setup.why_no_kernels(d) for d in _local_devices(ctx) if _driver.is_cuda(d))
    return next(filter(None, reasons), "")


def _place(ctx: _Context, spec: Spec) -> tuple[Groups, _planning.Place]:
    mesh = _mesh(ctx)
    if spec.stacked is not None:
        groups = Groups.of_vmap(spec.world)
        device_sets = [[device] for device in _local_devices(ctx)]
    else:
        groups = Groups.of_mesh(mesh, spec.axes)
        here = isinstance(mesh, Mesh) and _local_devices(ctx)
        device_sets = [list(mesh.devices.flat)] if here else []
    return groups, _planning.place(spec, groups, device_sets)


def _lower_cuda(ctx: _Context, *args: Any, spec: Spec) -> Any:
    # Outside `shard_map`, XLA would gather a sharded array to give it to a custom call.
    partitioned = (
        not spec.collective and getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    )
    if spec.plain_jax or partitioned or _is_empty(ctx, spec):
        return _lower_plain(ctx, *args, spec=spec)
    if not all(isinstance(size, int) for a in _operands(ctx, spec).values() for size in a.shape):
        raise ValueError("x has a symbolic shape; the kernels are planned for concrete sizes")
    _native.apply_environment()
    request = _planning.request(spec, _operands(ctx, spec))
    if obstacle := _obstacle(ctx):
        _warn_once(f"calls run as plain JAX and XLA's collectives: {obstacle}")
        spec = spec.replace(plain_jax=True)
        if not spec.collective:
            return _lower_plain(ctx, *args, spec=spec)
        plan = choose(Topology(spec.world, "none", obstacle), request)
        reduce = _composed.psum if plan.exchange == "psum" else _composed.ordered_sum
        return _compose(ctx, args, spec, reduce)
    if spec.world == 1:
        return _custom_call.emit(ctx, args, spec)

    _connection.refuse_concurrent_scheduling()
    groups, place = _place(ctx, spec)
    plan = choose(place.topology, request)
    logger.debug("%s of %s: %s", spec.name, _operands(ctx, spec)["x"], plan)
    if plan.fallback:
        _warn_once(plan.reason)
    if plan.exchange == "psum":
        return _compose(ctx, args, spec, _composed.psum)
    if plan.exchange == "all_gather":
        return _compose(ctx, args, spec, _composed.ordered_sum)
    widest = place.workspace_bytes // (_WIDEST_ROW_SHARE * spec.world)
    if _planning.has_rows(spec) and request.row_bytes > widest:
        return _compose(ctx, args, spec, _composed.flat_kernel_sum)
    island = place.topology.islands[1] if plan.exchange == "fp8_wire_islands" else ()
    return _custom_call.emit(ctx, args, spec, plan.exchange, groups.key, island)


def register(platform: str) -> None:
    """Lowers to the kernels on `platform`."""
    for primitive in PRIMITIVES.values():
        mlir.register_lowering(primitive, _lower_cuda, platform=platform)


for _primitive in PRIMITIVES.values():
    mlir.register_lowering(_primitive, _lower_plain)
register("cuda")
