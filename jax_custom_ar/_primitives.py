"""The three JAX primitives and their types. Their other rules live in modules of their own."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from jax_custom_ar import _compat
from jax_custom_ar._spec import (
    EPILOGUE_OPERANDS,
    SOURCE_OPERANDS,
    Arrays,
    Spec,
    Types,
    one_rank,
    result_types,
)

PRIMITIVES = {name: Primitive(name) for name in ("all_reduce", "all_reduce_rms_norm", "rms_norm")}

# The operands that do not reach a result, and so cannot make it vary over a mesh axis.
_UNUSED_BY = {"residual": ("weight", "scale"), "norm": ("scale",)}


def bind(spec: Spec, operands: Arrays) -> Arrays:
    """Applies the primitive for `spec` to operands by name, and returns its results by name."""
    names = tuple(name for name in SOURCE_OPERANDS + EPILOGUE_OPERANDS if name in operands)
    spec = spec.replace(operands=names)
    results = PRIMITIVES[spec.name].bind(*(operands[name] for name in names), spec=spec)
    return dict(zip(spec.results, results, strict=True))


def _check_replicated(spec: Spec, operands: Types) -> None:
    for name in EPILOGUE_OPERANDS:
        if name not in operands or (name == "residual" and spec.shard_residual):
            continue
        if axes := operands[name].manual_axis_type.varying.intersection(spec.axes):
            hint = ", or pass shard_residual=True" if name == "residual" else ""
            raise ValueError(
                f"{name} varies over the mesh axis {min(map(repr, axes))}, but every rank must "
                f"hold the same one; leave that axis out of its PartitionSpec{hint}"
            )


def _varying(spec: Spec, operands: Types, result: str) -> frozenset[Any]:
    used = (a for name, a in operands.items() if name not in _UNUSED_BY.get(result, ()))
    varying = frozenset().union(*(a.manual_axis_type.varying for a in used))
    if result == "residual" and spec.shard_residual and _compat.check_vma.value:
        return varying | set(spec.axes).intersection(jax.sharding.get_abstract_mesh().manual_axes)
    return varying.difference(spec.axes)


def _abstract_eval(*avals: Any, spec: Spec) -> tuple[list[Any], set[Any]]:
    operands = dict(zip(spec.operands, avals, strict=True))
    types = result_types(spec, one_rank(spec, operands))
    _check_replicated(spec, operands)
    x = operands["x"]
    results = []
    for name, result in types.items():
        shape = result.shape if spec.stacked is None else (spec.world, *result.shape)
        # Over explicit mesh axes, a result is laid out as x in each dimension that they share.
        layout = [None] * len(shape)
        if len(shape) == x.ndim and spec.source == "plain":
            layout = [
                axis if size == x.shape[dim] else None
                for dim, (size, axis) in enumerate(zip(shape, x.sharding.spec, strict=True))
            ]
        results.append(
            x.update(
                shape=shape,
                dtype=result.dtype,
                weak_type=False,
                sharding=x.sharding.update(spec=PartitionSpec(*layout)),
                manual_axis_type=x.manual_axis_type.update(varying=_varying(spec, operands, name)),
            )
        )
    return results, {_compat.NamedAxisEffect(axis) for axis in spec.axes}


for _primitive in PRIMITIVES.values():
    _primitive.multiple_results = True
    _primitive.def_effectful_abstract_eval(_abstract_eval)
    _compat.compile_when_eager(_primitive)
