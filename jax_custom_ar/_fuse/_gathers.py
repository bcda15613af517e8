"""Gathers the split weights that a program's calls need whole, all in one collective."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._rows import gather_ranks
from jax_custom_ar._fuse import _calls
from jax_custom_ar._fuse._asking import Answer, Layouts, Outputs, ask
from jax_custom_ar._fuse._whole_arrays import on_blocks
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._sums import is_sum
from jax_custom_ar._ir._graph import Graph, Miss, mesh, with_whole_columns
from jax_custom_ar._ir._program import Program, Step, free_axes, may_sum, variables
from jax_custom_ar._peers._places import Target
from jax_custom_ar._rules import _partitioner
from jax_custom_ar._rules._sharding import Layout
from jax_custom_ar._rules._transposes import varying

_GATHER = "whole weights"


def _on_device(layouts: Sequence[Layout], *blocks: jax.Array) -> list[jax.Array]:
    groups: dict[tuple[Axes, Any], list[int]] = {}
    for index, (layout, block) in enumerate(zip(layouts, blocks, strict=True)):
        if layout[-1]:
            groups.setdefault((layout[-1], block.dtype), []).append(index)
    whole = [*blocks]
    for (axes, _), places in groups.items():
        ranks = gather_ranks(jnp.concatenate([blocks[i].ravel() for i in places]), axes)
        ends = [*itertools.accumulate(blocks[i].size for i in places)]
        for i, parts in zip(places, jnp.split(ranks, ends[:-1], axis=1), strict=True):
            *rows, columns = blocks[i].shape
            whole[i] = parts.reshape(len(ranks), -1, columns).swapaxes(0, 1).reshape(*rows, -1)
    return whole


def _whole(layouts: Sequence[Layout]) -> list[Layout]:
    return [(*layout[:-1], ()) for layout in layouts]


@dataclasses.dataclass(frozen=True)
class _Gather:
    """Asks which of the arrays have split columns. If none has, it costs nothing."""

    outputs: Outputs

    def answer(self, target: Target, layouts: Layouts, results: Layouts) -> Answer:
        known = [layout for layout in layouts if layout is not None]
        if len(known) < len(layouts) or not any(layout[-1] for layout in known):
            return range(len(layouts))
        return _partitioner.Blocks(partial(_on_device, known), known, _whole(known))

    def decline(self, miss: Miss) -> None:
        """The calls that would read the arrays are declined too, and say why."""

    def identity(self, target: Target) -> object:
        return self


def _gather(values: Sequence[Var], *arrays: Any) -> Sequence[Any]:
    if free_axes(values[0].aval)[1]:
        return ask(_Gather(tuple((i, "whole columns") for i in range(len(arrays)))), *arrays)
    layouts = [*map(_split.typed, values)]
    return on_blocks(
        partial(_on_device, layouts), mesh(values[0]), layouts, _whole(layouts), arrays
    )


def may_need_gather(weight: Var, chain: Chain) -> bool:
    """Whether the columns of one of the chain's weights may be split."""
    split = chain.undecided or _split.typed(weight)[-1]
    return not chain.written and bool(split) and mesh(weight) == mesh(chain.residuals[0])


def gathering(pairs: Iterable[tuple[Var, Var]], like: Step) -> Step:
    """A step that makes the second of each pair, which is the first with whole columns."""
    values, wholes = zip(*pairs, strict=True)
    step = like.made_up(_GATHER, _gather, values, wholes[0])
    return step.replace(outputs=wholes, call=partial(_gather, values))


def _can_come_first(graph: Graph, value: Var, given: Collection[Var]) -> bool:
    def moves(step: Step) -> bool:
        sums = may_sum(step.eqn) or is_sum(step) or any(var in given for var in step.outputs)
        return step.pure and not sums

    return all(map(moves, graph.upstream([value], lambda _: False)))


def with_one_gather(
    program: Program, chains: Collection[Chain], twins: Collection[Var]
) -> tuple[Program, dict[Var, Var]]:
    """The program that starts by gathering, and the whole form of each of its chains' weights.

    Args:
      twins: the values that have a whole form already.
    """
    graph, given = Graph(program), {var for chain in chains for var in chain.results}
    wanted: dict[Var, Step] = {}
    for chain in chains:
        for var in variables(v for name, v in chain.operands.items() if name in _calls.VECTORS):
            if var not in twins and may_need_gather(var, chain):
                wanted.setdefault(var, chain.terms[0].step)
    wholes = {var: Var(with_whole_columns(var.aval)) for var in wanted}
    steps = [gathering([(var, wholes[var])], like) for var, like in wanted.items()]
    groups: dict[object, list[Step]] = {}
    for step in (*steps, *(step for step in program.steps if step.name == _GATHER)):
        (value,) = variables(step.inputs)
        if _can_come_first(graph, value, given):
            groups.setdefault((mesh(value), varying(value.aval)), []).append(step)
    first: dict[Step, Step] = {}
    merged = [group for group in groups.values() if len(group) > 1]
    for group in merged:
        pairs = [(variables(step.inputs)[0], step.outputs[0]) for step in group]
        together = gathering(pairs, group[0])
        for step in (*graph.upstream(together.inputs, lambda _: False), together):
            first[step] = step
    done = {*first, *itertools.chain(*merged)}
    made = {var for step in first for var in step.outputs}
    rest = (step for step in program.steps if step not in done)
    kept = {var: whole for var, whole in wholes.items() if whole in made}
    return program.replace(steps=(*first.values(), *rest)), kept
