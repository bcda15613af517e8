"""Work whose form for one device is chosen only once XLA's partitioner has placed its arrays.

Lowering leaves a placeholder. While it compiles, XLA calls back with the arrays' shardings, and
puts what it is given in that place. The placeholder holds a digest and no pointer, so the
compilation cache knows it again.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jax_custom_ar._base import _compat, _native
from jax_custom_ar._base._axes import entry_axes
from jax_custom_ar._base._identity import spelled_out
from jax_custom_ar._peers import _places, _setup
from jax_custom_ar._planner._groups import digest
from jax_custom_ar._rules import _programs
from jax_custom_ar._rules._sharding import Layout, partition

TARGET = f"{_native.TARGET}.partitioned"
# A name for each dimension of each array. Dimensions with one name are split alike, and None is
# split however its neighbours in the program like.
Ties = Sequence[Sequence[Hashable]]


@dataclasses.dataclass(frozen=True)
class Blocks:
    """`function` of each device's blocks.

    An operand with no layout keeps its sharding, and must not be read: one device may hold it
    alone, as a callback's result, although its layout was shown as whole.
    """

    function: Callable[..., Sequence[jax.Array]]
    operands: Sequence[Layout | None]
    results: Sequence[Layout]


# From the operands' and the results' layouts. One that no axes of the mesh describe is None.
Chooser = Callable[[list[Layout | None], list[Layout | None]], Blocks | Sequence[int]]


@dataclasses.dataclass(eq=False)
class _Pending:
    choosers: list[Chooser]  # equal ones, of which each may have someone to tell
    mesh: Mesh | AbstractMesh
    free: AbstractMesh  # the axes that are not manual
    dtypes: list[Any]
    platforms: Sequence[str]
    planning: Any
    program: _programs.Program
    x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)


_pending: weakref.WeakValueDictionary[bytes, _Pending] = weakref.WeakValueDictionary()


def _rule(operands: Ties, results: Ties, values: Sequence[Any], types: Sequence[Any]) -> Any:
    factors: dict[Hashable, str] = {}

    def names(array: Sequence[Hashable]) -> str:
        tied = (object() if tie is None else tie for tie in array)
        return " ".join(factors.setdefault(tie, f"f{len(factors)}") for tie in tied)

    text = " -> ".join(", ".join(map(names, side)) for side in (operands, results))
    return _compat.sharding_rule(text, [value.type for value in values], types)


def emit(
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    target: _places.Target,
    ties: tuple[Ties, Ties],
    choose: Chooser,
    identity: object,
) -> Sequence[Any]:
    """The placeholder's results.

    Args:
      ties: of the operands, and of the results.
      choose: gives the work, or else for each result the operand that already is that.
      identity: all that `choose` reads. Placeholders that agree in it share one answer.
    """
    assert target.mesh is not None
    mesh = _places.with_devices(target.mesh) or target.mesh  # now, while `jax.set_mesh` holds
    manual_axes = target.manual_axes
    devices = mesh.device_ids.tolist() if isinstance(mesh, Mesh) else None
    planning, program = _places.settings(), _programs.current()
    place = (dict(mesh.shape), devices, sorted(map(str, manual_axes)), ctx.module_context.platforms)
    dtypes = [aval.dtype for aval in ctx.avals_in]  # type: ignore[attr-defined]
    arrays = [str(aval) for aval in (*ctx.avals_in, *ctx.avals_out)]
    context = arrays, place, planning, program, _setup.version()
    key = digest((spelled_out(identity), *context)).encode()
    free = {axis: size for axis, size in mesh.shape.items() if axis not in manual_axes}
    others = AbstractMesh(tuple(free.values()), tuple(free))
    pending = _Pending([], mesh, others, dtypes, ctx.module_context.platforms, planning, program)
    pending = _pending.setdefault(key, pending)
    pending.choosers.append(choose)
    ctx.module_context.add_keepalive(pending)

    types = [_compat.ir_type(ctx, aval) for aval in ctx.avals_out]
    call = stablehlo.CustomCallOp(
        types,
        list(args),
        call_target_name=ir.StringAttr.get(TARGET),
        backend_config=ir.StringAttr.get(key.decode()),
    )
    call.attributes["sdy.sharding_rule"] = _rule(*ties, args, types)
    return call.results


def _layout(sharding: Any, shape: Any, free: AbstractMesh) -> Layout | None:
    sizes = shape.dimensions()
    if not sharding.is_tiled():
        return ((),) * len(sizes)
    spec = _compat.partition_spec(sharding, free)
    even = all(
        n % k == 0 for n, k in zip(sizes, sharding.tile_assignment_dimensions(), strict=False)
    )
    if spec is None or not even:
        return None
    return (*map(entry_axes, spec), *[()] * (len(sizes) - len(spec)))


def _partition(shapes: Any, shardings: Any, result_shape: Any, result: Any, key: bytes) -> Any:
    pending = _pending[key]
    many = result_shape.is_tuple()
    result_shapes = result_shape.tuple_shapes() if many else [result_shape]
    results = result.tuple_elements() if many else [result]
    free = pending.free
    found = [
        [_layout(sharding, shape, free) for sharding, shape in zip(*side, strict=True)]
        for side in ((shardings, shapes), (results, result_shapes))
    ]

    def split(layout: Layout | None, present: Any) -> Any:
        if layout is None or free.size == 1:
            return present
        return _compat.hlo_sharding(NamedSharding(free, partition(layout)), len(layout))

    with (
        _places.settings_as(pending.planning),
        _programs.part_of(pending.program),
        jax.enable_x64(pending.x64),
    ):
        work, *_ = [choose(*found) for choose in pending.choosers]
        if isinstance(work, Blocks):
            function = work.function
            shardings = [*map(split, work.operands, shardings)]
            results = [*map(split, work.results, results)]
        else:
            passed = work
            function, results = lambda *a: [a[i] for i in passed], [shardings[i] for i in passed]
        blocks = [
            jax.ShapeDtypeStruct(sharding.tile(shape).dimensions(), dtype)
            for sharding, shape, dtype in zip(shardings, shapes, pending.dtypes, strict=True)
        ]
        module = _compat.lower_for_each_device(function, blocks, pending.mesh, pending.platforms)
    return module, shardings, _compat.tuple_sharding(result_shape, results) if many else results[0]


_compat.register_partitioner(TARGET, _partition)
