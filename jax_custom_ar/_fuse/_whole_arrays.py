"""The step that stands in for a chain whose sum was left to the partitioner.

A call leaves whole rows on every device. Where the model splits the hidden axis, its own values are
slices of those, and each has a *twin* with whole columns for the next product or call to read.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var
from jax.sharding import NamedSharding, PartitionSpec

from jax_custom_ar._base import _compat
from jax_custom_ar._fuse import _calls, _either, _placement
from jax_custom_ar._fuse._either import Either, with_whole_columns
from jax_custom_ar._fuse.ir._derivatives import differentiated_as, graft
from jax_custom_ar._fuse.ir._graph import PLACEMENTS, Graph, is_rounding, shape
from jax_custom_ar._fuse.ir._program import Program, Step, Value, free_axes
from jax_custom_ar._fuse.ir._run import apply, run
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._rules import _sharding

WIDEN = "whole columns"
Outputs = tuple[tuple[int, bool], ...]  # as in `Either`


def on_explicit_axes(
    job: _calls.Job, placement: _placement.Placement, outputs: Outputs, *values: Any
) -> list[jax.Array]:
    chain, arrays = job.chain, _calls.prepared(job.chain, values)
    mesh = chain.residuals[0].aval.sharding.mesh  # type: ignore[attr-defined]
    in_specs = tuple(map(_sharding.partition, placement.values))
    arrays = [_sharding.reshard(a, mesh, spec) for a, spec in zip(arrays, in_specs, strict=True)]

    def on_device(*blocks: jax.Array) -> tuple[Any, ...]:
        found = _placement.on_device(job, placement, *blocks)
        return tuple(found[index] for index, _ in outputs)

    layouts = placement.results(chain)
    found = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=tuple(_sharding.partition(layouts[index]) for index, _ in outputs),
        axis_names=frozenset(mesh.axis_names).difference(mesh.manual_axes)
        if mesh.manual_axes
        else frozenset(),
        check_vma=_compat.check_vma.value or not mesh.manual_axes,
    )(*arrays)
    avals: list[Any] = [chain.results[index].aval for index, _ in outputs]
    return [
        _sharding.reshard(array, mesh, (with_whole_columns(aval) if whole else aval).sharding.spec)
        for array, aval, (_, whole) in zip(found, avals, outputs, strict=True)
    ]


def on_automatic_axes(either: Either, original: Program, *args: Any) -> Any:
    """`args` are `chain.values`, and then the inputs of `original`."""
    chain = either.job.chain
    count = len(chain.values)

    def chosen(*args: Any) -> list[Any]:
        old = run(original, *args[count:])
        return _either.bind(either, *old, *_calls.prepared(chain, args[:count]))

    def differentiable(*args: Any) -> list[Any]:
        # The old chain's derivative, taken at the new values so that the old sums stay dead.
        new = chosen(*lax.stop_gradient(args))
        pairs = zip(either.outputs, new, strict=True)
        known = {chain.results[index]: value for (index, whole), value in pairs if not whole}

        def grafted(step: Step) -> list[Step]:
            if len(step.outputs) != 1 or (var := step.outputs[0]) not in known:
                return [step]
            old = Var(var.aval)
            swap = step.made_up("copy", lambda x: graft(x, known[var]), [old], var)
            return [step.replace(outputs=(old,)), swap]

        steps = tuple(s for step in original.steps for s in grafted(step))
        old = run(original.replace(steps=steps), *args[count:])
        like = [
            _typed_as(old[index], value)
            for (index, _), value in zip(either.outputs, new, strict=True)
        ]
        return [*map(graft, like, new)]

    return (differentiated_as(chosen, differentiable) if either.job.training else chosen)(*args)


def _typed_as(x: jax.Array, like: jax.Array) -> jax.Array:
    sharding = jax.typeof(like).sharding
    return _sharding.reshard(x, sharding.mesh, sharding.spec)


def _unsplit(x: Any) -> jax.Array:
    sharding = jax.typeof(x).sharding
    x = _sharding.reshard(x, sharding.mesh, PartitionSpec(*sharding.spec[:-1]))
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
    rows = (*sharding.spec, *[None] * x.ndim)[: x.ndim - 1]
    spec = PartitionSpec(*rows, PartitionSpec.UNCONSTRAINED)
    return lax.with_sharding_constraint(x, sharding.update(spec=spec))


def _product(step: Step, paths: Sequence[Sequence[Step]], *args: Any) -> Any:
    operands = list(args)
    for side, path in enumerate(paths):
        for earlier in path:
            operands[side] = _leaving_columns(earlier, operands[side])
    sharding = step.outputs[0].aval.sharding  # type: ignore[attr-defined]
    typed = sharding if sharding.mesh.explicit_axes else step.params["out_sharding"]
    return apply(step, operands, out_sharding=typed)


def reading_twins(graph: Graph, step: Step, twins: dict[Var, Var]) -> Step:
    """`step` on twins, if it is a product over a value's columns or a `widening`."""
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
    both = step.params["dimension_numbers"][0]
    for side, summed in enumerate(both):
        value, path = inputs[side], list[Step]()
        while isinstance(value, Var) and value not in twins:
            if not (maker := graph.maker(value)) or not is_rounding(maker):
                break
            value, path = maker.inputs[0], [maker, *path]
        plain = not any(
            earlier.name in ("name", "pvary") and earlier.checkpoints for earlier in path
        )
        if not (
            isinstance(value, Var) and value in twins and plain and len(shape(value)) - 1 in summed
        ):
            continue
        # A weight that is split as the columns are needs no gather.
        opposite = both[1 - side][summed.index(len(shape(value)) - 1)]
        if not set(_split.typed(step.inputs[1 - side])[opposite]).intersection(
            _split.typed(value)[-1]
        ):
            inputs[side], paths[side] = twins[value], path
    if all(new is old for new, old in zip(inputs, step.inputs, strict=True)):
        return step
    return step.replace(inputs=tuple(inputs), call=partial(_product, step, paths))
