"""The step that stands in for a chain whose sum was left to the partitioner.

A call leaves whole rows on every device. Where the model splits the hidden axis, its own values are
slices of those, and each has a *twin* with whole columns for the next matmul or call to read.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Var
from jax.sharding import NamedSharding, PartitionSpec

from jax_custom_ar._base import _compat
from jax_custom_ar._fuse import _calls, _placement
from jax_custom_ar._fuse._asking import Outputs, ask
from jax_custom_ar._fuse._either import Either
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._ir._graph import (
    PLACEMENTS,
    Graph,
    is_rounding,
    shape,
    with_whole_columns,
)
from jax_custom_ar._ir._program import Program, Step, Value, free_axes
from jax_custom_ar._ir._run import apply, run
from jax_custom_ar._rules import _sharding
from jax_custom_ar._rules._sharding import Layout

WIDEN = "whole columns"


def on_blocks(
    function: Callable[..., Sequence[Any]],
    mesh: Any,
    taken: Sequence[Layout],
    given: Sequence[Layout],
    arrays: Sequence[Any],
) -> Sequence[jax.Array]:
    """`function` of each device's blocks, where all axes that are not manual are explicit."""
    in_specs = tuple(map(_sharding.partition, taken))
    free = frozenset(mesh.axis_names).difference(mesh.manual_axes)
    # JAX makes the axes automatic around a look-up, whose place this may take.
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda *blocks: tuple(function(*blocks)),
            mesh=mesh,
            in_specs=in_specs,
            out_specs=tuple(map(_sharding.partition, given)),
            axis_names=free if mesh.manual_axes else frozenset(),
            check_vma=_compat.check_vma.value or not mesh.manual_axes,
        )(*(_sharding.reshard(a, mesh, s) for a, s in zip(arrays, in_specs, strict=True)))


class More(NamedTuple):
    """More work for a call's devices. `function` takes and gives the call's blocks first."""

    function: Callable[..., Sequence[Any]] | None = None
    arrays: Sequence[Any] = ()
    taken: Sequence[Layout] = ()
    given: Sequence[Layout] = ()
    avals: Sequence[Any] = ()


def on_explicit_axes(
    job: _calls.Job,
    placed: Sequence[_placement.Placement],
    outputs: Outputs,
    avals: Sequence[Any],
    *values: Any,
    more: More = More(),  # noqa: B008
) -> list[jax.Array]:
    bundle, layouts = job.bundle, _placement.of_results(placed)
    mesh = bundle.results[0].aval.sharding.mesh  # type: ignore[attr-defined]

    def on_device(*blocks: jax.Array) -> list[Any]:
        found = _placement.on_device(job, placed, *blocks)
        return [found[index] for index, _ in outputs]

    taken = [*_placement.of_values(placed), *more.taken]
    given = [*(layouts[index] for index, _ in outputs), *more.given]
    arrays = [*_calls.prepared(bundle, values), *more.arrays]
    found = on_blocks(more.function or on_device, mesh, taken, given, arrays)
    pairs = zip(found, (*avals, *more.avals), strict=True)
    return [_sharding.reshard(array, mesh, aval.sharding.spec) for array, aval in pairs]


def operands_of(either: Either, original: Program, *args: Any) -> list[Any]:
    """`args` are the bundle's values, the weights as stored, and the inputs of `original`."""
    bundle = either.job.bundle
    own, count = len(bundle.values), len(bundle.values) + len(either.gathered)
    old = run(original, *args[count:])
    return [*old, *_calls.prepared(bundle, args[:own]), *args[own:count]]


def on_automatic_axes(either: Either, original: Program, *args: Any) -> list[Any]:
    return ask(either, *operands_of(either, original, *args))


def with_columns_typed_whole(x: Any) -> jax.Array:
    sharding = with_whole_columns(jax.typeof(x)).sharding
    return _sharding.reshard(x, sharding.mesh, sharding.spec)


def _unsplit(x: Any) -> jax.Array:
    sharding, x = jax.typeof(x).sharding, with_columns_typed_whole(x)
    if sharding.mesh.empty or not free_axes(jax.typeof(x))[1] or sharding.mesh.explicit_axes:
        return x
    spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1), None)
    return lax.with_sharding_constraint(x, NamedSharding(sharding.mesh, spec))


