"""The JAX primitive of each kind of call, and its types. Other rules have their own modules."""

from typing import Any

from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from jax_custom_ar._base import _compat
from jax_custom_ar._call import _epilogue
from jax_custom_ar._call._arguments import Arrays, Types
from jax_custom_ar._call._call import NAMES, Call
from jax_custom_ar._call._rows import typed
from jax_custom_ar._call._source import PLAIN
from jax_custom_ar._rules import _notes

PRIMITIVES = {name: Primitive(name) for name in NAMES}


def bind(call: Call, operands: Arrays) -> Arrays:
    """Applies the primitive for `call` to operands by name, and returns its results by name."""
    call = call.of(operands)
    results = PRIMITIVES[call.name].bind(*(operands[name] for name in call.operands), call=call)
    named = dict(zip(call.results, results, strict=True))
    _notes.NORMS.put(named.get("norm"), True)
    return named


def _check_replicated(call: Call, operands: Types) -> None:
    for name in _epilogue.OPERANDS if not call.ranks.divides else ():
        if name not in operands or (name == "residual" and call.ranks.shard_residual):
            continue
        if axes := operands[name].manual_axis_type.varying.intersection(call.axes):
            hint = ", or pass shard_residual=True" if name == "residual" else ""
            raise ValueError(
                f"{name} varies over the mesh axis {min(map(repr, axes))}, but every rank must "
                f"hold the same one; leave that axis out of its PartitionSpec{hint}"
            )


def _varying(call: Call, operands: Types, result: str) -> frozenset[Any]:
    unused = _epilogue.UNUSED_BY.get(result, ())
    used = (a for name, a in operands.items() if name not in unused)
    varying = frozenset().union(*(a.manual_axis_type.varying for a in used))
    ranks = call.ranks
    if result == "residual" and ranks.halves == "gather":
        return varying
    own = (ranks.shard_residual or ranks.rejoins) and result == "residual"
    if own or (ranks.divides and not ranks.invariant):
        return varying.union(typed(call.axes))
    return varying.difference(call.axes)


def _abstract_eval(*avals: Any, call: Call) -> tuple[list[Any], set[Any]]:
    operands = dict(zip(call.operands, avals, strict=True))
    types = call.result_types(call.one_rank(operands))
    _check_replicated(call, operands)
    x = operands["x"]
    results = []
    for name, result in types.items():
        shape = result.shape if call.ranks.stacked is None else (call.ranks.world, *result.shape)
        # Over explicit mesh axes, a result is laid out as x in each dimension that they share.
        layout = [None] * len(shape)
        tiled = name == "scales" and call.quant is not None and call.quant.tiled
        if len(shape) == x.ndim and call.source == PLAIN and not tiled:
            layout = [
                axis if size == x.shape[dim] else None
                for dim, (size, axis) in enumerate(
                    zip(shape, x.sharding.spec.partitions, strict=True)
                )
            ]
        results.append(
            x.update(
                shape=shape,
                dtype=result.dtype,
                weak_type=x.weak_type and name == "sum" and call.source == PLAIN,
                sharding=x.sharding.update(spec=PartitionSpec(*layout)),
                manual_axis_type=x.manual_axis_type.update(varying=_varying(call, operands, name)),
            )
        )
    return results, {_compat.NamedAxisEffect(axis) for axis in call.axes}


for _primitive in PRIMITIVES.values():
    _primitive.multiple_results = True
    _primitive.def_effectful_abstract_eval(_abstract_eval)
    _compat.compile_when_eager(_primitive)
    _compat.can_make_nan(_primitive)
