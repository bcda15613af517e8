"""`explain`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jax_custom_ar._base._axes import AxisName, as_axes
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._peers import _driver
from jax_custom_ar._peers._places import Target, declared
from jax_custom_ar._planner._groups import Groups
from jax_custom_ar._planner._route import Plan


def explain(x: Any, mesh: Mesh | AbstractMesh, axis_name: AxisName, **options: Any) -> Plan:
    """How a call would run on `mesh`, and why.

    Inside a `shard_map` it answers for a call made there, and elsewhere for one over all axes.

    Args:
      x: one rank's input: an array, a `jax.ShapeDtypeStruct`, or an expert source of either.
      mesh: on GPUs it is connected, unless a topology has been declared.
      axis_name: the axis, or tuple of axes, to sum over.
      **options: those of `all_reduce_rms_norm`. With none but `strategy`, the call is `all_reduce`.
    """
    world = Groups.of_mesh(mesh, axis_name).world
    strategy, has_epilogue = options.pop("strategy", "auto"), bool(options)
    sharded = options.pop("shard_residual", False)
    collective = Collective.read(as_axes(axis_name), world, strategy, sharded)
    found: list[Any] = []

    def trace() -> None:
        def stand_in(leaf: Any) -> Any:
            abstract = isinstance(leaf, jax.ShapeDtypeStruct)
            return jnp.empty(leaf.shape, leaf.dtype) if abstract else leaf

        source, rest = jax.tree.map(stand_in, (x, options))
        call, operands = Call.read(source, collective, rest if has_epilogue else None)
        call.result_types(operands)
        found.extend((call, call.one_rank(operands)))

    jax.eval_shape(trace)
    concrete = isinstance(mesh, Mesh)
    gpu = not concrete or bool(declared(world)) or all(map(_driver.is_cuda, mesh.devices.flat))
    manual = jax.sharding.get_abstract_mesh().manual_axes or mesh.axis_names
    return Target(gpu, mesh, manual).plan(*found)
