"""`explain`."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jax_custom_ar._api._all_reduce import all_reduce
from jax_custom_ar._api._all_reduce_rms_norm import all_reduce_rms_norm
from jax_custom_ar._api._matmul import matmul_all_reduce_rms_norm
from jax_custom_ar._base._axes import AxisName, as_axes
from jax_custom_ar._call._call import Call
from jax_custom_ar._peers import _driver
from jax_custom_ar._peers._places import Target, declared
from jax_custom_ar._planner._groups import Groups
from jax_custom_ar._planner._route import Plan


def _stand_in(leaf: Any) -> Any:
    return jnp.empty(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _first_call(operation: Callable[..., Any], axes: dict[Hashable, int], *given: Any) -> Any:
    """The record and the operands of what `operation(x, axes, **options)` runs first."""
    axis = object()

    def trace() -> Any:
        x, options = jax.tree.map(_stand_in, given)
        leading = x if operation is matmul_all_reduce_rms_norm else (x,)
        return operation(*leading, axis, **options)

    jaxpr = jax.make_jaxpr(trace, axis_env=[(axis, math.prod(axes.values()))])()
    for eqn in jaxpr.eqns:
        if isinstance(call := eqn.params.get("call"), Call):
            operands = dict(zip(call.operands, (v.aval for v in eqn.invars), strict=True))
            return call.across(axes=tuple(axes)), operands
    raise ValueError("the operation makes no call of this library on these arguments")


def explain(
    x: Any,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    *,
    operation: Callable[..., Any] | None = None,
    **options: Any,
) -> Plan:
    """How a call would run on `mesh`, and why.

    Inside a `shard_map` it answers for a call made there, and elsewhere for one over all axes.

    Args:
      x: one rank's input: an array, a `jax.ShapeDtypeStruct`, or an expert source of either.
        For `matmul_all_reduce_rms_norm` it is `(a, w)`.
      mesh: on GPUs it is connected, unless a topology has been declared.
      axis_name: the axis, or tuple of axes, to sum over.
      operation: a function of ours that takes `x` and `axis_name`, such as `reduce_scatter`. By
        default it is `all_reduce_rms_norm`, or with no option but `strategy`, `all_reduce`.
      **options: the operation's.
    """
    Groups.of_mesh(mesh, axis_name)  # checks the names
    axes = {axis: mesh.shape[axis] for axis in as_axes(axis_name)}
    operation = operation or (all_reduce_rms_norm if options.keys() - {"strategy"} else all_reduce)
    call, operands = _first_call(operation, axes, x, options)
    concrete = isinstance(mesh, Mesh)
    gpu = (
        not concrete
        or bool(declared(call.ranks.world))
        or all(map(_driver.is_cuda, mesh.devices.flat))
    )
    manual = jax.sharding.get_abstract_mesh().manual_axes or mesh.axis_names
    return Target(gpu, mesh, manual).plan(call, call.one_rank(operands))
