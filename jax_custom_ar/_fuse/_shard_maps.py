"""Carries a chain across the edge of a `shard_map`.

A body that ends in a `psum` instead returns each rank's part, stacked, and the sum is taken outside
as if the partitioner had placed it. A body that starts by quantising takes the codes.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var
from jax.sharding import PartitionSpec

from jax_custom_ar._base._axes import Axes, entry_axes
from jax_custom_ar._fuse import _calls
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._fp8 import LIMIT, ROWS_FILLED, Fp8, find_fp8
from jax_custom_ar._fuse.match._sums import Addition, addition, check_sum
from jax_custom_ar._fuse.overlap import run_overlapped
from jax_custom_ar._ir._graph import CAST, Graph, Miss, dtype, shape
from jax_custom_ar._ir._program import Program, Step, Value, from_jaxpr
from jax_custom_ar._ir._respell import respelled
from jax_custom_ar._rules import _sharding
from jax_custom_ar._rules._transposes import retype


def _axes_of(spec: PartitionSpec) -> Axes:
    entries = getattr(spec, "partitions", spec)  # A slice of a spec is a tuple.
    return tuple(axis for entry in entries for axis in entry_axes(entry))


def body_of(step: Step) -> Program:
    if step.body is not None:
        return step.body
    body = respelled(from_jaxpr(step.params["jaxpr"]))
    outer = frozenset(step.params["mesh"].manual_axes)
    specs = zip(body.inputs, step.params["in_specs"], strict=True)
    return body.replace(spread={var: outer.union(_axes_of(spec)) for var, spec in specs})


def call(step: Step, body: Program, *args: Any) -> Any:
    params = step.params
    return jax.shard_map(
        lambda *blocks: tuple(run_overlapped(body, *blocks)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*args)


def _like(aval: Any, sizes: tuple[int, ...], kind: Any, spec: Any) -> Var:
    sharding = aval.sharding.update(spec=PartitionSpec(*spec))
    return Var(aval.update(shape=sizes, dtype=jnp.dtype(kind), sharding=sharding, weak_type=False))


@dataclasses.dataclass
class _Edited:
    """A `shard_map` step, with new steps on either side."""

    step: Step
    body: Program
    before: list[Step] = dataclasses.field(default_factory=list)
    after: list[Step] = dataclasses.field(default_factory=list)

    def _with_specs(self, name: str, specs: tuple[PartitionSpec, ...], **changes: Any) -> None:
        params = self.step.params | {name: specs}
        self.step = self.step.replace(eqn=self.step.eqn.replace(params=params), **changes)

    def _give(self, inner: Step, outer: Var, spec: PartitionSpec) -> None:
        body = self.body
        self.body = body.replace(
            steps=(*body.steps, inner), outputs=(*body.outputs, *inner.outputs)
        )
        specs = (*self.step.params["out_specs"], spec)
        self._with_specs("out_specs", specs, outputs=(*self.step.outputs, outer))

    def _drop(self, result: Var) -> None:
        kept = [var is not result for var in self.step.outputs]

        def rest(values: Any) -> tuple[Any, ...]:
            return tuple(value for value, keep in zip(values, kept, strict=True) if keep)

        self.body = self.body.replace(outputs=rest(self.body.outputs)).pruned()
        self._with_specs(
            "out_specs", rest(self.step.params["out_specs"]), outputs=rest(self.step.outputs)
        )

    def sum_outside(self, result: Var, inner: Var, found: Addition, spec: PartitionSpec) -> Var:
        """Returns the sum outside."""
        psum, axes = found.terms[-1].step, found.terms[0].axes
        like, chain = self.step.from_line_of(psum), Chain(found.terms, found.dtype, {}, (inner,))
        aval: Any = result.aval

        def stacked(*values: Any) -> jax.Array:
            arrays = [*map(jnp.asarray, values)]
            return _calls.written_part(chain, _calls.by_term(chain, arrays)[0])[None]

        ranks = math.prod(self.step.params["mesh"].shape[axis] for axis in axes)
        explicit = tuple(axis for axis in axes if axis in aval.sharding.mesh.explicit_axes)
        typed = explicit or None, *aval.sharding.spec
        parts = _like(aval, (ranks, *aval.shape), found.dtype, typed)
        own = psum.made_up("parts", stacked, chain.values, Var(inner.aval))
        self._give(own, parts, PartitionSpec(axes, *spec))

        total = summed = _like(aval, aval.shape, found.dtype, aval.sharding.spec)
        add_up = partial(jax.lax.reduce_sum, axes=(0,))
        self.after.append(like.made_up("reduce_sum", add_up, [parts], total, axes=(0,), psum=psum))
        for other, add in reversed(found.others):
            given = self._give_addend(other, add, result, spec)
            cast = self._cast(like, total, _like(aval, aval.shape, dtype(other), typed[1:]))
            total = Var(cast.aval)
            self.after.append(like.made_up("add", _add, [cast, given], total))
        self._cast(like, total, result)
        self._drop(result)
        return summed

    def _give_addend(self, other: Value, add: Step, result: Var, spec: PartitionSpec) -> Var:
        """Returns what the body adds to its sum: a bias as a vector, and anything else whole."""
        aval: Any = result.aval
        graph, manual = Graph(self.body), set(self.step.params["newly_manual_axes"])
        vector = graph.vector(other, aval.shape[-1])
        if vector is not None and graph.same_over(vector, manual):
            value, sizes, spec = vector, aval.shape[-1:], PartitionSpec()
            given = _like(aval, sizes, dtype(other), [None])
        else:
            value, sizes = other, shape(add.outputs[0])
            given = _like(aval, aval.shape, dtype(other), aval.sharding.spec)
        export = partial(_as, other.aval, sizes)
        self._give(add.made_up("addend", export, [value], Var(other.aval)), given, spec)
        return given

    def _cast(self, like: Step, value: Var, to: Var) -> Var:
        self.after.append(like.made_up(CAST, lambda x: x.astype(dtype(to)), [value], to))
        return to

    def quantise_outside(self, index: int, fp8: Fp8) -> Var:
        """Returns the codes outside."""
        codes, largest = fp8.results
        y, spec, like = self.step.inputs[index], self.step.params["in_specs"][index], self.step
        aval: Any = y.aval
        rows, width = aval.sharding.spec[:-1], aval.shape[-1]

        def outside(inner: Var) -> tuple[int, ...]:
            return (*aval.shape[:-1], *shape(inner)[len(rows) :])

        def add(
            name: str, call: Any, inputs: list[Value], sizes: Any, kind: Any, **params: Any
        ) -> Var:
            made = _like(aval, sizes, kind, (*rows, None, None)[: len(sizes)])
            self.before.append(like.made_up(name, call, inputs, made, **params))
            return made

        groups = (*outside(largest), width // math.prod(outside(largest)[len(rows) :]))
        if groups != aval.shape:
            y = add(
                "reshape", lambda y: y.reshape(groups), [y], groups, aval.dtype, dimensions=None
            )
        magnitude = add("abs", jnp.abs, [y], groups, aval.dtype)
        top = add(
            "reduce_max",
            partial(jnp.max, axis=-1),
            [magnitude],
            groups[:-1],
            aval.dtype,
            axes=(len(groups) - 1,),
        )
        fill = partial(_filled, outside(codes), fp8.floor)
        filled = add(ROWS_FILLED, fill, [y, top], outside(codes), dtype(codes), floor=fp8.floor)
        given = {codes: (filled, spec), largest: (top, PartitionSpec(*spec[: aval.ndim - 1]))}
        inputs = []
        for outer, to in given.values():
            placed = partial(_sharding.reshard, mesh=aval.sharding.mesh, layout=to)
            inputs.append(Var(outer.aval))
            self.before.append(like.made_up("copy", placed, [outer], inputs[-1]))
        inner = [Var(var.aval) for var in given]
        makers = {var: step for step in self.body.steps for var in step.outputs}
        casts = [
            makers[v].made_up(CAST, partial(retype, like=v.aval), [new], v)
            for new, v in zip(inner, given, strict=True)
        ]
        steps = (
            *casts,
            *(step for step in self.body.steps if given.keys().isdisjoint(step.outputs)),
        )
        self.body = self.body.replace(inputs=(*self.body.inputs, *inner), steps=steps).pruned()
        specs = (*self.step.params["in_specs"], *(to for _, to in given.values()))
        self._with_specs("in_specs", specs, inputs=(*self.step.inputs, *inputs))
        return filled


def _as(aval: Any, sizes: tuple[int, ...], x: Any) -> jax.Array:
    x = jnp.asarray(x, aval.dtype)
    return x.reshape(sizes) if x.size == math.prod(sizes) else jnp.broadcast_to(x, sizes)


def _add(total: jax.Array, other: jax.Array) -> jax.Array:
    return total + jax.lax.broadcast_to_rank(other, total.ndim)


def _filled(sizes: tuple[int, ...], floor: float, y: jax.Array, largest: jax.Array) -> jax.Array:
    scale = jnp.maximum(largest.astype(jnp.float32), floor)[..., None] / LIMIT
    scaled = y.astype(jnp.float32) / jnp.where(scale == 0, 1, scale)
    return jnp.clip(scaled, -LIMIT, LIMIT).astype(jnp.float8_e4m3fn).reshape(sizes)


def _sums_at_the_end(step: Step, graph: Graph) -> Iterator[tuple[Var, Var, Addition, Any]]:
    outputs = graph.program.outputs
    for result, inner, spec in zip(step.outputs, outputs, step.params["out_specs"], strict=True):
        if not isinstance(inner, Var) or graph.users[inner] or sum(v is inner for v in outputs) > 1:
            continue
        found = addition(graph, inner)
        if not found or not found.terms[0].written or _axes_of(spec[len(shape(inner)) - 1 :]):
            continue
        if found.terms[0].scatters:
            continue
        axes = set(found.terms[0].axes)
        try:
            for term in found.terms:
                check_sum(term)
        except Miss:
            continue
        if axes <= step.params["newly_manual_axes"] and axes.isdisjoint(_axes_of(spec)):
            yield result, inner, found, spec


def _casts_at_the_start(step: Step, graph: Graph) -> Iterator[tuple[int, Fp8]]:
    for index, (y, spec) in enumerate(
        zip(graph.program.inputs, step.params["in_specs"], strict=True)
    ):
        try:
            fp8 = find_fp8(graph, [y]) if len(shape(y)) > 1 else None
        except Miss:
            continue
        if fp8 and fp8.largest is not None and not _axes_of(spec[len(shape(y)) - 1 :]):
            yield index, fp8


def _has_marks(step: Step) -> bool:
    specs = (*step.params["in_specs"], *step.params["out_specs"])
    return any(spec.reduced or spec.unreduced for spec in specs)


def opened(program: Program, wanted: Callable[[object], bool]) -> tuple[Program, dict[Var, object]]:
    """The program with those edges opened that are `wanted`, by a key that stands for each.

    Also returns the key that goes with each new sum's result, and with each new array of codes.
    """
    steps: list[Step] = []
    keys: dict[Var, object] = {}
    for step in program.steps:
        if step.name != "shard_map" or step.placed or _has_marks(step):
            steps.append(step)
            continue
        body = body_of(step)
        edited, graph = _Edited(step, body), Graph(body)
        for result, inner, found, spec in _sums_at_the_end(step, graph):
            if wanted(result):
                keys[edited.sum_outside(result, inner, found, spec)] = result
        for index, fp8 in _casts_at_the_start(step, graph):
            if wanted((step, index)):
                keys[edited.quantise_outside(index, fp8)] = step, index
        changed = edited.before or edited.after
        steps += [
            *edited.before,
            edited.step.replace(body=edited.body) if changed else step,
            *edited.after,
        ]
    return program.replace(steps=tuple(steps)), keys