def widening(value: Value, like: Step) -> Step:
    """A step that gives `value` whole columns. It costs nothing where `value` has a twin."""
    return like.made_up(WIDEN, _unsplit, [value], Var(with_whole_columns(value.aval)))


def _leaving_columns(step: Step, x: Any) -> Any:
    """What `step`, a cast or a placement, does to the rows of a twin."""
    if step.name not in PLACEMENTS:
        return x.astype(step.outputs[0].aval.dtype)  # type: ignore[attr-defined]
    if step.name == "reshard":
        sharding = with_whole_columns(step.outputs[0].aval).sharding
        return _sharding.reshard(x, sharding.mesh, sharding.spec)
    sharding = step.params["sharding"]
    if not isinstance(sharding, NamedSharding):
        return x
    rows = (*sharding.spec.partitions, *[None] * x.ndim)[: x.ndim - 1]
    spec = PartitionSpec(*rows, PartitionSpec.UNCONSTRAINED)
    return lax.with_sharding_constraint(x, sharding.update(spec=spec))


def _matmul(step: Step, paths: Sequence[Sequence[Step]], *args: Any) -> Any:
    operands = list(args)
    for side, path in enumerate(paths):
        for earlier in path:
            operands[side] = _leaving_columns(earlier, operands[side])
    sharding = step.outputs[0].aval.sharding  # type: ignore[attr-defined]
    typed = sharding if sharding.mesh.explicit_axes else step.params["out_sharding"]
    return apply(step, operands, out_sharding=typed)


def _sums_columns_of(step: Step, value: Value) -> bool:
    if step.name != "dot_general":
        return False
    sides = zip(step.inputs, step.params["dimension_numbers"][0], strict=True)
    return any(own is value and len(shape(own)) - 1 in summed for own, summed in sides)


def _needs_whole_columns(graph: Graph, matmul: Step, side: int, value: Var) -> bool:
    """Whether `matmul` would gather the columns of `value`, whose copy it reads on that side."""
    last, summed = len(shape(value)) - 1, matmul.params["dimension_numbers"][0]
    if last in summed[side]:
        beside = _split.typed(matmul.inputs[1 - side])[summed[1 - side][summed[side].index(last)]]
    else:
        # A weight's gradient. On automatic axes, the forward matmul gives XLA the twin's sharding.
        forward = any(_sums_columns_of(s, y) for y in graph.copies(value) for s in graph.users[y])
        if not forward or {side: last} not in (origins := _split.origins(matmul)):
            return False
        beside = _split.typed(matmul.outputs[0])[origins.index({side: last})]
    return set(beside).isdisjoint(_split.typed(value)[-1])


def reading_twins(graph: Graph, step: Step, twins: dict[Var, Var]) -> Step:
    """`step` on twins, if it is a matmul that needs whole columns or a `widening`."""
    if step.name == WIDEN:
        origin = graph.origin(step.inputs[0])
        whole = twins.get(origin, origin) if isinstance(origin, Var) else origin
        known = whole is not origin or whole.aval != step.inputs[0].aval
        same = known and whole.aval == step.outputs[0].aval
        return step.made_up("copy", lambda x: x, [whole], step.outputs[0]) if same else step
    if step.name != "dot_general":
        return step
    inputs = list(step.inputs)
    paths: list[list[Step]] = [[], []]
    for side in (0, 1):
        value, path = inputs[side], list[Step]()
        while isinstance(value, Var) and value not in twins:
            if not (maker := graph.maker(value)) or not is_rounding(maker):
                break
            value, path = maker.inputs[0], [maker, *path]
        if not (isinstance(value, Var) and value in twins):
            continue
        if _needs_whole_columns(graph, step, side, value):
            inputs[side], paths[side] = twins[value], path
    if all(new is old for new, old in zip(inputs, step.inputs, strict=True)):
        return step
    return step.replace(inputs=tuple(inputs), call=partial(_matmul, step, paths))
