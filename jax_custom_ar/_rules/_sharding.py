"""Calls on whole arrays, outside `shard_map`: each device works on the rows that it holds."""

from collections.abc import Callable, Hashable, Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_custom_ar._base._axes import Axes, entry_axes
from jax_custom_ar._call._arguments import Arrays
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._scale_layouts import laid_out
from jax_custom_ar._rules._primitives import bind

Layout = tuple[Axes, ...]  # the mesh axes that split each dimension, or each leading one
Layouts = dict[str, PartitionSpec]


def typed_layout(x: jax.Array) -> Layout:
    """The explicit axes that split each dimension of `x`."""
    return tuple(map(entry_axes, jax.typeof(x).sharding.spec.partitions))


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


def reshard(x: jax.Array, mesh: Mesh | AbstractMesh, layout: PartitionSpec) -> jax.Array:
    """`shard_map` moves data over automatic axes by itself, but over explicit ones only if told."""
    wanted = [
        tuple(a for a in entry_axes(entry) if a in mesh.explicit_axes)
        for entry in layout.partitions
    ]
    wanted += [()] * (x.ndim - len(wanted))
    spec = partition(wanted).update(reduced=layout.reduced, unreduced=layout.unreduced)
    own = jax.typeof(x).sharding
    marks = (own.spec.reduced, own.spec.unreduced) == (spec.reduced, spec.unreduced)
    same_mesh = own.mesh.empty or own.mesh.axis_types == mesh.axis_types
    if typed_layout(x) == tuple(wanted) and marks and same_mesh:
        return x
    return jax.reshard(x, NamedSharding(mesh, spec))


def map_rows(
    per_device: Callable[[Call, Arrays], Arrays],
    call: Call,
    arrays: Arrays,
    mesh: Mesh | AbstractMesh,
    rows: Layout,
    layouts: Layouts,
    manual: Sequence[Hashable],
) -> Arrays:
    """Runs `per_device` on each device's block of `rows`.

    Arrays are replicated and results are split as `rows`, unless `layouts` names them.
    """
    # Tiles of scales interleave the rows of all devices, so they are laid out afterwards.
    tiled = call.quant if call.quant and call.quant.tiled and any(rows) else None
    if tiled:
        call = call.quantised(tiled.linear())
    in_specs = {name: layouts.get(name, PartitionSpec()) for name in arrays}
    by_row = partition(rows) if any(rows) else PartitionSpec()
    results = jax.shard_map(
        lambda own: per_device(call, own),
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs={name: layouts.get(name, by_row) for name in call.results},
        # Naming none means all, less any that an enclosing `vmap` has taken and will add itself.
        axis_names=frozenset(manual if len(manual) < len(mesh.axis_names) else ()),
    )({name: reshard(array, mesh, in_specs[name]) for name, array in arrays.items()})
    if tiled:
        results["scales"] = laid_out(
            tiled.layout, reshard(results["scales"], mesh, PartitionSpec())
        )
    return results


def _on_explicit_axes(call: Call, operands: Arrays, mesh: Mesh | AbstractMesh) -> Arrays:
    dimensions = call.source.row_dimensions(operands)
    first, its_rows = next(iter(dimensions.items()))
    rows = typed_layout(operands[first])[its_rows.start : its_rows.stop]
    layouts = {name: partition(((),) * dims.start + rows) for name, dims in dimensions.items()}
    layouts["residual"] = partition(rows)
    # Only XLA will know where automatic axes put the rows, so lowering leaves those to it.
    manual = mesh.explicit_axes + tuple(a for a in mesh.auto_axes if mesh.shape[a] == 1)
    return map_rows(bind, call, operands, mesh, rows, layouts, manual)


_on_explicit_axes_compiled = jax.jit(_on_explicit_axes, static_argnums=(0, 2))


def bind_local(call: Call, operands: Arrays) -> Arrays:
    """A call with no exchange. XLA would gather a custom call's operands onto every device."""
    mesh = mesh_of(operands)
    if any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes):
        return _on_explicit_axes_compiled(call, operands, mesh)
    return bind(call, operands)
