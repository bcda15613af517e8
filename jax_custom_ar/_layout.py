"""Calls on whole arrays, outside `shard_map`: each device works on the rows that it holds."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_custom_ar._primitives import bind
from jax_custom_ar._quant import swizzle
from jax_custom_ar._spec import Arrays, Spec

Rows = tuple[tuple[Hashable, ...], ...]  # the mesh axes that split each leading dimension
Layouts = dict[str, PartitionSpec]


def entry_axes(entry: Any) -> tuple[Hashable, ...]:
    """The axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def typed_layout(x: jax.Array) -> Rows:
    """The explicit axes that split each dimension of `x`."""
    return tuple(map(entry_axes, jax.typeof(x).sharding.spec))


def partition(dimensions: Sequence[tuple[Hashable, ...]]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in dimensions))


def mesh_of(arrays: Arrays) -> Mesh | AbstractMesh:
    """The mesh that the arrays are on, with its devices if they are known. It may be empty."""
    context = jax.sharding.get_abstract_mesh()
    if not context.empty:
        return context
    for array in arrays.values():
        if not isinstance(array, jax.core.Tracer) and isinstance(array.sharding, NamedSharding):
            return array.sharding.mesh
    meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
    return next((mesh for mesh in meshes if not mesh.empty), context)


def _reshard(x: jax.Array, mesh: Mesh | AbstractMesh, layout: PartitionSpec) -> jax.Array:
    """`shard_map` moves data over automatic axes by itself, but over explicit ones only if told."""
    wanted = [tuple(a for a in entry_axes(entry) if a in mesh.explicit_axes) for entry in layout]
    wanted += [()] * (x.ndim - len(wanted))
    if typed_layout(x) == tuple(wanted):
        return x
    return jax.reshard(x, NamedSharding(mesh, partition(wanted)))


def map_rows(
    call: Callable[[Spec, Arrays], Arrays],
    spec: Spec,
    arrays: Arrays,
    mesh: Mesh | AbstractMesh,
    rows: Rows,
    layouts: Layouts,
    manual: Sequence[Hashable],
) -> Arrays:
    """Runs `call` on each device's block of `rows`.

    Arrays are replicated and results are split as `rows`, unless `layouts` names them.
    """
    # Swizzled scales interleave the rows of all devices, so they are laid out afterwards.
    swizzle_after = spec.quant is not None and spec.quant.swizzled and any(rows)
    if spec.quant and swizzle_after:
        spec = spec.replace(quant=spec.quant.linear())
    in_specs = {name: layouts.get(name, PartitionSpec()) for name in arrays}
    by_row = partition(rows) if any(rows) else PartitionSpec()
    results = jax.shard_map(
        lambda own: call(spec, own),
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs={name: layouts.get(name, by_row) for name in spec.results},
        # Naming none means all, less any that an enclosing `vmap` has taken and will add itself.
        axis_names=frozenset(manual if len(manual) < len(mesh.axis_names) else ()),
    )({name: _reshard(array, mesh, in_specs[name]) for name, array in arrays.items()})
    if swizzle_after:
        results["scales"] = swizzle(_reshard(results["scales"], mesh, PartitionSpec()))
    return results


def _source_layouts(spec: Spec, operands: Arrays) -> tuple[Rows, Layouts]:
    if spec.source == "plain":
        rows = typed_layout(operands["x"])[:-1]
        return rows, {"x": partition(rows)}
    if spec.source == "expert_sum":
        rows = typed_layout(operands["x"])[1:2]
        return rows, dict.fromkeys(("x", "expert_weights"), partition(((), *rows)))
    rows = typed_layout(operands["expert_indices"])[:1]
    return rows, dict.fromkeys(("expert_indices", "expert_weights"), partition(rows))


def _on_explicit_axes(spec: Spec, operands: Arrays, mesh: Mesh | AbstractMesh) -> Arrays:
    rows, layouts = _source_layouts(spec, operands)
    layouts |= dict.fromkeys(("shared", "residual"), partition(rows))
    manual = mesh.explicit_axes if spec.plain_jax else mesh.explicit_axes + mesh.auto_axes
    return map_rows(bind, spec, operands, mesh, rows, layouts, manual)


_on_explicit_axes_compiled = jax.jit(_on_explicit_axes, static_argnums=(0, 2))


def bind_local(spec: Spec, operands: Arrays) -> Arrays:
    """A call with no exchange. XLA would gather a custom call's operands onto every device."""
    mesh = mesh_of(operands)
    spec = spec.replace(operands=tuple(operands))
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        # Only XLA will know where the rows are, and plain JAX is what it can split.
        spec = spec.replace(plain_jax=True)
    if any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes):
        return _on_explicit_axes_compiled(spec, operands, mesh)
    return bind(spec, operands)
