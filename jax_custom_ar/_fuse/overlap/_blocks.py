"""Runs steps on whole arrays as one device would, given how the partitioner has laid them out."""

import contextlib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Var

from jax_custom_ar._base._axes import Axes, entry_axes
from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._ir._graph import PLACEMENTS, Miss, is_reshape, shape
from jax_custom_ar._ir._program import PSUMS, Program, Step, Value, from_jaxpr
from jax_custom_ar._ir._run import apply
from jax_custom_ar._ir._ties import params_for, ties_of
from jax_custom_ar._peers._places import Target
from jax_custom_ar._rules._partitioner import Blocks
from jax_custom_ar._rules._sharding import Layout

# The scope of an all-gather that brings an array to the layout that a step needs.
MOVE = "to_its_layout"
_UNCHANGED = (*PLACEMENTS, "one_way", "pvary")
_TYPING = ("sharding", "out_sharding")


def body_of(step: Step) -> Program | None:
    """That of a `shard_map` which leaves no axis to the partitioner, and runs only known steps."""
    if step.name != "shard_map" or step.placed:
        return None
    mesh, body = step.params["mesh"], from_jaxpr(step.params["jaxpr"])
    manual = {*mesh.manual_axes, *step.params["newly_manual_axes"]}
    marked = (
        s.reduced or s.unreduced for s in (*step.params["in_specs"], *step.params["out_specs"])
    )
    plain = all(own.pure and ("call" in own.params or _is_plain(own)) for own in body.steps)
    return body if plain and manual == {*mesh.axis_names} and not any(marked) else None


def _is_plain(step: Step) -> bool:
    batched = step.name == "dot_general" and step.params["dimension_numbers"][1][0]
    others = (*PSUMS, "axis_index", "dynamic_update_slice")
    known = ties_of(step) or is_reshape(step) or step.name in (*_UNCHANGED, *others)
    return bool(known) and not batched and not step.placed


def has_blocks(step: Step) -> bool:
    """Whether `Device` can run it. Attention's matmuls, which have a batch, are left out."""
    specs: list[Any] = [getattr(v.aval, "sharding", None) for v in (*step.inputs, *step.outputs)]
    if not all(s is not None and not s.spec.reduced and not s.spec.unreduced for s in specs):
        return False
    if "question" in step.params or step.name in _UNCHANGED:
        return not step.placed
    return bool(body_of(step) or ((ties_of(step) or is_reshape(step)) and _is_plain(step)))


def _bind(step: Step, args: Sequence[Any], params: Mapping[str, Any]) -> Sequence[Any]:
    """The step, with no type that names an axis."""
    if step.name == "pvary":
        return args
    if step.name in PSUMS:
        return lax.psum([*args], params["axes"], axis_index_groups=params.get("axis_index_groups"))
    return apply(step, args, **{k: None if k in _TYPING else v for k, v in params.items()})


def _as_at(step: Step) -> contextlib.AbstractContextManager[None]:
    source = step.eqn.source_info
    scope = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=scope)


def _padded(spec: Any, value: Value) -> Layout:
    axes = [*map(entry_axes, spec.partitions)]
    return (*axes, *[()] * (len(shape(value)) - len(axes)))


class Device:
    """One device's blocks of a program's values. Each method raises Miss if it cannot be had."""

    def __init__(self, target: Target, layouts: Mapping[Var, Layout]) -> None:
        self._target, self._layouts = target, layouts

    def layout(self, value: Value) -> Layout:
        return self._layouts[value] if isinstance(value, Var) else ((),) * len(shape(value))

    def block(self, value: Value, layout: Layout) -> Shape:
        counts = (_split.count(axes, self._target.free) for axes in layout)
        return tuple(size // count for size, count in zip(shape(value), counts, strict=True))

    def run(self, program: Program, *blocks: Any) -> list[Any]:
        values: dict[Var, Any] = dict(zip(program.inputs, blocks, strict=True))
        for step in program.steps:
            args = [values[v] if isinstance(v, Var) else v.val for v in step.inputs]
            with _as_at(step):
                found = zip(step.outputs, *self._step(step, args), strict=True)
                values |= {var: self._moved(x, own, self.layout(var)) for var, x, own in found}
        return [values[var] for var in program.outputs if isinstance(var, Var)]

    def _moved(self, x: Any, found: Layout, wanted: Layout) -> Any:
        """Gathers it over the axes that split it otherwise, and then takes this device's part."""
        sizes = self._target.free
        changes = [
            *itertools.starmap(self._change, itertools.zip_longest(found, wanted, fillvalue=()))
        ]
        for dim, (axes, _) in enumerate(changes):
            with jax.named_scope(MOVE):
                x = lax.all_gather(x, axes, axis=dim, tiled=True) if axes else x
        for dim, (_, axes) in enumerate(changes):
            if axes:
                size = x.shape[dim] // _split.count(axes, sizes)
                x = lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, dim)
        return x

    def _change(self, *both: Axes) -> tuple[Axes, Axes]:
        """A dimension's axes before and after, without those that both start with."""
        old, new = (tuple(a for a in axes if self._target.free.get(a, 1) > 1) for axes in both)
        kept = max(n for n in range(len(old) + 1) if old[:n] == new[:n])
        return old[kept:], new[kept:]

    def _taken(self, step: Step, args: Sequence[Any], wanted: Sequence[Layout | None]) -> list[Any]:
        each = zip(step.inputs, args, wanted, strict=True)
        return [x if to is None else self._moved(x, self.layout(v), to) for v, x, to in each]

    def _step(self, step: Step, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Layout]]:
        """The blocks of its results, and their layouts."""
        found, results = [*map(self.layout, step.inputs)], [*map(self.layout, step.outputs)]
        if question := step.params.get("question"):
            answer = question.answer(self._target, found, results)
            if isinstance(answer, Blocks):
                return answer.function(*self._taken(step, args, answer.operands)), answer.results
            return [args[place] for place in answer], [found[place] for place in answer]
        if step.name in _UNCHANGED:
            return args, found
        if step.name == "select_n" and not isinstance(args[0], jax.core.Tracer) and not found[0]:
            return [args[1 + int(args[0])]], [found[1 + int(args[0])]]
        if body := body_of(step):
            return self._shard_map(step, body, args)
        if is_reshape(step):
            before, after = shape(step.inputs[0]), shape(step.outputs[0])
            layout = _split.reshaped(found[0], before, after, self._target.free)
            return [jax.numpy.reshape(args[0], self.block(step.outputs[0], layout))], [layout]
        return self._tied(step, args)

    def _shard_map(self, step: Step, body: Program, args: Sequence[Any]) -> tuple[Any, Any]:
        taken = self._taken(step, args, [*map(_padded, step.params["in_specs"], step.inputs)])
        values = body.constants | dict(zip(body.inputs, taken, strict=True))
        for own in body.steps:
            with _as_at(own):
                operands = [values[v] if isinstance(v, Var) else v.val for v in own.inputs]
                values.update(zip(own.outputs, _bind(own, operands, own.params), strict=True))
        results = [values[v] if isinstance(v, Var) else v.val for v in body.outputs]
        return results, [*map(_padded, step.params["out_specs"], step.outputs)]

    def _tied(self, step: Step, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Layout]]:
        ties = ties_of(step)
        assert ties is not None
        (names, *_), result = ties.results, self.layout(step.outputs[0])
        sides = [
            dict(zip(*own, strict=True))
            for own in zip(ties.operands, map(self.layout, step.inputs), strict=True)
        ]
        # What a matmul sums over stays split only if both sides have it so.
        axes: dict[Hashable, Axes] = {
            name: own
            for name, own in sides[0].items()
            if name is not None and name not in names and own == sides[-1][name]
        }
        summed = sum(axes.values(), ())
        for name, own in zip(names, result, strict=True):
            axes[name] = () if name is None or {*own} & {*summed} else own
        taken = self._taken(
            step, args, [tuple(axes.get(n, ()) for n in own) for own in ties.operands]
        )
        layout = tuple(axes[name] for name in names)
        blocks = _bind(step, taken, params_for(step, [self.block(v, layout) for v in step.outputs]))
        if summed and summed in result:
            dim = result.index(summed)
            return [lax.psum_scatter(blocks[0], summed, scatter_dimension=dim, tiled=True)], [
                result
            ]
        if summed and not {*summed}.isdisjoint(sum(result, ())):
            raise Miss("a matmul's sum is scattered over some of its axes")
        return lax.psum(blocks, summed) if summed else blocks, [layout] * len(blocks)
